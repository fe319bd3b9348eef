"""Types follow the memory: a write through one tensor is seen by all of its aliases.

A storage gets a log only at the first write that changes a type while it has several tensors.
Each tensor remembers the epoch at which it got its own type, and reads only later writes.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any, Final, NamedTuple

import torch

from .._core.axis_types import AxisType, I, P, R, V
from .._core.mesh_axis import MeshAxis
from .._core.regions import Piece, Region, Write, WriteLog
from .._core.tensor_type import EMPTY, UNKNOWN, Content, TensorType
from .._torch.functorch import is_wrapper, unwrapped
from .._torch.private import DisableTorchFunction, storage_id, storage_use_count
from .tags import EPOCH, ORIGIN, TYPE, Origin, Transient, hide_tags, own_type

_ATTRIBUTE: Final = "_spmd_memory"
_MOST_WRITES_BENEATH: Final = 32
_MANY_PARTS: Final = 64
_PIN: Final = "_spmd_pin"
_clock = itertools.count(1)

tracked: Final[dict[int, int]] = {}
"""The storages that have a log or a watch. While there are none, reads cost nothing."""

_unseen_writers: Final[weakref.WeakKeyDictionary[object, weakref.WeakSet[Memory]]] = (
    weakref.WeakKeyDictionary()
)
"""For each, the storages whose types have changed since it last wrote."""
_WHOLE_STORAGE: Final = Region.of(0, (1 << 62,), (1,), 1)


class Epoch(Transient):
    __slots__ = ("value",)

    def __init__(self) -> None:
        self.value = next(_clock)


class Watch(NamedTuple):
    """Calls `on_read(operand, results)` whenever an op reads part of `region`."""

    region: Region
    on_read: Callable[[torch.Tensor, list[torch.Tensor]], None]


class History(NamedTuple):
    """What the views of one tensor share once autograd records a write through any of them."""

    since: int
    """The epoch at which they began to take a gradient, or 0."""
    kinds: dict[MeshAxis, AxisType]
    """They have one gradient, so they are all R or all I."""


class Memory:
    """What is known of one storage. It lives and dies with the storage's Python object."""

    def __init__(self, address: int) -> None:
        self._address, self.serial = address, next(_clock)
        self._tracked = tracked  # Globals may be gone by the time that this is deleted.
        self.log: WriteLog | None = None
        self.parameters: WriteLog | None = None
        """The regions that parameters occupy, with their types."""
        self.retyped = False
        """Whether aliases were given different types, so that any write may change one."""
        self.version = 0
        """The highest version counter that a checked write left behind."""
        self.holds_gradient = False
        self.watches: list[Watch] = []
        self.histories: dict[int, History] = {}

    def track(self) -> None:
        tracked[self._address] = id(self)

    def forget_writes(self) -> None:
        self.log, self.watches, self.histories = None, [], {}
        self._untrack()

    def __del__(self) -> None:
        self._untrack()

    def _untrack(self) -> None:
        # In a cycle this outlives its storage, whose address may by now be another's.
        if self._tracked.get(self._address) == id(self):
            del self._tracked[self._address]


class Part(NamedTuple):
    """The bytes from `lo` to `hi` of a tensor's storage, and the type that the tensor has there."""

    lo: int
    hi: int
    type: TensorType | None
    exact: bool
    """False if other parts lie between the same bounds."""


def is_tracked(tensor: Any) -> bool:
    if not isinstance(tensor, torch.Tensor):
        return False
    try:
        return storage_id(tensor) in tracked
    except RuntimeError:  # Sparse tensors and wrappers have no storage.
        return is_wrapper(tensor) and is_tracked(unwrapped(tensor))


def same_storage(a: torch.Tensor, b: torch.Tensor) -> bool:
    try:
        return bool(storage_id(unwrapped(a)) == storage_id(unwrapped(b)))
    except RuntimeError:
        return False


def memory_of(tensor: Any, *, create: bool = False) -> Memory | None:
    if not isinstance(tensor, torch.Tensor):
        return None
    try:
        with DisableTorchFunction():
            storage = unwrapped(tensor).untyped_storage()
    except RuntimeError:
        return None
    memory: Memory | None = storage.__dict__.get(_ATTRIBUTE)
    if memory is None and create:
        memory = storage.__dict__[_ATTRIBUTE] = Memory(storage._cdata)
    return memory


def holds_gradient(tensor: Any) -> bool:
    memory = memory_of(tensor)
    return memory is not None and memory.holds_gradient


def region_of(tensor: torch.Tensor) -> Region:
    tensor = unwrapped(tensor)
    with DisableTorchFunction():
        offset, shape = int(tensor.storage_offset()), tuple(tensor.shape)
        return Region.of(offset, shape, tensor.stride(), tensor.element_size())


def is_leaf(tensor: torch.Tensor) -> bool:
    """`is_leaf`, which may raise for a view that was made without grad of a tensor that has it."""
    return (tensor._base is None or not tensor._base.requires_grad) and tensor.is_leaf


def is_parameter(tensor: Any) -> bool:
    """Whether `tensor` is something that an optimizer would update."""
    if not isinstance(tensor, torch.Tensor):
        return False
    # This is `isinstance`, without the Python that its metaclass runs.
    if issubclass(type(tensor), torch.nn.Parameter) or getattr(tensor, "_is_param", False):
        return True
    with DisableTorchFunction():
        return tensor.requires_grad and is_leaf(tensor)


def graph_of(tensor: torch.Tensor) -> int:
    """Names the views that share a history in autograd; 0 if they take no gradient."""
    with DisableTorchFunction():
        base = _base_of(tensor)
        return base._cdata if base.requires_grad else 0


def _base_of(tensor: torch.Tensor) -> torch.Tensor:
    tensor = unwrapped(tensor)
    return tensor if tensor._base is None else tensor._base


def begin_history(tensor: torch.Tensor) -> None:
    """A write is about to make `tensor` take a gradient, so earlier ones hid nothing from it."""
    memory = memory_of(tensor) if is_tracked(tensor) else None
    with DisableTorchFunction():
        if memory is not None and not (base := _base_of(tensor)).requires_grad:
            memory.histories[base._cdata] = History(next(_clock), {})


def stamp(tensor: Any, typ: TensorType, origin: Origin | None = None) -> None:
    """Give `tensor` its own type, which supersedes every write so far."""
    if type(tensor) is not torch.Tensor:
        hide_tags(tensor)
    setattr(tensor, TYPE, typ)
    if origin is not None:
        setattr(tensor, ORIGIN, origin)
    if tracked and is_tracked(tensor):
        setattr(tensor, EPOCH, Epoch())


def retype(
    tensor: Any, before: TensorType | None, after: TensorType, origin: Origin | None = None
) -> None:
    """Stamp a tensor whose aliases go on being `before`."""
    stamp(tensor, after, origin)
    if allows_more(before, after):
        note_retyped(tensor)


@functools.lru_cache(maxsize=4096)
def allows_more(before: TensorType | None, after: TensorType) -> bool:
    """Whether a write that keeps a tensor `after` could contradict an alias that is `before`."""
    if before is None or before is after:
        return False
    return before.is_zero or any(
        t in (R, I) and after.axes.get(a) in (V, P) for a, t in before.axes.items()
    )


def note_retyped(tensor: Any) -> None:
    memory = memory_of(tensor, create=True)
    if memory is not None:
        memory.retyped = True


def inherit_epoch(view: torch.Tensor, base: torch.Tensor) -> None:
    """Make a new view see the same writes as its base."""
    if EPOCH in base.__dict__:
        view.__dict__[EPOCH] = base.__dict__[EPOCH]


def pin(parameter: torch.Tensor, typ: TensorType) -> None:
    """Make the parameter's type known to writes through its aliases."""
    memory = memory_of(parameter, create=True)
    if memory is not None and not torch.nn.parameter.is_lazy(parameter):  # That has no shape yet.
        memory.parameters = memory.parameters or WriteLog()
        memory.parameters.record(Write(region_of(parameter), typ, next(_clock)))


class _Pin(Transient):
    __slots__ = ("place",)

    def __init__(self, place: tuple[Any, ...]) -> None:
        self.place = place


def keep_pinned(parameter: torch.Tensor) -> None:
    """`pin`, unless the parameter has neither moved nor changed its type since the last time."""
    typ, memory = own_type(parameter), memory_of(parameter, create=True)
    if typ is None or memory is None:
        return
    known, place = parameter.__dict__.get(_PIN), (memory.serial, typ)
    if type(known) is not _Pin or known.place != place:
        pin(parameter, typ)
        parameter.__dict__[_PIN] = _Pin(place)


def parameter_types(tensor: torch.Tensor, region: Region | None = None) -> set[TensorType]:
    """The types of the parameters that share memory with `tensor`, or with part of its storage."""
    memory = memory_of(tensor)
    if memory is None or memory.parameters is None:
        return set()
    pieces = memory.parameters.read(region or region_of(tensor), 0)
    return {piece.write.type for piece in pieces if piece.write}


def record_write(tensor: torch.Tensor, typ: TensorType, origin: Origin | None = None) -> None:
    """Note that all of `tensor` has just been written, and now has type `typ`."""
    changed = typ is not own_type(tensor)
    memory = memory_of(tensor)
    logged = (memory is not None and memory.log is not None) or (changed and bool(_unseen_writers))
    logged = logged or (
        (changed or (memory is not None and memory.retyped)) and _has_aliases(tensor)
    )
    if logged:
        log_region(tensor, region_of(tensor), typ)
    stamp(tensor, typ, origin)
    if logged or memory is not None or typ.is_zero:
        note_version(tensor)


def log_region(tensor: torch.Tensor, region: Region, typ: TensorType) -> None:
    """Note that part of the tensor's storage now has type `typ`."""
    memory = memory_of(tensor, create=True)
    if memory is not None:
        if typ.spec is not None and len(typ.spec) != len(region.shape) and is_wrapper(tensor):
            typ = typ.replace(spec=None)  # It knows nothing of the mapped dims.
        memory.log = memory.log or WriteLog()
        graph = graph_of(tensor) if torch.is_grad_enabled() else 0
        earlier = memory.log.read(region, 0) if memory.histories else ()
        replaced = {w.epoch: w for *_, old in earlier if old for w in (old, *old.beneath)}
        beneath = tuple(
            w._replace(beneath=())
            for w in replaced.values()
            if w.graph not in (0, graph) and w.region.overlaps(region)
        )[-_MOST_WRITES_BENEATH:]
        memory.log.record(Write(region, typ, next(_clock), graph=graph, beneath=beneath))
        if graph:
            kinds = memory.histories.setdefault(graph, History(0, {})).kinds
            kinds.update({a: k for a, k in typ.axes.items() if k in (R, I) and not typ.is_zero})
        memory.track()
        for changed in _unseen_writers.values() if _unseen_writers else ():
            changed.add(memory)


def forget_writes_under(writer: object) -> None:
    """`writer` has filled its buffers again, out of sight, and nobody knows which they are.

    They have no types but those that writes gave them since it last did so.
    """
    for memory in _unseen_writers.get(writer, ()):
        if memory.log is not None:
            memory.log.record(Write(_WHOLE_STORAGE, UNKNOWN, next(_clock)))
    _unseen_writers[writer] = weakref.WeakSet()


def _has_aliases(tensor: torch.Tensor) -> bool:
    try:
        storage = tensor.untyped_storage()
    except RuntimeError:
        return is_wrapper(tensor)
    # One reference is the tensor's, and one the Python storage object's.
    return storage_use_count(storage._cdata) > 2


def note_version(tensor: torch.Tensor, *, create: bool = True) -> None:
    """Vouch for every write to `tensor` so far."""
    if (memory := memory_of(tensor, create=create)) is not None:
        with DisableTorchFunction():
            if not tensor.is_inference():
                memory.version = max(memory.version, tensor._version)


def written_unseen(tensor: torch.Tensor) -> bool:
    """Whether a new or vouched-for tensor has since been written while checking was off."""
    with DisableTorchFunction():
        if tensor.is_inference() or not tensor._version:
            return False
        memory = memory_of(tensor)
        return memory is None or tensor._version > memory.version


def has_many_parts(tensor: torch.Tensor) -> bool:
    """Whether `parts_of` would be slow, as for a buffer that gets one value at each step."""
    memory = memory_of(tensor)
    if memory is None or memory.log is None or is_parameter(tensor):
        return False
    return memory.log.count_within(region_of(tensor)) > _MANY_PARTS


def parts_of(tensor: Any) -> list[Part] | None:
    """What `tensor` holds, or None if its own type is still the whole story."""
    if not (tracked and is_tracked(tensor)) or is_parameter(tensor):
        return None
    memory = memory_of(tensor)
    if memory is None or memory.log is None:
        return None
    epoch, own, region = tensor.__dict__.get(EPOCH), own_type(tensor), region_of(tensor)
    pieces = memory.log.read(region, epoch.value if isinstance(epoch, Epoch) else 0)
    if all(piece.write is None for piece in pieces):
        return None
    exact = region.dense and all(_is_dense(piece) for piece in pieces)
    parts = [
        Part(lo, hi, own if write is None else _as_seen(write, region, own), exact)
        for lo, hi, write in pieces
    ]
    if memory.histories and (history := memory.histories.get(graph_of(tensor))):
        return [part._replace(type=part.type and _in_history(part.type, history)) for part in parts]
    return parts


def _in_history(typ: TensorType, history: History) -> TensorType:
    swapped = {a: k for a, k in history.kinds.items() if {k, typ.axes.get(a)} == {R, I}}
    return typ.with_axes(swapped) if swapped else typ


def unrecorded_writes(tensor: Any) -> list[tuple[TensorType, TensorType]]:
    """For each write to `tensor` that its history lacks, the types before and after."""
    memory = memory_of(tensor) if is_tracked(tensor) else None
    if memory is None or memory.log is None or not (graph := graph_of(tensor)):
        return []
    epoch, history = tensor.__dict__.get(EPOCH), memory.histories.get(graph)
    since = max(epoch.value if isinstance(epoch, Epoch) else 0, history.since if history else 0)
    found = []
    for *_, write in [] if is_parameter(tensor) else memory.log.read(region_of(tensor), since):
        if write is not None and write.graph != graph:
            recorded = [old for old in write.beneath if old.graph == graph and old.epoch > since]
            found += [(old.type, write.type) for old in recorded]
            if not any(old.region.contains(write.region) for old in recorded):
                found.append((own_type(tensor) or EMPTY, write.type))
    return found


def _is_dense(piece: Piece) -> bool:
    return piece.write is None or (piece.write.region.dense and not piece.write.blurred)


def _as_seen(write: Write, region: Region, own: TensorType | None) -> TensorType:
    """The type of a write, in terms of another tensor over the same memory."""
    typ = write.type
    if own is not None and own.content is Content.DATA:
        # R and I differ only in their gradients, which belong to the tensor, not to the memory.
        kept = {a: t for a, t in own.axes.items() if {t, typ.axes.get(a)} == {R, I}}
        typ = typ.with_axes(kept) if kept else typ
    if typ.spec is None or (write.region.shape, write.region.strides) == region[2:4]:
        return typ if typ.spec or own is None or own.spec is None else typ.replace(spec=own.spec)
    extents = [size * stride for size, stride in zip(region.shape, region.strides, strict=True)]
    entries = [() for _ in extents] if not write.blurred else []
    spec: list[Any] = list(entries)
    for entry, size, stride in zip(
        typ.spec, write.region.shape, write.region.strides, strict=False
    ):
        dims = [dim for dim, extent in enumerate(extents) if spec and extent == size * stride]
        if entry and dims:
            said = own.sharded.get(entry[0]) if own else None
            spec[max(dims, key=lambda dim: (dim == said, region.shape[dim]))] = entry
    if any(spec) or own is None:
        return typ.replace(spec=tuple(spec) if any(spec) else None)
    # If the write spans a dim that is sharded here, it was sharded along some other dim.
    spans = {n * stride for n, stride in zip(write.region.shape, write.region.strides, strict=True)}
    spanned = [dim for dim in own.sharded.values() if dim < len(spec) and extents[dim] in spans]
    return typ.replace(spec=tuple(spec) if spanned and typ.sharded else own.spec)


def join(types: list[TensorType | None]) -> tuple[TensorType, list[Any]]:
    """The type of a tensor with these parts, and the axes on which they have none in common."""
    distinct = list(dict.fromkeys(typ or EMPTY for typ in types))
    if len(distinct) == 1:
        return distinct[0], []
    filled = [typ for typ in distinct if typ.content is Content.DATA and typ is not EMPTY]
    if not filled:
        return next((typ for typ in distinct if not typ.is_zero), distinct[0]), []
    axes, clashes = {}, []
    for axis in {axis for typ in filled for axis in typ.axes}:
        kinds = {typ.axes[axis] for typ in filled if axis in typ.axes}
        if P in kinds and len(kinds) > 1:
            clashes.append(axis)
        elif V not in kinds and any(typ.is_unknown_on(axis) for typ in filled):
            continue
        axes[axis] = next(kind for kind in (P, V, R, I) if kind in kinds)
    specs = {typ.spec for typ in filled if typ.spec and V in typ.axes.values()}
    sharded = {axis for typ in filled for axis in typ.sharded}
    if any(t.axes.get(a) in (R, I) and a not in t.literal for t in filled for a in sharded):
        specs = set()  # Equal values as long as a piece are no piece of anything.
    joined = TensorType.of(
        axes,
        specs.pop() if len(specs) == 1 else None,
        open=any(typ.open for typ in filled),
        literal=[axis for axis in axes if all(axis in typ.literal for typ in filled)],
        mixed=[axis for typ in filled for axis in typ.mixed],
    )
    return joined, clashes


def type_of(value: Any) -> TensorType | None:
    """The type that `value` has now. An axis on which only some parts are P reads as P."""
    if tracked and (parts := parts_of(value)) is not None:
        return join([part.type for part in parts])[0]
    typ = getattr(value, TYPE, None)
    return typ if type(typ) is TensorType else None
