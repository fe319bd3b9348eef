"""Following dims through one rank's ops and collectives, by the tables of global mode."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Final, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..._checker.events import Collective
from ..._core.axis_types import Shard
from ..._core.distributed_calls import Kind
from ..._core.mesh_axis import MeshAxis
from ..._core.rules.moves import Move
from ..._core.rules.sharding import DimMap, Merged, Stretch, Whole
from ..._core.rules.transitions import REDUCTIONS
from ..._ops import BoundCall, Result
from ..._runtime import memory
from ..._runtime.tags import is_dtensor
from ..._torch.c10d import reduction_of
from ..._torch.private import has_storage
from ..groups import axis_or_none
from .dim_facts import Cut, DimFacts

_JOINS: Final = frozenset({"cat", "concat", "concatenate"})
_COPIES: Final = frozenset({"contiguous", "clone", "to", "float"})
_MOST_SUMS: Final = 8


class _Gathered(NamedTuple):
    axis: MeshAxis
    source: _Known
    is_piece: bool
    """False for a buffer that has the pieces in dim 0, and may yet be rearranged."""


@dataclass(eq=False)
class _Known:
    dims: tuple[int, ...]
    sums: frozenset[tuple[int, ...]] = frozenset()
    """For each of its terms, the dims that were last summed over to make it."""
    cut_dim: int | None = None
    """It is one of several pieces that were cut along this dim."""
    pieces_cut_dim: int | None = None
    """It is made of such pieces."""
    gathered: _Gathered | None = None
    piece: _Known | None = None
    """The first of the pieces that it is made of."""
    moved_from: _Known | None = None
    """Its elements are that tensor's, or some of them, rearranged."""


def sharded_by_type(tensor: Tensor) -> Mapping[MeshAxis, int]:
    if not is_dtensor(tensor):
        typ = memory.type_of(tensor)
        return {} if typ is None else typ.firm().certain().sharded
    dtensor: Any = tensor
    return {
        axis: placement.dim
        for at, placement in enumerate(dtensor.placements)
        if placement.is_shard() and (axis := axis_or_none(dtensor.device_mesh.get_group(at)))
    }


class DimTracker:
    """A tensor is known by its memory, so that `nn.Parameter(x)` is what `x` was."""

    def __init__(self) -> None:
        self._parents: list[int] = []
        self._storages: Any = WeakIdKeyDictionary()
        self._facts = DimFacts()

    def facts(self) -> DimFacts:
        same, facts = list(map(self._root, range(len(self._parents)))), self._facts
        cuts: dict[int, set[Cut]] = {}
        for dim, each in facts.cuts.items():
            cuts.setdefault(same[dim], set()).update(each)
        return DimFacts(
            same,
            cuts,
            {(axis, same[dim]) for axis, dim in facts.sharded},
            {(axis, frozenset(same[dim] for dim in dims)) for axis, dims in facts.summed},
            {same[dim] for dim in facts.whole},
            {(same[dim], same[other]) for dim, other in facts.stretched},
        )

    def observe(self, tensor: Tensor) -> tuple[int, ...]:
        known = self._known(tensor)
        self._use_as_it_is(known)
        return known.dims

    def _root(self, dim: int) -> int:
        parents = self._parents
        while parents[dim] != dim:
            parents[dim] = parents[parents[dim]]
            dim = parents[dim]
        return dim

    def _tie(self, first: int, second: int) -> None:
        low, high = sorted((self._root(first), self._root(second)))
        self._parents[high] = low

    def _known(self, tensor: Tensor, *, is_new: bool = False) -> _Known:
        types = sharded_by_type(tensor)
        while isinstance(inner := _inner(tensor), Tensor):
            tensor = inner
        views, place = {}, None
        if tensor.layout is torch.strided and not tensor.is_nested and has_storage(tensor):
            views = self._storages.setdefault(tensor.untyped_storage(), {})
            place = tensor.storage_offset(), tensor.shape, tensor.stride()
        if is_new or place not in views:
            start = len(self._parents)
            self._parents += range(start, start + tensor.ndim)
            views[place] = _Known(tuple(self._parents[start:]))
        known: _Known = views[place]
        for axis, dim in types.items():
            self._facts.sharded.update((axis, each) for each in known.dims[dim : dim + 1])
        return known

    def follow_op(self, call: BoundCall, in_model: bool) -> None:
        tensors = [value for _, value in call.operands if isinstance(value, Tensor)]
        if call.result is not Result.COMPUTED or not (tensors and call.outputs):
            return
        if any(x.is_nested for x in (*tensors, *call.outputs)):
            return
        given, made = list(map(self._known, tensors)), list(map(self._known, call.outputs))
        # A loss is reduced over its batch, and bookkeeping flattens anything.
        counts = call.outputs[0].ndim > 0 and (in_model or call.outputs[0].requires_grad)
        dims = call.op.dims(call) if call.op.dims else None
        if dims is None:
            self._facts.whole.update(dim for each in given for dim in each.dims if counts)
        else:
            self._line_up(call, dims, given, made, counts)
        if call.op.view:
            self._note_cuts(tensors[0], call.outputs, made)
        self._follow_pieces(call, given, made)
        first, *others = (each.moved_from or each for each in given)
        only_moves = call.op.view or call.op.name in (*_JOINS, *_COPIES, "stack")
        for known in made:
            if not only_moves or any(each is not first for each in others):
                known.moved_from = None
            elif known is not first:
                known.moved_from = first

    def holds_only(self, parts: Sequence[Tensor], whole: Tensor) -> bool:
        """Whether `parts` together are `whole`, copied or rearranged."""
        first, *others = (x.moved_from or x for x in map(self._known, (whole, *parts)))
        is_all = sum(each.numel() for each in parts) == whole.numel()
        return is_all and all(each is first for each in others)

    def _line_up(
        self, call: BoundCall, dims: DimMap, given: list[_Known], made: list[_Known], counts: bool
    ) -> None:
        pairs = zip(call.operands, dims.inputs, strict=True)
        inputs = [(value, labels) for (_, value), labels in pairs if isinstance(value, Tensor)]
        named: dict[Hashable, int] = {}
        lone: dict[Hashable, set[int]] = {}
        for (tensor, labels), known in zip(inputs, given, strict=True):
            for label, dim, size in zip(labels or (), known.dims, tensor.shape, strict=False):
                if label is None or isinstance(label, Whole):
                    self._facts.whole.update([dim] * counts)
                elif size == 1:
                    lone.setdefault(label, set()).add(self._root(dim))
                    if isinstance(label, Stretch):
                        lone.setdefault(label.label, set()).add(self._root(dim))
                elif not isinstance(label, Stretch):
                    self._tie(named.setdefault(label, dim), dim)
        for label, found in lone.items():
            if isinstance(label, Stretch) and label.label in named:
                self._facts.stretched.update((dim, named[label.label]) for dim in found)
        # Dims of one element may meet by broadcasting, so only a single one is passed on.
        passed = {label: min(found) for label, found in lone.items() if len(found) == 1}
        for at, (labels, known) in enumerate(zip(dims.outputs, made, strict=False)):
            if at not in dims.byproducts and len(labels) == len(known.dims):
                for label, dim in zip(labels, known.dims, strict=True):
                    parts = label.labels if isinstance(label, Merged) else (label,)
                    own = named if any(part in named for part in parts) else passed
                    self._tie(next((own[part] for part in parts if part in own), dim), dim)
        if summed := tuple(named[label] for label in dims.summed if label in named):
            sums = frozenset({summed})
        else:
            is_linear = bool(call.linear_groups())
            sums = frozenset().union(*(each.sums for each in given if is_linear))
        for known in made:
            known.sums = sums if len(sums) <= _MOST_SUMS else frozenset()

    def _note_cuts(self, base: Tensor, outputs: Sequence[Tensor], made: list[_Known]) -> None:
        for view, known in zip(outputs, made, strict=True):
            if view.ndim == base.ndim and memory.same_storage(view, base):
                for at, cut in _cuts(base, view):
                    self._facts.cuts.setdefault(known.dims[at], set()).add(cut)
                    known.cut_dim = at

    def _follow_pieces(self, call: BoundCall, given: list[_Known], made: list[_Known]) -> None:
        first = given[0]
        if call.op.name in (*_JOINS, "stack") and len({each.cut_dim for each in given}) == 1:
            made[0].piece = first
        if call.op.name in _JOINS:
            cut_dims = {each.cut_dim for each in given}
            made[0].pieces_cut_dim = cut_dims.pop() if len(cut_dims) == 1 else None
            # A program may have put its own piece back, for the sake of its gradient.
            found = next((each.gathered for each in given if each.gathered), None)
            if found and found.is_piece and len(given) == found.axis.size():
                dim = call.get("dim", 0) % max(len(made[0].dims), 1)
                self._join(found.axis, found.source, made[0], dim)
        elif call.op.view and made[0] is not first and call.op.name != "contiguous":
            found = first.gathered
            if found and not found.is_piece and len(made) == found.axis.size():
                for known in made:
                    known.gathered = found._replace(is_piece=True)
        elif len(given) == 1 and call.op.name in _COPIES:
            made[0].cut_dim, made[0].pieces_cut_dim = first.cut_dim, first.pieces_cut_dim
            made[0].gathered, made[0].piece = first.gathered, first.piece
        elif not call.op.view:
            for known in given:
                self._use_as_it_is(known)

    def _use_as_it_is(self, known: _Known) -> None:
        if known.gathered and not known.gathered.is_piece:
            self._join(known.gathered.axis, known.gathered.source, known, 0)

    def _join(self, axis: MeshAxis, piece: _Known, whole: _Known | None, dim: int | None) -> None:
        """The ranks' values of `piece`, joined along `dim`, are like `whole`."""
        if dim is None or dim >= len(piece.dims) or (whole and len(whole.dims) != len(piece.dims)):
            return
        self._facts.sharded.add((axis, piece.dims[dim]))
        for at, other in enumerate(whole.dims if whole else ()):
            if at != dim:
                self._tie(piece.dims[at], other)

    def _sum(self, axis: MeshAxis, terms: Sequence[_Known]) -> None:
        for known in terms:
            self._facts.summed.update((axis, frozenset(dims)) for dims in known.sums)
            known.sums = frozenset()

    def follow_move(self, move: Move, x: Tensor, result: Tensor) -> None:
        given, made = self._known(x), self._known(result)
        if move.op in REDUCTIONS:
            self._sum(move.axis, [given])
        if move.removed_dim is None and move.inserted_dim is None and x.ndim == result.ndim:
            sides = [(move.src, given), (move.dst, made)]
            moved = {typ.dim: known for typ, known in sides if isinstance(typ, Shard)}
            self._facts.sharded.update((move.axis, k.dims[dim]) for dim, k in moved.items())
            for at in range(x.ndim):
                if at not in moved and x.shape[at] == result.shape[at]:
                    self._tie(given.dims[at], made.dims[at])

    def follow_collective(self, collective: Collective) -> None:
        axis, kind = axis_or_none(collective.group), collective.kind
        inputs, outputs = collective.inputs, collective.outputs
        if axis is None or kind is Kind.BROADCAST or any(map(is_dtensor, (*inputs, *outputs))):
            return
        given = list(map(self._known, inputs))
        if kind in (Kind.ALL_REDUCE, Kind.REDUCE, Kind.REDUCE_SCATTER):
            if reduction_of(collective.arguments).name == "sum":
                self._sum(axis, given)
            if kind is not Kind.REDUCE_SCATTER:
                for source, output in zip(given, outputs, strict=False):
                    for pair in zip(source.dims, self._known(output).dims, strict=False):
                        self._tie(*pair)
                return
        buffers = [self._known(output).cut_dim for output in outputs]
        made = [self._known(output, is_new=True) for output in outputs]
        if kind in (Kind.ALL_GATHER, Kind.GATHER) and len(inputs) == 1 and outputs:
            dim = _longer_dim(outputs[0], inputs[0], axis)
            if len(outputs) == axis.size() and len(set(buffers)) == 1 and buffers[0]:
                self._join(axis, given[0], None, buffers[0])
            elif len(outputs) == 1 and dim:
                self._join(axis, given[0], made[0], dim)
            elif len(outputs) == axis.size() or dim == 0:
                for known in made:
                    known.gathered = _Gathered(axis, given[0], is_piece=len(outputs) > 1)
        elif kind in (Kind.REDUCE_SCATTER, Kind.SCATTER) and len(outputs) == 1 and inputs:
            if len(inputs) == 1:
                dim = _longer_dim(inputs[0], outputs[0], axis)
                dim = given[0].pieces_cut_dim or 0 if dim == 0 else dim
                self._join(axis, made[0], given[0], dim)
            elif len({each.cut_dim for each in given}) == 1:
                self._join(axis, made[0], given[0], given[0].cut_dim)
        elif kind is Kind.ALL_TO_ALL and given:
            piece = given[0] if len(given) > 1 else given[0].piece
            # Pieces of dim 0 are usually routed rows, which are no slice of anything.
            if piece is not None and piece.cut_dim:
                self._facts.sharded.add((axis, piece.dims[piece.cut_dim]))
                for known in made:
                    known.gathered = _Gathered(axis, piece, is_piece=len(outputs) > 1)


def _inner(tensor: Any) -> Any:
    """The local tensor of a DTensor, or the one that a functional collective is filling."""
    if is_dtensor(tensor):
        return tensor._local_tensor
    return tensor.elem if type(tensor).__name__ == "AsyncCollectiveTensor" else None


def _longer_dim(whole: Tensor, piece: Tensor, axis: MeshAxis) -> int | None:
    sizes = enumerate(itertools.zip_longest(whole.shape, piece.shape))
    longer = [(at, long, short) for at, (long, short) in sizes if long != short]
    is_one = len(longer) == 1 and whole.ndim == piece.ndim
    return longer[0][0] if is_one and longer[0][1] == longer[0][2] * axis.size() else None


def _cuts(base: Tensor, view: Tensor) -> Iterator[tuple[int, Cut]]:
    """If `view` is a slice of `base`, how it is cut from each dim in which it is shorter."""
    offset, found = int(view.storage_offset() - base.storage_offset()), []
    for at in sorted(range(base.ndim), key=base.stride, reverse=True):
        stride, is_shorter = base.stride(at), view.shape[at] < base.shape[at]
        if view.shape[at] > base.shape[at] or (is_shorter and not stride):
            return
        if is_shorter:
            start, offset = divmod(offset, stride)
            found.append((at, Cut(start, view.shape[at], view.stride(at) // stride)))
    if not offset:
        yield from found
