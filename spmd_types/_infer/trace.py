"""What a replayed rank did, in order, to which memory. Unpickling it does not import torch."""

from __future__ import annotations

import contextlib
import enum
import gc
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from .._core.diagnostics.locations import Location
from .._core.distributed_calls import Kind

Site: TypeAlias = Location | None
Group: TypeAlias = tuple[int, ...]


class Span(NamedTuple):
    """The memory of a tensor, in bytes."""

    storage: int
    start: int
    end: int
    layout: int
    """A hash of its shape and strides."""
    itemsize: int
    is_dense: bool
    """Whether it has all the bytes between its ends."""

    @property
    def is_scalar(self) -> bool:
        return self.end - self.start <= self.itemsize


class Effect(enum.IntEnum):
    OTHER = enum.auto()
    COPY = enum.auto()
    SCALE = enum.auto()
    """It multiplies its first operand by `factor`, or else by a tensor of one element."""
    ADD = enum.auto()
    DRAW = enum.auto()
    MASK = enum.auto()
    """A draw for dropout."""
    SELECT = enum.auto()
    """It takes parts of its first operand, by index."""


class Op(NamedTuple):
    key: int
    """A hash of the op and of its arguments other than tensors."""
    effect: Effect
    reads: Sequence[Span]
    writes: Sequence[Span]
    factor: float | None = None
    site: Site = None


class Collective(NamedTuple):
    kind: Kind
    group: Group
    """For a transfer, the sender and the receiver."""
    reads: Sequence[Span]
    writes: Sequence[Span]
    root: int | None
    """Its global rank."""
    is_sum: bool
    factor: float
    """What a sum is multiplied by."""
    cut: frozenset[int] | None
    """The weights behind an input that requires grad, if autograd does not see the call."""
    site: Site


class WeightRead(NamedTuple):
    """The first since its memory was last written."""

    weight: int
    span: Span


class Shard(NamedTuple):
    """This rank's part of a weight, before FSDP gathers it among others."""

    name: str
    span: Span
    trusted_over: Sequence[Group]
    """Where the whole weight is equal, whatever its parts are."""


class FunctionStart(NamedTuple):
    call: int
    name: str
    inputs: Sequence[Span | None]
    """For each argument that requires grad."""
    is_dtensors: bool
    site: Site
    recounts: tuple[Group, int] | None = None
    """For a conversion that changes how often the ranks' gradients count: by which power."""


class FunctionEnd(NamedTuple):
    call: int
    outputs: Sequence[Span]


class BackwardStart(NamedTuple):
    call: int
    given: Sequence[Span]


class BackwardEnd(NamedTuple):
    call: int
    returned: Sequence[Span | None]
    ran_a_backward: bool
    """As that of a reentrant checkpoint does."""
    site: Site


class Seed(NamedTuple):
    root: Span
    gradient: Span
    site: Site


class Arrival(NamedTuple):
    """A gradient is about to be added to a weight's."""

    weight: int
    gradient: Span


class Held(NamedTuple):
    name: str | None
    """If it is a model's parameter."""
    weight: int | None
    """If a forward has read this very tensor."""
    gradient: Span | None


class Step(NamedTuple):
    """An optimizer's, which has one of these at its start and another at its end."""

    is_end: bool
    held: Sequence[Held]
    site: Site


class State(NamedTuple):
    """A buffer or a frozen parameter, when first seen and before each update."""

    name: str
    span: Span
    is_parameter: bool
    written_at: Site


class Divisor(NamedTuple):
    """A scalar that requires grad is divided by a whole number."""

    value: float
    site: Site


class NumberRead(NamedTuple):
    span: Span
    site: Site


class Probe(NamedTuple):
    """A profile's recorder would have taken these tensors' values."""

    number: int
    spans: Sequence[Span]


class Use(enum.Enum):
    FACTOR = enum.auto()
    """Of the next op."""
    RATE = enum.auto()
    CONDITION = enum.auto()
    """Of the next step."""


class Dependence(NamedTuple):
    use: Use
    reads: Sequence[NumberRead]
    """The very objects that are in the trace."""
    site: Site


Event: TypeAlias = (
    Op
    | Collective
    | WeightRead
    | Shard
    | FunctionStart
    | FunctionEnd
    | BackwardStart
    | BackwardEnd
    | Seed
    | Arrival
    | Step
    | State
    | Divisor
    | NumberRead
    | Dependence
    | Probe
)


@dataclass
class Weight:
    names: Sequence[str]
    """Several, if it is a flat parameter."""
    shape: tuple[int, ...]
    site: Site
    is_random: bool
    """Or loaded: its first values are no constant."""
    is_tied: bool
    """Whether it was copied from another parameter, or broadcast."""
    sharded_over: Sequence[Group] = ()
    copied_over: Sequence[Group] = ()
    is_in_ddp: bool = False

    @property
    def is_matrix(self) -> bool:
        return sum(size > 1 for size in self.shape) > 1


@dataclass
class Trace:
    rank: int
    events: list[Event] = field(default_factory=list)
    weights: list[Weight] = field(default_factory=list)
    group_names: Mapping[Group, str] = field(default_factory=dict)
    stage_peers: set[int] = field(default_factory=set)
    """The ranks with which it exchanges activations or their gradients, outside any Function."""
    wrappers: set[str] = field(default_factory=set)
    computes_with_dtensors: bool = False
    declares_types: bool = False
    lacks_indices_from: Site = None
    """Where it drew more integers than are computed, as in shuffling a large data set."""
    obstacle: str | None = None
    """Why nothing can be inferred from it."""


def spans_in(event: Event) -> Iterator[Span]:
    fields: Any = (event.reads, event.writes) if isinstance(event, (Op, Collective)) else event
    for value in fields:
        for each in value if type(value) in (list, tuple) else (value,):
            if isinstance(each, Span):
                yield each


@contextlib.contextmanager
def fewer_collections(allocations: int) -> Iterator[None]:
    """One after this many, or none for 0. Each walks the many tuples of a trace."""
    before = gc.get_threshold()
    gc.set_threshold(allocations)
    try:
        yield
    finally:
        gc.set_threshold(*before)
