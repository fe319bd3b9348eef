"""What passes between the command and a replayed rank. Unpickling it does not import torch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .._core.diagnostics.diagnostic import Diagnostic
from .._core.diagnostics.findings import Summary
from .._core.diagnostics.locations import Location


@dataclass(frozen=True)
class Setup:
    """One run of `check`."""

    target: str
    args: tuple[str, ...]
    is_module: bool
    world_size: int
    directory: str
    steps: int
    local: bool = True
    strict: bool = False
    real: bool = False
    ranks: tuple[int, ...] | None = None
    recorders: Mapping[str, Callable[[], Any]] = field(default_factory=dict)
    """Each makes an `Observer` on the rank. What its `result()` gives is in `Replay.recordings`."""


@dataclass(frozen=True)
class Order:
    setup: Setup
    rank: int
    shelf: str
    """A folder for what the script saves, shared by the ranks."""
    known: Mapping[Any, Any]
    """What earlier replays have learnt of the results of collectives."""


class Issued(NamedTuple):
    signature: str
    text: str
    location: Location | None
    follows_guess: bool
    """Whether the rank had gone on without something that another should have sent it."""


@dataclass
class Lane:
    """The calls of one rank on one group, or between two ranks in one direction."""

    ranks: Sequence[int]
    label: str
    axis: str | None = None
    is_transfer: bool = False
    calls: list[Issued] = field(default_factory=list)


@dataclass(frozen=True)
class Replay:
    rank: int
    diagnostics: tuple[Diagnostic, ...] = ()
    summary: Summary = field(default_factory=lambda: Summary(0, 0, ()))
    failure: str | None = None
    finished: bool = False
    """Whether it came to the script's end, or to the last step asked for."""
    stopped: bool = False
    steps: int = 0
    saw_types: bool = False
    saw_wrapper: bool = False
    depends_on_rank: bool = False
    groups: Sequence[Sequence[int]] = ()
    lanes: Mapping[Any, Lane] = field(default_factory=dict)
    learnt: Mapping[Any, Any] = field(default_factory=dict)
    missed: Sequence[int] = ()
    """The ranks whose values it had to do without."""
    lines: Mapping[str, set[int]] = field(default_factory=dict)
    recordings: Mapping[str, Any] = field(default_factory=dict)
