"""What a rank writes down, in the order in which it happened.

A tensor is known by its memory, so views need no entry. What a view cannot tell is who else looks
at the same memory, and so each operand has a *route*, which says where its gradient goes: a number
below, or that of a `WeightRead` or of a `FunctionEnd`. An operand that takes no gradient has None.
"""

from __future__ import annotations

import contextlib
import enum
import math
import pickle
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Final, NamedTuple, TypeAlias

import torch

from .._core.diagnostics.locations import Location
from .._core.distributed_calls import Kind
from .values import Stored

DIRECT: Final = 0
"""To the op that wrote the memory."""
DETACHED: Final = -1
"""Through a leaf, such as a pipeline stage's input. It goes on only where a backward resumes."""
GIVEN: Final = -2
"""The gradient that the script gave to `backward`. It counts unless a detached one arrives."""

Site: TypeAlias = Location | None


class Region(NamedTuple):
    """The memory of a tensor, in elements. A complex number is a last dim of two."""

    storage: int
    capacity: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def end(self) -> int:
        last = sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        return self.offset + last + 1 if self.numel else self.offset

    def overlaps(self, other: Region) -> bool:
        return self.storage == other.storage and self.offset < other.end and other.offset < self.end


class Source(NamedTuple):
    region: Region
    route: int | None


@dataclass(frozen=True, slots=True)
class Operand:
    value: Stored
    source: Source | None
    """None if it takes no gradient."""
    is_conjugate: bool = False


class Entry:
    __slots__ = ()

    def regions(self) -> Iterator[Region]:
        """The memory that it touches."""
        return iter(())


@dataclass(slots=True, eq=False)
class OpEntry(Entry):
    """An ATen op through which a gradient can flow."""

    name: str
    """Such as `aten.mm.default`."""
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    operands: Sequence[Operand]
    """Those that stand for the tensors in `args` and `kwargs`."""
    outputs: Sequence[Region | None]
    """What it wrote to, and then the tensors that it made. None for one that holds integers."""
    written: int
    dtype: torch.dtype
    device: torch.device
    site: Site
    origins: frozenset[int]
    """The draws and the state from which the operands that take no gradient were computed."""
    generator: Stored | None = None

    def regions(self) -> Iterator[Region]:
        yield from (each.source.region for each in self.operands if each.source)
        yield from filter(None, self.outputs)


@dataclass(slots=True, eq=False)
class CopyEntry(Entry):
    """Values that are copied or cast, each source into a target of the same number of elements."""

    pairs: Sequence[tuple[Source, Region]]
    cuts: bool = False
    """Whether the targets took a gradient until now, which then ends here."""
    is_scaled: bool = False
    """Whether they were multiplied on the way. Only gradients are followed through that."""

    def regions(self) -> Iterator[Region]:
        for source, target in self.pairs:
            yield from (source.region, target)


@dataclass(slots=True, eq=False)
class CollectiveEntry(Entry):
    kind: Kind
    channel: tuple[object, ...]
    """The calls with one channel match in their order."""
    ranks: tuple[int, ...]
    """For a transfer, the sender and the receiver."""
    inputs: Sequence[Source]
    outputs: Sequence[Region]
    site: Site
    root: int | None = None
    reduction: str | None = None
    factor: float = 1.0
    """What this rank's input is multiplied by."""
    sent: Sequence[int] = ()
    """How many elements an all-to-all sends to each rank."""
    dims: tuple[int, int] | None = None
    value: Stored | None = None
    """The input of a maximum or a minimum."""
    of_gradients: bool = False
    is_raw: bool = False
    """Whether a gradient should flow through it, though autograd knows nothing of it."""

    def regions(self) -> Iterator[Region]:
        yield from (each.region for each in self.inputs)
        yield from self.outputs


@dataclass(slots=True, eq=False)
class FunctionStart(Entry):
    route: int
    inputs: Sequence[Source | None]

    def regions(self) -> Iterator[Region]:
        """A collective's result must land before the Function, and not inside it."""
        return (each.region for each in self.inputs if each is not None)


@dataclass(slots=True, eq=False)
class FunctionEnd(Entry):
    route: int
    """That of the outputs which are views of inputs."""
    name: str
    inputs: Sequence[Source | None]
    """One for each argument."""
    outputs: Sequence[Region | None]
    aliases: Mapping[int, int]
    """For each output that is a view of an input, that input's route."""
    site: Site
    communicates: bool = False
    is_opaque: bool = False
    """Whether a kernel that we cannot see into wrote some of its values."""
    signature: tuple[object, ...] | None = None
    """Its class and its inputs' values, if its backward may be what defines its gradient."""
    is_library: bool = False

    def regions(self) -> Iterator[Region]:
        yield from (each.region for each in self.inputs if each)
        yield from filter(None, self.outputs)


@dataclass(slots=True, eq=False)
class FunctionBackward(Entry):
    """What a Function's backward did, in the script's own backward pass."""

    route: int
    backward: int
    communicates: bool
    given: Sequence[Stored | None]
    returned: Sequence[Stored | None]
    site: Site


@dataclass(frozen=True)
class Model:
    kind: str
    number: int
    """Among the rank's models of that class."""
    variable: str | None = field(compare=False)


@dataclass(slots=True, eq=False)
class Weight(Entry):
    """A leaf that requires grad, or a tensor that an optimizer holds, when it is first met."""

    number: int
    name: str | None
    """Its path in a model, or its variable."""
    model: Model | None
    is_parameter: bool
    made_at: Site
    drawn_at: Site
    ddp_over: tuple[int, ...] = ()
    """The ranks of the DistributedDataParallel that has it."""
    is_dtensor: bool = False
    sharded_over: Sequence[tuple[int, ...]] = ()
    """Groups of ranks on which its type or its placements say that it is sharded."""
    copied_over: Sequence[tuple[int, ...]] = ()
    tied_over: tuple[int, ...] | None = None
    """The ranks of the broadcast that last wrote it; empty for a `copy_` from another weight."""


@dataclass(slots=True, eq=False)
class WeightRead(Entry):
    """The first use of a weight, in this memory, since the last update."""

    route: int
    weight: int
    region: Region
    value: Stored | None

    def regions(self) -> Iterator[Region]:
        yield self.region


@dataclass(slots=True, eq=False)
class GapEntry(Entry):
    """Autograd knows how this memory was computed from these weights, and we do not."""

    region: Region
    behind: Sequence[Source]
    reason: str
    site: Site

    def regions(self) -> Iterator[Region]:
        yield self.region


class Root(NamedTuple):
    source: Source
    seed: Stored | None
    """None for a loss, which was given no gradient."""
    value: Stored | None
    seed_was_received: bool


@dataclass(slots=True, eq=False)
class BackwardEntry(Entry):
    number: int
    roots: Sequence[Root]
    accumulates: bool
    """False for `autograd.grad`."""
    only: frozenset[int] | None
    """The weights that it was restricted to."""
    cleared: frozenset[int]
    """The weights whose gradients were cleared since the last backward."""
    holding: frozenset[int]
    """Those that still had a gradient."""
    site: Site
    was_used: bool = False
    """Whether anything read the values that `autograd.grad` returned."""
    was_read: bool = False
    """Whether the script computed anything from gradients between this pass and the next."""

    def regions(self) -> Iterator[Region]:
        return (root.source.region for root in self.roots)


@dataclass(slots=True, eq=False)
class Held:
    """A tensor that is about to be updated."""

    weight: int
    region: Region
    value: Stored
    gradient: Stored | None
    gradient_region: Region | None
    settings: Mapping[str, object] = field(default_factory=dict)
    state: tuple[Stored, ...] = ()
    was_dropped: bool = False
    """Whether backward left it a gradient, which the script has since removed."""
    edited_at: Site = None
    """Where its gradient was changed other than linearly, as by clamping."""
    unedited: Stored | None = None
    after: Stored | None = None
    is_from_backward: bool = True
    """Whether its gradient was seen to be computed from one that a backward pass left."""


class Fate(enum.Enum):
    """What is first done with the result of an update."""

    UNTOUCHED = enum.auto()
    READ = enum.auto()
    EDITED = enum.auto()
    """In place, as by clamping."""
    OVERWRITTEN = enum.auto()


@dataclass(slots=True, eq=False)
class Aftermath(Entry):
    """What became of the last update of a held tensor, before the next round."""

    weight: int
    fate: Fate = Fate.UNTOUCHED
    site: Site = None
    result: Stored | None = None
    """What the update made, if that was overwritten before the step ended."""


@dataclass(slots=True, eq=False)
class UpdateEntry(Entry):
    optimizer: int | None
    """None for an update by hand."""
    held: list[Held]
    site: Site
    is_superseded: bool = False
    """Whether another optimizer did the work inside this one's step."""
    is_made: bool = True
    """False for the one at which the script was stopped."""

    def regions(self) -> Iterator[Region]:
        for each in self.held:
            yield from filter(None, (each.region, each.gradient_region))


@dataclass(slots=True, eq=False)
class GradientUse(Entry):
    """A gradient that was reduced outside `.grad` meets optimizer state or a weight."""

    region: Region
    value: Stored
    factor: float

    def regions(self) -> Iterator[Region]:
        yield self.region


@dataclass(slots=True, eq=False)
class ScalingEntry(Entry):
    """A gradient is multiplied, in place, for clipping or to undo loss scaling."""

    region: Region
    factor: float
    site: Site
    is_clipping: bool


@dataclass(slots=True, eq=False)
class DrawEntry(Entry):
    origin: int
    op: str
    value: Stored
    site: Site


@dataclass(slots=True, eq=False)
class StateEntry(Entry):
    """A buffer or a parameter that is not trained, when it is first seen and once it changed."""

    origin: int
    name: str
    is_parameter: bool
    value: Stored
    moment: tuple[int, bool]
    """How many updates there have been, and whether the next is about to be made."""
    written_at: Site


@dataclass(slots=True, eq=False)
class ModuleEntry(Entry):
    """A call of a module, kept for the comparison with one rank."""

    name: str
    inputs: Sequence[Stored]
    """Only an outermost call has any."""
    outputs: Sequence[Stored]


@dataclass(slots=True, eq=False)
class Interruption(Entry):
    """The tape ends here, before the script does."""

    reason: str
    remedy: str
    site: Site


@dataclass(slots=True, eq=False)
class Surroundings(Entry):
    """What advice needs to know of the script."""

    libraries: frozenset[str]
    wrappers: frozenset[str]
    widened: frozenset[str]
    declares_types: bool


def tape_path(folder: Path, rank: int) -> Path:
    return folder / f"tape.{rank}"


def read_tape(folder: Path, rank: int) -> list[Entry]:
    """As much as was written. A rank that was killed leaves what it had at its last update."""
    entries: list[Entry] = []
    with (
        contextlib.suppress(FileNotFoundError, EOFError, pickle.UnpicklingError),
        tape_path(folder, rank).open("rb") as stream,
    ):
        while True:
            entries += pickle.load(stream)
    return entries


def was_widened(folder: Path, world_size: int) -> bool:
    """If a script failed, this may be why."""
    entries = (each for rank in range(world_size) for each in read_tape(folder, rank))
    return any(isinstance(each, Surroundings) and each.widened for each in entries)
