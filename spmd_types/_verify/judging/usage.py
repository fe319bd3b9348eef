"""How a rank's forward uses each weight, which tells a shard from a copy where values do not."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Final, NamedTuple

from ..._core.distributed_calls import POINT_TO_POINT, REDUCING, REPLICATING, Kind
from ..tape import (
    BackwardEntry,
    CollectiveEntry,
    CopyEntry,
    Entry,
    FunctionEnd,
    OpEntry,
    Source,
    UpdateEntry,
    Weight,
    WeightRead,
)
from ..values import Stored

_SELECTING: Final = ("index", "index_select", "gather", "masked_select")


class Onward(NamedTuple):
    """The ways from a value to the loss."""

    matrices: float
    """The most that one of them passes before a collective. Infinite if one meets none."""
    exits: frozenset[CollectiveEntry]
    ahead: frozenset[int] = frozenset()
    """The matrices that lie between the value and a collective."""

    def joined(self, other: Onward | None) -> Onward:
        if other is None:
            return self
        matrices = max(self.matrices, other.matrices)
        return Onward(matrices, self.exits | other.exits, self.ahead | other.ahead)


@dataclass
class Usage:
    onward: Onward | None = None
    inputs: list[Stored] = field(default_factory=list)
    """What it is last applied to before the first update."""
    input_was_exchanged: bool = False
    neighbour: int | None = None
    """The matrix whose outputs a vector spans, as a bias does."""
    neighbour_is_certain: bool = False
    gathered_over: tuple[int, ...] | None = None
    assembled_over: tuple[int, ...] | None = None
    """The ranks whose parts are put together, in any way, before it is applied."""
    routed_over: tuple[int, ...] | None = None
    """The ranks of the all-to-all that brought its input; empty if an index picked that."""
    behind: int | None = None
    """The last matrix that its input has passed, if no collective has come since."""


class _Forward:
    def __init__(self, tape: Sequence[Entry]) -> None:
        parameters = {
            each.number for each in tape if isinstance(each, Weight) and each.is_parameter
        }
        reads = (
            each for each in tape if isinstance(each, WeightRead) and each.weight in parameters
        )
        self.by_route = {each.route: each.weight for each in reads}
        self.shapes = {e.weight: e.region.shape for e in tape if isinstance(e, WeightRead)}
        self.stands_for: dict[int, int] = {}
        """Storages that hold a weight in another form, such as a cast."""
        self.made_by: dict[int, int] = {}
        """The last matrix behind each storage, if no collective has come since."""
        self.exchanged: set[int] = set()
        self.gathered: dict[CollectiveEntry, int] = {}
        self.assembled: dict[CollectiveEntry, int] = {}
        self.routed: dict[int, tuple[int, ...]] = {}
        self.has_updated = False
        self.usages: dict[int, Usage] = {}

    def weight_of(self, source: Source | None) -> int | None:
        if source is None or source.route is None:
            return None
        return self.by_route.get(source.route) or self.stands_for.get(source.region.storage)

    def is_matrix(self, weight: int) -> bool:
        return sum(size > 1 for size in self.shapes[weight]) > 1

    def follow(self, entry: Entry) -> None:
        if isinstance(entry, UpdateEntry):
            self.has_updated = True
        elif isinstance(entry, FunctionEnd):
            for route in entry.aliases.values():
                if route in self.by_route and len(entry.aliases) == 1:
                    self.by_route[entry.route] = self.by_route[route]
        elif isinstance(entry, CopyEntry):
            for source, target in entry.pairs:
                if source.route is not None:
                    self._pass_on([source], [target.storage], self.weight_of(source))
        elif isinstance(entry, CollectiveEntry) and len(entry.ranks) > 1:
            weight = next(map(self.weight_of, entry.inputs), None)
            is_whole = weight and entry.inputs[0].region.numel == math.prod(self.shapes[weight])
            if weight is not None and is_whole and entry.kind is Kind.ALL_GATHER:
                self.gathered[entry] = weight
            if weight is not None and entry.kind in REPLICATING:
                self.assembled[entry] = weight
            self._pass_on([], [each.storage for each in entry.outputs], weight)
            if entry.kind in (Kind.ALL_TO_ALL, Kind.ALL_GATHER):
                self.exchanged.update(each.storage for each in entry.outputs)
            if entry.kind is Kind.ALL_TO_ALL:
                self.routed.update({each.storage: entry.ranks for each in entry.outputs})
        elif isinstance(entry, OpEntry):
            self._follow_op(entry)

    def _follow_op(self, op: OpEntry) -> None:
        roles = [(each, self.weight_of(each.source)) for each in op.operands]
        weights = [weight for _, weight in roles if weight is not None]
        data = [each for each, weight in roles if weight is None]
        sources = [each.source for each in data if each.source]
        outputs = [each for each in op.outputs if each]
        sizes = {math.prod(self.shapes[each]) for each in weights}
        is_alone = len(weights) == 1 and not sources and all(x.value.numel <= 1 for x in data)
        if is_alone and outputs[0].numel in sizes:
            self._pass_on([], [each.storage for each in outputs], weights[0])
            return
        matrix = next(filter(self.is_matrix, weights), None)
        behind = next(filter(None, (self.made_by.get(x.region.storage) for x in sources)), None)
        for weight in weights:
            usage = self.usages.setdefault(weight, Usage())
            # A pipeline first runs on values that mean nothing, to find shapes.
            if usage.inputs and self.has_updated:
                continue
            usage.inputs = [each.value for each in data]
            usage.input_was_exchanged = self._all_exchanged(sources)
            usage.routed_over, usage.behind = self._routing_of(sources), behind
            if not self.is_matrix(weight) and (matrix or behind):
                self._place(usage, weight, matrix, behind, outputs[0].shape)
        self._pass_on(sources, [each.storage for each in outputs], None)
        if sources and op.name.split(".")[1] in _SELECTING:
            self.routed.setdefault(outputs[0].storage, ())
        if matrix is not None:
            self.made_by.update(dict.fromkeys((each.storage for each in outputs), matrix))

    def _place(
        self,
        usage: Usage,
        weight: int,
        matrix: int | None,
        behind: int | None,
        result: Sequence[int],
    ) -> None:
        neighbour = matrix or behind
        assert neighbour is not None
        shape, size = self.shapes[weight], math.prod(self.shapes[weight])
        spans = size > 1 and (matrix is not None or size in self.shapes[neighbour])
        # One number for each head spans the heads. A norm within each head does not.
        is_per_head = size > 1 and not (len(shape) == 1 and result[-1:] == shape)
        if spans or is_per_head:
            usage.neighbour, usage.neighbour_is_certain = neighbour, matrix is not None

    def _all_exchanged(self, sources: Sequence[Source]) -> bool:
        return bool(sources) and all(each.region.storage in self.exchanged for each in sources)

    def _routing_of(self, sources: Sequence[Source]) -> tuple[int, ...] | None:
        storages = [each.region.storage for each in sources]
        if not all(each in self.routed for each in storages):
            return None
        return max((self.routed[each] for each in storages), key=len, default=None)

    def _pass_on(
        self, sources: Sequence[Source], storages: Iterable[int], weight: int | None
    ) -> None:
        behind = next(filter(None, (self.made_by.get(x.region.storage) for x in sources)), None)
        is_exchanged, routing = self._all_exchanged(sources), self._routing_of(sources)
        for storage in storages:
            if routing is None:
                self.routed.pop(storage, None)
            else:
                self.routed[storage] = routing
            for table, value in ((self.stands_for, weight), (self.made_by, behind)):
                if value is None:
                    table.pop(storage, None)
                else:
                    table[storage] = value
            (self.exchanged.add if is_exchanged else self.exchanged.discard)(storage)


def _is_beside_autograd(call: CollectiveEntry) -> bool:
    """As a reduction of a detached value for the log is."""
    return call.kind in REDUCING and all(each.route is None for each in call.inputs)


def usages_in(tape: Sequence[Entry]) -> Mapping[int, Usage]:
    forward = _Forward(tape)
    weights_of: dict[Entry, list[int | None]] = {}
    for entry in tape:
        if isinstance(entry, OpEntry):
            weights_of[entry] = [forward.weight_of(each.source) for each in entry.operands]
        forward.follow(entry)

    onward: dict[int, Onward] = {}
    applied: set[int] = set()
    """Storages that hold a weight, in any form, on its way to the loss."""

    def reach(source: Source, ways: Onward) -> None:
        onward[source.region.storage] = ways.joined(onward.get(source.region.storage))

    for entry in reversed(tape):
        if isinstance(entry, BackwardEntry):
            for root in entry.roots:
                reach(root.source, Onward(math.inf, frozenset()))
        elif isinstance(entry, CopyEntry):
            for source, target in entry.pairs:
                if source.route is not None and target.storage in onward:
                    reach(source, onward[target.storage])
                if source.route is not None and target.storage in applied:
                    applied.add(source.region.storage)
        elif isinstance(entry, CollectiveEntry) and not _is_beside_autograd(entry):
            found = [ways for each in entry.outputs if (ways := onward.pop(each.storage, None))]
            if entry in forward.assembled and any(x.storage in applied for x in entry.outputs):
                usage = forward.usages.setdefault(forward.assembled[entry], Usage())
                usage.assembled_over = entry.ranks
            # Summing a loss joins nothing.
            joins = len(entry.ranks) > 1 and entry.kind not in POINT_TO_POINT
            for source in entry.inputs if found else ():
                is_exit = joins and source.region.numel > 1
                reach(source, Onward(0, frozenset({entry})) if is_exit else found[0])
        elif isinstance(entry, OpEntry):
            ways = None
            for region in filter(None, entry.outputs):
                ways = onward[region.storage].joined(ways) if region.storage in onward else ways
            weights = weights_of[entry]
            if ways or any(each and each.storage in applied for each in entry.outputs):
                forms = zip(entry.operands, weights, strict=True)
                applied.update(x.source.region.storage for x, own in forms if own and x.source)
            passed = {each for each in weights if each is not None and forward.is_matrix(each)}
            for operand, weight in zip(entry.operands, weights, strict=True) if ways else ():
                assert ways is not None
                if weight in forward.usages:
                    forward.usages[weight].onward = ways.joined(forward.usages[weight].onward)
                elif operand.source is not None:
                    ahead = ways.ahead | passed if ways.exits else ways.ahead
                    reach(operand.source, Onward(ways.matrices + bool(passed), ways.exits, ahead))
    storages = {each.weight: each.region.storage for each in tape if isinstance(each, WeightRead)}
    for entry, weight in forward.gathered.items():
        # One that is also applied as it is need be no part of what is gathered.
        results, own = {each.storage for each in entry.outputs}, storages[weight]
        if results & applied and (own in results or own not in applied):
            forward.usages.setdefault(weight, Usage()).gathered_over = entry.ranks
    return forward.usages
