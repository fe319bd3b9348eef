"""Which tensors are equal on an axis, with no values.

Each is numbered by its op, its arguments and its operands' numbers. It is equal on the axis if a
neighbour there has one with the same number. A collective on other ranks is taken to give both
the same result if both gave it the same input.
"""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar, Final, NamedTuple

from ..._core.distributed_calls import POINT_TO_POINT, REPLICATING, Kind
from .. import trace
from ..trace import Collective, Effect, Op, Span, Trace
from .axes import Axes, Axis
from .indices import INDEX_BYTES, UNKNOWN_ROOTS, IndexRoots
from .memory import Memory
from .walk import Walker, walk_together

_DRAWS: Final = (Effect.DRAW, Effect.MASK)


class _Value(NamedTuple):
    number: int
    origin: int
    """Where its first element is, or would be, counted in elements."""
    strided: tuple[Span, int] | None = None
    """What the last write put there, if that had gaps."""


class Numbering(Walker):
    """Of one rank, for one axis. `shards` are weights that only happen to start equal there."""

    HANDLERS: ClassVar[Mapping[type, str]] = {
        Op: "_op",
        Collective: "_collective",
        trace.WeightRead: "_weight",
        trace.Arrival: "_arrive",
        trace.Probe: "_sample",
        trace.Shard: "_shard",
        **dict.fromkeys((trace.FunctionStart, trace.FunctionEnd), "_probe"),
        **dict.fromkeys((trace.BackwardStart, trace.BackwardEnd), "_probe"),
        **dict.fromkeys((trace.Seed, trace.State, trace.NumberRead), "_probe"),
    }

    def __init__(self, trace: Trace, axes: Axes, axis: Axis, shards: Collection[str]) -> None:
        super().__init__(trace)
        self._axes, self._axis, self._shards = axes, axis, shards
        self._memory: Memory[_Value] = Memory()
        self._calls: Counter[int] = Counter()
        self._trained: set[int] = set()
        self._last_sent = 0
        self.numbers: dict[tuple[int, Span], int] = {}
        """By position in the trace, of the tensors that an analysis asks about."""
        self.weights: dict[int, int] = {}
        self.probes: dict[int, int] = {}
        self.wholes: dict[str, int] = {}
        """For the weights that FSDP gathers, by name."""
        self._arrivals: Counter[str] = Counter()
        self.arrival_at: dict[int, tuple[str, int]] = {}
        self.gradients: dict[tuple[str, int], int] = {}
        """By the weight's name, and by how many it has had."""
        self.indices = IndexRoots(self._number)
        self.gathers_a_mixture = False
        """Whether the parts of a flat buffer, some perhaps equal, became one that is not."""

    def _number(self, span: Span) -> int:
        at, found = span.start // span.itemsize, self._memory.segments(span)
        if len(found) == 1:
            value = found[0][2]
            if value.strided and value.strided[0] == span:
                return value.strided[1]
            return hash((value.number, at - value.origin, span.layout))
        return hash((span.layout, *((value.number, at - value.origin) for _, _, value in found)))

    def _write(self, span: Span, number: int) -> None:
        value = _Value(number, span.start // span.itemsize)
        if not span.is_dense:
            around = (each.number for each in self._memory.read([span]))
            value = _Value(hash((number, *around)), value.origin, (span, number))
        self._memory.write(span, value)

    def _move(self, source: Span, target: Span, key: int) -> bool:
        def change(value: _Value, shift: int) -> _Value:
            if not (key or shift or value.strided):
                return value
            return _Value(hash((value.number, key)) if key else value.number, value.origin + shift)

        return self._memory.move(source, target, change)

    def _probe(self, event: trace.Event) -> None:
        for span in trace.spans_in(event):
            self.numbers[self.position, span] = self._number(span)

    def _shard(self, shard: trace.Shard) -> None:
        self.wholes[shard.name] = 0 if self._is_in(shard.trusted_over) else self._number(shard.span)

    def _sample(self, probe: trace.Probe) -> None:
        self.probes[probe.number] = hash(tuple(map(self._number, probe.spans)))

    def _arrive(self, arrival: trace.Arrival) -> None:
        self._trained.add(arrival.weight)
        name = self.trace.weights[arrival.weight].names[0]
        self._arrivals[name] += 1
        self.gradients[name, self._arrivals[name]] = self._number(arrival.gradient)
        self.arrival_at[self.position] = name, self._arrivals[name]
        self._probe(arrival)

    def _op(self, op: Op) -> None:
        effect, reads, writes = op.effect, op.reads, op.writes
        if effect is Effect.SELECT or writes[0].itemsize == INDEX_BYTES:
            self.indices.note(self.position, op)
        if effect is Effect.COPY and self._move(reads[0], writes[0], 0):
            return
        numbers = list(map(self._number, reads))
        if effect is Effect.SCALE:
            self.numbers.update(((self.position, x), self._number(x)) for x in reads[1:])
            if self._move(reads[0], writes[0], hash((op.key, *numbers[1:])) or 1):
                return
        for at, span in enumerate(writes):
            self._write(span, hash((op.key, at, *numbers)))
        if effect in _DRAWS:
            self.numbers[self.position, writes[0]] = op.key

    def _collective(self, call: Collective) -> None:
        self.indices.forget(call.writes)
        numbers = [self._number(each) for each in call.reads]
        self.numbers.update(zip(((self.position, x) for x in call.reads), numbers, strict=True))
        if call.kind is Kind.SEND:
            self._last_sent = hash(tuple(numbers))
            return
        key = zlib.crc32(call.kind.encode())
        if self._axis in self._axes.spanned_by(call.group, self.rank):
            group = hash((call.group[0], call.group[-1], len(call.group)))
            self._calls[group] += call.kind not in POINT_TO_POINT
            key = hash((group, self._calls[group], -1 if call.kind in REPLICATING else self.rank))
            numbers = [self.position] if call.kind is Kind.RECV else []
        elif call.kind in (Kind.ALL_REDUCE, Kind.BROADCAST):
            if len(call.writes) == 1 and self._move(call.reads[0], call.writes[0], key):
                return
        elif call.kind is Kind.ALL_GATHER:
            self.gathers_a_mixture |= len(self._memory.read(call.reads)) > 1
        elif call.kind is Kind.RECV:
            numbers = [self._last_sent]
        for at, span in enumerate(call.writes):
            self._write(span, hash((key, at, *numbers)))

    def sent(self, call: Collective) -> Any:
        self._last_sent = number = hash(tuple(map(self._number, call.reads)))
        if call.kind is Kind.BROADCAST:
            self.receive(call, number)
        return number

    def receive(self, call: Collective, sent: Any) -> None:
        for span in call.writes:
            self._write(span, hash((self.rank, self.position)) if sent is None else sent)

    def _weight(self, read: trace.WeightRead) -> None:
        """An update goes through flat buffers, so it is numbered afresh from the first value."""
        weight, number = self.trace.weights[read.weight], self._number(read.span)
        self.numbers[self.position, read.span] = number
        if read.weight not in self._trained:
            named = zlib.crc32(weight.names[0].encode())
            if self._is_in(weight.sharded_over) or weight.names[0] in self._shards:
                number = hash((named, self.rank))
            elif weight.names[0] in self.wholes:
                number = hash((named, self.wholes[weight.names[0]]))
            elif self._is_in(weight.copied_over):
                number = named
            self.weights[read.weight] = number
        self._write(read.span, self.weights[read.weight])

    def _is_in(self, groups: Sequence[trace.Group]) -> bool:
        return any(self._axis in self._axes.spanned_by(each, self.rank) for each in groups)


class Equality:
    """What one rank holds in common with its neighbours."""

    def __init__(
        self,
        own: Mapping[Axis, Numbering],
        others: Mapping[Axis, Sequence[Numbering]],
        within_stage: Sequence[Axis],
    ) -> None:
        self._own = own
        self.neighbours = {axis: others[axis][0].rank for axis in within_stage}
        self._beside = {axis: others[axis][0] for axis in within_stage}
        self._theirs = {x: {n for each in others[x] for n in each.numbers.values()} for x in own}
        self._weights = {x: {n for each in others[x] for n in each.weights.values()} for x in own}
        self._copied: dict[int, frozenset[Axis]] = {}
        self.unblurred = {name for each in own.values() for name in each.wholes}
        self.blurred = frozenset(axis for axis, each in own.items() if each.gathers_a_mixture)

    def varying(self, position: int, *spans: Span) -> frozenset[Axis]:
        return frozenset(
            axis
            for axis, own in self._own.items()
            if any(own.numbers[position, span] not in self._theirs[axis] for span in spans)
        )

    def varying_gradient(self, position: int, span: Span) -> frozenset[Axis]:
        """A neighbour may have the same tensor, and yet give the weight another."""
        found = set(self.varying(position, span))
        for axis, other in self._beside.items():
            key = self._own[axis].arrival_at[position]
            ours = self._own[axis].gradients[key]
            found.update([axis] * (other.gradients.get(key, ours) != ours))
        return frozenset(found)

    def looks_up_apart(self, position: int, axis: Axis) -> bool:
        """Whether the indices of that lookup differ, and were never the neighbour's."""
        ours = self._own[axis].indices.of_lookups.get(position)
        theirs = (UNKNOWN_ROOTS, *self._beside[axis].indices.of_lookups.values())
        return ours is not None and all(map(ours.isdisjoint, theirs))

    def number_of(self, probe: int) -> int:
        return hash(tuple(each.probes[probe] for each in self._own.values()))

    def agree(self, axis: Axis, probe: int, neighbours_probe: int) -> bool:
        return self._own[axis].probes[probe] == self._beside[axis].probes[neighbours_probe]

    def copied_on(self, weight: int) -> frozenset[Axis]:
        if weight not in self._copied:
            equal = (x for x, own in self._own.items() if own.weights[weight] in self._weights[x])
            self._copied[weight] = frozenset(equal)
        return self._copied[weight]


def equalities(
    traces: Mapping[int, Trace], axes: Axes, shards: Mapping[Axis, Collection[str]]
) -> dict[int, Equality]:
    """For each stage's rank."""

    def numbered(axis: Axis, ranks: Sequence[int]) -> list[Numbering]:
        walkers = [Numbering(traces[rank], axes, axis, shards.get(axis, ())) for rank in ranks]
        walk_together(walkers)
        return walkers

    own: dict[int, dict[Axis, Numbering]] = {base: {} for base in axes.bases}
    others: dict[int, dict[Axis, Sequence[Numbering]]] = {base: {} for base in axes.bases}
    for axis in axes.all:
        ours = numbered(axis, axes.bases)
        if axis != axes.stages:
            theirs = numbered(axis, [axis.neighbour_of(base) for base in axes.bases])
        for at, each in enumerate(ours):
            own[each.rank][axis] = each
            is_stages = axis == axes.stages
            others[each.rank][axis] = (
                [x for x in ours if x is not each] if is_stages else [theirs[at]]
            )
    return {base: Equality(own[base], others[base], axes.within_stage) for base in axes.bases}
