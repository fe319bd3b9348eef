"""Where the checker forgives a raw collective, in the manner of `ops/fallbacks.py`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Final, NamedTuple, TypeAlias

from ..._core.diagnostics.codes import Code
from ..._core.diagnostics.errors import Conflict
from ..._core.tensor_type import UNKNOWN, TensorType
from ..._runtime.scope import Phase
from ..._torch.frames import Caller


class CollectiveAttempt(NamedTuple):
    phase: Phase
    strict: bool


_Fallback: TypeAlias = Callable[
    [CollectiveAttempt, Conflict, Caller], CollectiveAttempt | TensorType | None
]


def on_pytorchs_tensor(
    attempt: CollectiveAttempt, conflict: Conflict, caller: Caller
) -> CollectiveAttempt | None:
    """What PyTorch sends for itself, such as a pickled object, has no declared type."""
    if conflict.code is Code.MISSING_TYPE and caller.is_pytorchs_collective:
        return attempt._replace(strict=False)
    return None


def in_pytorchs_hook(
    attempt: CollectiveAttempt, conflict: Conflict, caller: Caller
) -> TensorType | None:
    """PyTorch's own hooks fill their buckets where we cannot see."""
    return UNKNOWN if attempt.phase is Phase.BACKWARD and caller.is_pytorchs_collective else None


FALLBACKS: Final[tuple[_Fallback, ...]] = (on_pytorchs_tensor, in_pytorchs_hook)
