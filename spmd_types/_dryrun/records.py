"""What passes between the command and a replayed rank. Unpickling it does not import torch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Final, NamedTuple

from .._core.diagnostics.locations import Location
from .._script.records import RankResult, ScriptSpec


@dataclass(frozen=True, kw_only=True)
class DryRunSpec(ScriptSpec):
    """One run of `check`."""

    directory: str
    real: bool = False
    ranks: tuple[int, ...] | None = None


@dataclass(frozen=True)
class ReplayRequest:
    spec: DryRunSpec
    rank: int
    overlay: str | None
    """The folder that takes the script's writes, unless they are allowed."""
    earlier_overlays: Sequence[str]
    known: Mapping[Any, Any]
    """What earlier replays have learnt of the results of collectives."""


OUTLOOK: Final = "outlook"


class Outlook(NamedTuple):
    """Among the observations of an interim: enough to choose the next ranks, and to start them."""

    depends_on_rank: bool
    groups: Sequence[Sequence[int]]
    learnt: Mapping[Any, Any]


class LoggedCall(NamedTuple):
    signature: str
    text: str
    location: Location | None
    follows_guess: bool
    """Whether the rank had gone on without something that another should have sent it."""


@dataclass
class CallLog:
    """The calls of one rank on one group, or between two ranks in one direction."""

    ranks: Sequence[int]
    label: str
    axis: str | None = None
    is_transfer: bool = False
    calls: list[LoggedCall] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Replay(RankResult):
    rank: int
    depends_on_rank: bool = False
    groups: Sequence[Sequence[int]] = ()
    call_logs: Mapping[Any, CallLog] = field(default_factory=dict)
    learnt: Mapping[Any, Any] = field(default_factory=dict)
    missed: Sequence[int] = ()
    """The ranks whose values it had to do without."""
    lines: Mapping[str, set[int]] = field(default_factory=dict)
