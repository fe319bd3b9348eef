"""What `typecheck(audit=...)` takes."""

from __future__ import annotations

import math
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Audit:
    """Settings for `typecheck(audit=...)`. `True` stands for the defaults."""

    thorough: bool = False
    """Compare the output of every op too, to find the first that differs."""
    tolerance: float = 0.0
    """How far replicas may differ, relative to their norm. At 0, they must have the same bits."""
    every: int = 1
    """Compare values in every Nth optimizer step. Collectives are always matched."""
    timeout: float = 300.0
    """How many seconds a collective waits for a rank."""

    def __post_init__(self) -> None:
        if not isinstance(self.thorough, bool):
            raise TypeError(f"`thorough` must be True or False, got {self.thorough!r}")
        if not (_is_number(self.tolerance) and 0 <= self.tolerance < 1):
            raise ValueError(f"`tolerance` must be at least 0 and below 1, got {self.tolerance!r}")
        if type(self.every) is not int or self.every < 1:
            raise ValueError(f"`every` must be a positive number of steps, got {self.every!r}")
        if not (_is_number(self.timeout) and 0 < self.timeout <= math.inf):
            raise ValueError(
                f"`timeout` must be a positive number of seconds, got {self.timeout!r}"
            )


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
