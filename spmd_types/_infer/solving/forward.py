"""What the forward pass does: in each Function, around each weight, and on the way to a loss."""

from __future__ import annotations

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from ..._core.distributed_calls import POINT_TO_POINT, REDUCING, Kind
from .. import trace
from ..trace import Collective, Effect, Group, Op, Span, Trace
from .memory import Memory
from .walk import Walker

_NONE: frozenset[int] = frozenset()


class _Ancestry(NamedTuple):
    sources: int = 0
    """A bit for each draw, buffer and cut gradient behind it."""
    flows: bool = False
    weight: int | None = None
    """That which it is, but for a cast."""
    last: frozenset[int] = _NONE
    """The last matrices behind it, if no collective has come since."""
    before_last: frozenset[int] = _NONE
    arguments: frozenset[tuple[int, int]] = frozenset()
    """The running Functions' inputs behind it, by call and position."""
    is_routed: bool = False
    """Whether an all-to-all has sent it here, and no collective has come since."""
    unless_loss: int = 0
    """The bit of a scalar's raw sum. It cuts nothing if backward starts from a multiple of that."""


@dataclass
class FunctionCall:
    start: trace.FunctionStart
    started_at: int
    end: trace.FunctionEnd | None = None
    ended_at: int = 0
    passes: dict[int, list[Collective]] = field(default_factory=lambda: defaultdict(list))
    """The collectives that each input goes through."""
    factor: float | None = 1.0
    """What it multiplies by, if it only moves and scales."""


class Exit(NamedTuple):
    """A collective that joins a matrix's results with other ranks', as it would a shard's."""

    position: int
    call: Collective
    joins_two: bool
    """Whether two matrices have acted since the last one, as a column's and a row's do."""


class Beside(NamedTuple):
    """The matrices whose output a vector meets, as a bias does."""

    matrices: frozenset[int]
    is_bias: bool
    """Whether it is in their op, or is added to their output and as long as one of their dims."""


class Forward(Walker):
    HANDLERS: ClassVar[Mapping[type, str]] = {
        Op: "_op",
        Collective: "_collective",
        trace.WeightRead: "_weight",
        trace.FunctionStart: "_start",
        trace.FunctionEnd: "_end",
        trace.Seed: "_seed",
        trace.State: "_state",
    }

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self._memory: Memory[_Ancestry] = Memory()
        self._running: list[FunctionCall] = []
        self._sources: list[int] = []
        self._states: dict[str, int] = {}
        self._draws = self._in_loss = 0
        self.calls: dict[int, FunctionCall] = {}
        self.exits: dict[int, list[Exit]] = defaultdict(list)
        self.beside: dict[int, Beside] = {}
        self.lookups: dict[int, int] = {}
        """The weights that are read by index, and where that first happens."""
        self.routed: set[int] = set()
        """Those that act on what an all-to-all has sent, as an expert's do."""
        self.gathered: dict[int, set[Group]] = defaultdict(set)
        """Where a Function makes a whole of the ranks' weights."""
        self.applied: set[int] = set()
        """Those that act on something, as in a product, and are not just added or written to it."""
        self.joins: list[Collective] = []
        """The collectives of activations."""
        self.seeds: list[int] = []

    def sources_of_losses(self) -> list[int]:
        """The positions of the draws, buffers and cut gradients on which a loss depends."""
        return [at for bit, at in enumerate(self._sources) if self._in_loss >> bit & 1]

    def _new_source(self) -> int:
        self._sources.append(self.position)
        return 1 << (len(self._sources) - 1)

    def _joined(self, cells: Sequence[_Ancestry]) -> _Ancestry | None:
        if len(cells) < 2:
            return cells[0] if cells else None
        sources, flows, _, *sets, _, sums = zip(*cells, strict=True)
        last, before_last, arguments = (functools.reduce(operator.or_, each) for each in sets)
        activations = [each.is_routed for each in cells if each.flows and each.weight is None]
        is_routed = bool(activations) and all(activations)
        behind = functools.reduce(operator.or_, sources + sums)
        return _Ancestry(behind, any(flows), None, last, before_last, arguments, is_routed)

    def _read(self, span: Span, *, is_part: bool = False) -> list[_Ancestry]:
        """Ranks may draw alike, and each take its own part."""
        return [
            cell._replace(sources=cell.sources & ~self._draws)
            if cell.sources and not cell.flows and (is_part or end - start > span.end - span.start)
            else cell
            for start, end, cell in self._memory.segments(span)
        ]

    def _write(self, span: Span, cell: _Ancestry | None) -> None:
        if not span.is_dense:
            cell = self._joined([*filter(None, [cell]), *self._memory.read([span])])
        self._memory.write(span, cell)

    def _op(self, op: Op) -> None:
        is_select = op.effect is Effect.SELECT
        cells = [
            cell
            for at, span in enumerate(op.reads)
            for cell in self._read(span, is_part=is_select and not at)
        ]
        if op.effect in (Effect.DRAW, Effect.MASK) and self.seeds:
            self._draws |= (bit := self._new_source())
            cells.append(_Ancestry(bit))
        result = self._joined(cells)
        if result and result.unless_loss and op.effect not in (Effect.SCALE, Effect.COPY):
            result = result._replace(sources=result.sources | result.unless_loss, unless_loss=0)
        if result is not None and result.flows:
            weights = [each.weight for each in cells if each.weight is not None]
            if weights and (len(op.reads) > 1 or is_select):
                if op.effect is not Effect.ADD and op.writes[0] not in op.reads:
                    self.applied.update(weights)
                result = self._apply(weights, result._replace(weight=None), op.effect)
            if self._running and op.effect is not Effect.COPY:
                call = self._running[-1]
                call.factor = call.factor and op.factor and call.factor * op.factor
        for span in op.writes:
            self._write(span, result)

    def _apply(self, weights: Sequence[int], result: _Ancestry, effect: Effect) -> _Ancestry:
        matrices = frozenset(each for each in weights if self.trace.weights[each].is_matrix)
        for matrix in matrices if effect is Effect.SELECT else ():
            self.lookups.setdefault(matrix, self.position)
        self.routed.update(weights if result.is_routed else ())
        for vector in set(weights) - matrices:
            if matrices or (result.last and not self.seeds):
                size = math.prod(self.trace.weights[vector].shape)
                fits = all(size in self.trace.weights[each].shape for each in result.last)
                is_bias = bool(matrices) or (effect is Effect.ADD and fits)
                self.beside.setdefault(vector, Beside(matrices or result.last, is_bias))
        return result._replace(last=matrices, before_last=result.last) if matrices else result

    def _collective(self, call: Collective) -> None:
        given = self._joined(self._memory.read(call.reads)) or _Ancestry()
        if len(call.group) == 1:
            for span in call.writes:
                self._write(span, given)
            return
        for running in self._running:
            for number, at in given.arguments:
                if number == running.start.call:
                    running.passes[at].append(call)
        is_activation = given.flows and given.weight is None and bool(self._running)
        if given.weight is not None and self._running and call.kind is Kind.ALL_GATHER:
            self.gathered[given.weight].add(call.group)
        if is_activation:
            self.joins.append(call)
        if is_activation and call.kind not in POINT_TO_POINT and not call.reads[0].is_scalar:
            behind = given.last | given.before_last if call.kind in REDUCING else given.last
            for matrix in behind:
                self.exits[matrix].append(Exit(self.position, call, bool(given.before_last)))
        cut = self._new_source() if call.cut is not None else 0
        may_be_loss = call.kind is Kind.ALL_REDUCE and call.is_sum and call.reads[0].is_scalar
        unless_loss = cut if may_be_loss and call.reads == call.writes else 0
        sources = given.sources & ~self._draws | given.unless_loss | cut & ~unless_loss
        is_routed = is_activation and call.kind is Kind.ALL_TO_ALL and not given.is_routed
        result = given._replace(sources=sources, last=_NONE, before_last=_NONE, is_routed=is_routed)
        result = result._replace(unless_loss=unless_loss)
        for span in call.writes:
            # A wrapper broadcasts buffers before each forward.
            self._write(span, result if given.flows or call.cut is not None else _Ancestry(sources))

    def _weight(self, read: trace.WeightRead) -> None:
        self._memory.write(read.span, _Ancestry(flows=True, weight=read.weight))

    def _start(self, start: trace.FunctionStart) -> None:
        call = self.calls[start.call] = FunctionCall(start, self.position)
        self._running.append(call)
        running = {each.start.call for each in self._running}
        for at, span in enumerate(start.inputs):
            if span is not None:
                cell = self._joined(self._memory.read([span])) or _Ancestry()
                kept = frozenset(each for each in cell.arguments if each[0] in running)
                arguments = kept | {(start.call, at)}
                self._memory.write(span, cell._replace(flows=True, arguments=arguments))

    def _end(self, end: trace.FunctionEnd) -> None:
        call = self.calls[end.call]
        call.end, call.ended_at = end, self.position
        # One that raised has no end.
        del self._running[next(at for at, x in enumerate(self._running) if x is call) :]
        for span in () if self._running else (*end.outputs, *filter(None, call.start.inputs)):
            if cell := self._joined(self._memory.read([span])):
                self._memory.write(span, cell._replace(arguments=frozenset()))

    def _seed(self, seed: trace.Seed) -> None:
        self.seeds.append(self.position)
        for cell in self._memory.read([seed.root]):
            self._in_loss |= cell.sources

    def _state(self, state: trace.State) -> None:
        if state.name not in self._states:
            self._states[state.name] = self._new_source()
        self._memory.write(state.span, _Ancestry(self._states[state.name]))

    def sent(self, call: Collective) -> Any:
        return None
