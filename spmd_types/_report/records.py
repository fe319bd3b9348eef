"""What a rank records for a report. Unpickling it does not import torch."""

from __future__ import annotations

import enum
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Final, NamedTuple

from .._core.diagnostics.diagnostic import Diagnostic
from .._core.diagnostics.locations import Location

MOST_STEPS: Final = 5
MOST_EVENTS: Final = 500_000


class StepPhase(enum.Enum):
    SETUP = "setup"
    BETWEEN = "between steps"
    FORWARD = "forward"
    BACKWARD = "backward"
    REDUCTION = "after backward"
    OPTIMIZER = "optimizer"


class Use(enum.Enum):
    """What memory is for, in the order that a chart stacks it."""

    PARAMETER = "parameters"
    STATE = "optimizer state"
    OTHER = "other"
    GRADIENT = "gradients"
    ACTIVATION = "activations"
    BACKWARD = "backward's temporaries"


class Frame(NamedTuple):
    file: str
    line: int
    function: str


Stack = tuple[Frame, ...]
"""The user's frames, innermost first."""


class Value(NamedTuple):
    """A tensor, such as `f32[4, 8]` with the types `(("tp", "P"),)`. A guess ends in "?"."""

    layout: str
    axes: tuple[tuple[str, str], ...] = ()
    remark: str = ""
    """Why it has no types, if it has none."""

    def __str__(self) -> str:
        types = ", ".join(f"{axis}: {kind}" for axis, kind in self.axes)
        return f"{self.layout} {{{types}}}" if types else self.layout


class Parameter(NamedTuple):
    value: Value
    nbytes: int
    is_tied: bool
    """Whether it is counted under another name."""
    after_backward: Value | None = None
    at_step: Value | None = None
    """The gradient that the optimizer was given."""


@dataclass(eq=False)
class Module:
    """The tensors are those of its first call."""

    name: str
    kind: str
    parent: Module | None = None
    inputs: dict[str, Value] | None = None
    outputs: dict[str, Value] | None = None
    parameters: dict[str, Parameter] = field(default_factory=dict)
    is_wrapped: bool = False
    """Whether its parent only wraps it, as DDP does."""

    def lineage(self) -> list[Module]:
        """From the outermost module to this one."""
        modules = [self]
        while modules[-1].parent is not None:
            modules.append(modules[-1].parent)
        return modules[::-1]

    @functools.cached_property
    def path(self) -> str:
        """To be read once recording has ended, since a module's parent may be found late."""
        return ".".join(module.name for module in self.lineage()[1:]) or self.kind

    @functools.cached_property
    def plain_path(self) -> str:
        """Its path as a verdict spells it, free of wrappers."""
        return ".".join(each.name for each in self.lineage()[1:] if not each.is_wrapped)


@dataclass(eq=False, slots=True)
class Call:
    """One call in the program, which may run several kernels."""

    stack: Stack
    module: Module | None
    types: str = ""


class Group(NamedTuple):
    axis: str
    ranks: Sequence[int]
    """In ascending order."""

    @property
    def size(self) -> int:
        return len(self.ranks)


class Precision(enum.Enum):
    """That of a matrix product."""

    FP8 = enum.auto()
    """Also 8-bit integers, and anything narrower."""
    HALF = enum.auto()
    TF32 = enum.auto()
    FULL = enum.auto()


@dataclass(eq=False, slots=True)
class TimelineEvent:
    """A kernel, or a collective if it has a group. Times are in seconds."""

    name: str
    phase: StepPhase
    step: int
    """From 1. What comes before the first forward is step 0."""
    call: Call
    start: float
    end: float
    layout: str = ""
    nbytes: int = 0
    """What a kernel reads and writes, or the size of a collective's whole buffer."""
    flops: int = 0
    precision: Precision = Precision.FULL
    group: Group | None = None


@dataclass(eq=False, slots=True)
class Allocation:
    nbytes: int
    device: str
    call: Call
    use: Use


class Change(NamedTuple):
    before: int
    """The index of the first event that finds it made."""
    allocation: Allocation
    is_free: bool


@dataclass
class Recording:
    events: list[TimelineEvent]
    changes: list[Change]
    """Those of the device that did the work, in order."""
    modules: list[Module]
    mesh: dict[str, int]
    device: str
    steps: int
    """How many were completed."""
    is_cut: bool
    """Whether the program went on after recording had reached its limit."""
    stage: int = 0
    found_in: dict[object, Module] = field(default_factory=dict)
    """By `finding_key`, the module that was running when a finding was first made."""
    unverified_ops: dict[Location | None, int] = field(default_factory=dict)
    """How many each line made."""


def finding_key(found: Diagnostic) -> object:
    return found.code, found.axis, found.location
