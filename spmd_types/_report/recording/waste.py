"""Communication that the types show to be wasted."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass

from torch import Tensor

from ..._checker.events import Collective
from ..._core.axis_types import I, R, Shard, V
from ..._core.diagnostics.codes import Code
from ..._core.diagnostics.diagnostic import Diagnostic
from ..._core.diagnostics.errors import diagnose
from ..._core.diagnostics.locations import Location, Site
from ..._core.mesh_axis import MeshAxis, axis_label, parts_among
from ..._core.rules.moves import Move
from ..._core.tensor_type import Content
from ..._runtime.memory import type_of
from ..._runtime.mesh.axes import axis_of_group
from ..._runtime.naming import quoted_name, tabulate
from ..._torch.c10d import reduction_of
from ..records import Allocation
from .allocations import Allocations


@dataclass
class _Sum:
    """The result of an all-reduce."""

    axis: MeshAxis
    count: int
    site: Site | None
    hint: Diagnostic | None = None
    is_read_whole: bool = False


class Waste:
    def __init__(self, allocations: Allocations, events: Sized) -> None:
        self._allocations, self._events = allocations, events
        self._unread: dict[Allocation | None, _Sum] = {}
        self._sums: list[_Sum] = []
        self._gathers: list[Diagnostic] = []
        self._stated: set[Allocation] = set()
        """What derives from a declared type. `arange(n) + rank` does not, though it reads as R."""
        self._being_sharded: Allocation | None = None
        self._last_shard: tuple[object, ...] = ()

    def stated(self, tensors: Iterable[Tensor]) -> None:
        self._stated.update(filter(None, map(self._allocations.of, tensors)))

    def inherited(self, allocation: Allocation) -> None:
        self._stated.add(allocation)

    def computed(self, outputs: Iterable[Tensor], read: Iterable[Allocation | None]) -> None:
        if not self._stated.isdisjoint(read):
            self.stated(outputs)

    def read(self, allocations: Iterable[Allocation | None]) -> None:
        for allocation in allocations:
            if allocation is not self._being_sharded and allocation in self._unread:
                self._unread.pop(allocation).is_read_whole = True

    def before_move(self, move: Move, x: Tensor) -> None:
        allocation = self._allocations.of(x)
        found = self._unread.get(allocation)
        if found and _shards(move) and (found.axis, found.count) == (move.axis, x.numel()):
            self._being_sharded = allocation
            found.is_read_whole |= found.hint is not None  # One reduce-scatter gives one piece.
            found.hint = _sharded_sum(found, move)
        if move.op == "all_gather" and self._last_shard == self._piece(move, move.src, x):
            why = "it was cut from a tensor that every rank has whole, and has not changed since"
            self._gathers.append(_needless_gather(move.axis, x, why, "use the tensor that was cut"))

    def after_move(self, move: Move, result: Tensor) -> None:
        self._being_sharded = None
        self.stated([result])
        if move.op == "all_reduce":
            self._summed(move.axis, result)
        elif _shards(move) and move.axis.size() > 1:
            self._last_shard = self._piece(move, move.dst, result)

    def _piece(self, move: Move, typ: object, x: Tensor) -> tuple[object, ...]:
        """Equal for two moves if no kernel came between them, and one undoes the other."""
        layout = x.shape, x.stride()
        return move.axis, typ, self._allocations.of(x) or id(x), layout, len(self._events)

    def after_collective(self, call: Collective) -> None:
        if not call.checked or len(call.inputs) != 1:
            return
        axis, x = axis_of_group(call.group), call.inputs[0]
        is_stated = self._allocations.of(x) in self._stated
        self.stated(call.outputs)
        if call.kind == "all_reduce" and call.outputs and _is_sum(call):
            self._summed(axis, call.outputs[0])
        elif call.kind == "all_gather" and is_stated and _is_replicated(x, axis):
            why = f"each rank receives {axis.size()} copies of what it has"
            advice = "use it as it is, or repeat it locally; if the ranks do differ, declare it V"
            self._gathers.append(_needless_gather(axis, x, why, advice))

    def _summed(self, axis: MeshAxis, result: Tensor) -> None:
        if axis.size() > 1 and (allocation := self._allocations.of(result)):
            self._sums.append(_Sum(axis, result.numel(), Site.here()))
            self._unread[allocation] = self._sums[-1]

    def hints(self) -> Iterator[Diagnostic]:
        """An all-reduce is needed if any of its results was read whole, on any call."""
        needed = {_place(each) for each in self._sums if each.is_read_whole}
        yield from (each.hint for each in self._sums if each.hint and _place(each) not in needed)
        yield from self._gathers


def _place(found: _Sum) -> object:
    return found.site and (id(found.site.code), found.site.offset)


def _shards(move: Move) -> bool:
    is_piece = move.dst is V or isinstance(move.dst, Shard)
    return move.op == "convert" and move.src in (R, I) and is_piece


def _is_sum(call: Collective) -> bool:
    return reduction_of(call.arguments).name in ("sum", "avg")


def _is_replicated(x: Tensor, axis: MeshAxis) -> bool:
    """Zeros, guesses and Python numbers read as R, but may be anything."""
    typ = type_of(x)
    if typ is None or typ.content is not Content.DATA:
        return False
    parts = parts_among(axis, typ.certain().axes)
    return bool(parts) and all(typ.axes[p] in (R, I) and p not in typ.literal for p in parts)


def _sharded_sum(found: _Sum, move: Move) -> Diagnostic:
    label = axis_label(found.axis)
    hint = diagnose(
        Code.SUM_THEN_SHARD,
        f"the result of this all-reduce over `{label}` is only sharded over `{label}` again",
        help=f'call reduce_scatter(x, "{label}", src=P, dst={move.dst!r}): it sends half as much',
        axis=found.axis,
    )
    where: Location | None = found.site.location() if found.site else None
    note = f"it is converted to {move.dst!r} at {hint.location}, and nothing else reads it"
    return dataclasses.replace(hint, location=where, notes=(note,))


def _needless_gather(axis: MeshAxis, x: Tensor, why: str, advice: str) -> Diagnostic:
    name = quoted_name(x, "its input")
    return diagnose(
        Code.NEEDLESS_GATHER,
        f"`all_gather` over `{axis_label(axis)}` gathers what every rank has already",
        notes=[*tabulate([(name, x)]), why],
        help=advice,
        axis=axis,
    )
