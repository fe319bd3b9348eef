"""One walk backwards through all the tapes, from some losses to the weights.

What cannot be differentiated gives NaN, which spreads to exactly the weights behind it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Final, NamedTuple, TypeAlias, cast

import torch
from torch import Tensor

from ..._core.distributed_calls import Kind
from ..tape import (
    DETACHED,
    DIRECT,
    GIVEN,
    BackwardEntry,
    CollectiveEntry,
    CopyEntry,
    Entry,
    FunctionEnd,
    FunctionStart,
    GapEntry,
    OpEntry,
    Region,
    Root,
    Site,
    Source,
    Weight,
    WeightRead,
)
from .adjoints import inputs_share, is_differentiable
from .buffers import Buffers, put, view
from .derivatives import NoDerivative, operands_share
from .schedule import Moment, Schedule

# Some times the spacing of each dtype, since the kernels' own sums add to it.
_ROUNDING: Final = {torch.bfloat16: 2**-8, torch.float16: 2**-11}
_FLOAT32_ROUNDING: Final = 2**-20


class WeightId(NamedTuple):
    rank: int
    number: int


class Gap(NamedTuple):
    reason: str
    site: Site


Mark: TypeAlias = Entry | Gap


@dataclass
class Truth:
    gradients: dict[WeightId, Tensor] = field(default_factory=dict)
    """Flat, and of each copy alone."""
    marks: dict[WeightId, set[Mark]] = field(default_factory=lambda: defaultdict(set))
    """The gaps, Functions, raw collectives and layers that lie between a weight and the loss."""
    last_use: dict[WeightId, int] = field(default_factory=dict)
    reached: list[Entry] = field(default_factory=list)
    """The ops and collectives on which the losses depend, last first."""
    losses: list[tuple[BackwardEntry, Root]] = field(default_factory=list)
    own_gradients: list[FunctionEnd] = field(default_factory=list)


class Weighing:
    """Which routes lead to weights, on each rank."""

    def __init__(self, schedule: Schedule) -> None:
        entries = schedule.rank_of.items()
        self.weights = {WeightId(r, e.number): e for e, r in entries if isinstance(e, Weight)}
        self.reads = {(r, e.route): e for e, r in entries if isinstance(e, WeightRead)}


class Rewind:
    """With `rounds`, it works in float32 and adds errors such as the script's dtypes make."""

    def __init__(self, schedule: Schedule, weighing: Weighing, *, rounds: bool = False) -> None:
        self.schedule, self._weighing = schedule, weighing
        self.dtype = torch.float32 if rounds else torch.float64
        self._noise = torch.Generator().manual_seed(0) if rounds else None
        self.buffers = [Buffers(self.dtype) for _ in schedule.tapes]
        self.truth = Truth()
        self._of_weights: dict[tuple[WeightId, Region], Tensor] = {}
        self._marks: dict[tuple[int, int], frozenset[Mark]] = {}
        self._arrived: dict[Entry, list[dict[int, Tensor]]] = {}
        self._shares: dict[Entry, dict[int, list[Tensor]]] = {}
        self._marks_after: dict[Entry, frozenset[Mark]] = {}
        self._passes: Mapping[BackwardEntry, float] = {}
        self._seeded: dict[tuple[int, int], list[tuple[BackwardEntry, Root]]] = defaultdict(list)
        self._position = 0

    def run(self, passes: Mapping[BackwardEntry, float]) -> Truth:
        """`passes` says how much each backward's losses count. One with 0 only carries on."""
        self._passes = passes
        positions = [self.schedule.position[each] for each in passes]
        earliest = min(positions, default=0)
        for position in reversed(range(max(positions, default=-1) + 1)):
            self._position = position
            if position < earliest and not (any(self.buffers) or self.is_waiting()):
                break
            self.undo(self.schedule.moments[self._position])
        while self._of_weights:
            (weight, region), flat = self._of_weights.popitem()
            gradient, found = view(flat, region).flatten(), self.truth.gradients
            if weight not in found or found[weight].shape == gradient.shape:
                found[weight] = found[weight] + gradient if weight in found else gradient
        return self.truth

    def is_waiting(self) -> bool:
        return bool(self._arrived or self._shares)

    def undo(self, moment: Moment) -> None:
        rank, entry, is_landing = moment
        if isinstance(entry, OpEntry):
            self._undo_op(rank, entry)
        elif isinstance(entry, CopyEntry):
            self._undo_copies(rank, entry)
        elif isinstance(entry, CollectiveEntry):
            (self._undo_landing if is_landing else self._undo_issue)(rank, entry)
        elif isinstance(entry, (FunctionStart, FunctionEnd)):
            self.undo_function(rank, entry, is_landing)
        elif isinstance(entry, BackwardEntry) and entry in self._passes:
            self._seed(rank, entry)
        elif isinstance(entry, GapEntry) and self.take(rank, entry.region) is not None:
            self.poison(rank, entry.behind, Gap(entry.reason, entry.site))

    def give(
        self, rank: int, source: Source, share: Tensor, marks: Iterable[Mark] = frozenset()
    ) -> None:
        region, route = source.region, source.route or DIRECT
        if (read := self._weighing.reads.get((rank, route))) is not None:
            weight, start = WeightId(rank, read.weight), read.region.offset
            whole = read.region._replace(storage=0, capacity=0, offset=0)
            if (weight, whole) not in self._of_weights:
                self._of_weights[weight, whole] = torch.zeros(whole.end, dtype=self.dtype)
            put(
                self._of_weights[weight, whole],
                region._replace(offset=region.offset - start),
                share,
            )
            self.truth.marks[weight].update(marks)
            self.truth.last_use.setdefault(weight, self._position)
            if self._weighing.weights[weight].is_parameter:
                return
            route = DETACHED
        self.buffers[rank].add(region, route, share)
        self._marks[rank, region.storage] = self.marks_on(rank, [region]).union(marks)

    def take(self, rank: int, region: Region) -> Tensor | None:
        """All that goes on to whatever computed this memory."""
        return self._resolved(rank, region, self.buffers[rank].take(region)).get(DIRECT)

    def _resolved(self, rank: int, region: Region, found: dict[int, Tensor]) -> dict[int, Tensor]:
        """What stays `DETACHED` may yet reach a tensor from which a backward resumes."""
        given, detached = found.pop(GIVEN, None), found.pop(DETACHED, None)
        parts = list(found.values())
        if given is not None and detached is not None:
            parts, detached = [*parts, detached], None
        elif given is not None:
            parts.append(given)
            for backward, root in self._seeded.pop((rank, region.storage), ()):
                if root.seed_was_received:
                    gap = Gap(
                        "a gradient is received from a rank whose loss was not found", backward.site
                    )
                    self._marks[rank, region.storage] = self.marks_on(rank, [region]) | {gap}
                    parts[-1] = torch.full_like(given, torch.nan)
                else:
                    self.truth.losses.append((backward, root))
        resolved = {DIRECT: sum(parts[1:], parts[0])} if parts else {}
        return resolved if detached is None else {**resolved, DETACHED: detached}

    def marks_on(self, rank: int, regions: Iterable[Region | None]) -> frozenset[Mark]:
        found = [self._marks.get((rank, r.storage), frozenset()) for r in regions if r is not None]
        return found[0] if len(found) == 1 else frozenset().union(*found)

    def poison(self, rank: int, sources: Iterable[Source | None], gap: Gap) -> None:
        for source in sources:
            if source is not None and source.route is not None:
                self.give(rank, source, torch.full(source.region.shape, torch.nan), {gap})

    def _seed(self, rank: int, backward: BackwardEntry) -> None:
        counts = self._passes[backward]
        for root in backward.roots:
            region = root.source.region
            if root.seed is not None:
                seed = root.seed.load()
                seed = torch.view_as_real(seed) if seed.is_complex() else seed
                self.buffers[rank].add(region, GIVEN, seed * counts)
                if counts:
                    self._seeded[rank, region.storage].append((backward, root))
            elif counts:
                self.give(rank, root.source, torch.full(region.shape, counts, dtype=self.dtype))
                self.truth.losses.append((backward, root))

    def _undo_op(self, rank: int, op: OpEntry) -> None:
        buffers = self.buffers[rank]
        if not any(region in buffers for region in op.outputs):
            return
        seeds = [region and self.take(rank, region) for region in op.outputs]
        marks = self.marks_on(rank, op.outputs)
        for region in filter(None, op.outputs[op.written :]):
            buffers.forget(region)
        if all(seed is None for seed in seeds):
            return
        self.truth.reached.append(op)
        sources = [each.source for each in op.operands]
        nonzero = [self._rounded(x, op) if x is not None and x.any() else None for x in seeds]
        shares: Sequence[Tensor | None]
        try:
            if any(seed is not None for seed in nonzero):
                shares = operands_share(op, nonzero, self.dtype)
            else:
                shares = [each and torch.zeros(each.region.shape) for each in sources]
        except NoDerivative:
            name = op.name.split(".")[1]
            self.poison(
                rank, sources, Gap(f"`{name}` has no derivative that can be taken", op.site)
            )
            return
        weights = [each for each in sources if each and (rank, each.route) in self._weighing.reads]
        for source, share in zip(sources, shares, strict=True):
            if source is not None and share is not None:
                is_layer_input = bool(weights) and source not in weights
                own = marks | {op} if is_layer_input else marks
                self.give(rank, source, self._rounded(share, op), own)

    def _rounded(self, values: Tensor, op: OpEntry) -> Tensor:
        if self._noise is None:
            return values
        error = _ROUNDING.get(op.dtype, _FLOAT32_ROUNDING)
        return values * torch.empty(values.shape).normal_(1, error, generator=self._noise)

    def _undo_copies(self, rank: int, entry: CopyEntry) -> None:
        buffers, moved = self.buffers[rank], []
        for source, target in entry.pairs:
            if target not in buffers or entry.is_scaled:
                continue
            found = self._overwritten(rank, target, entry.cuts or source.route is not None)
            if source.route is None:
                found.pop(DIRECT, None)
            moved.append((source, found, self.marks_on(rank, [target])))
        for source, found, marks in moved:
            self._pass_on(rank, source, found, marks)

    def _overwritten(self, rank: int, region: Region, flows: bool) -> dict[int, Tensor]:
        """Of a write through a detached alias, autograd is not told, and goes on as before."""
        if flows:
            return self._resolved(rank, region, self.buffers[rank].take(region))
        return self.buffers[rank].take(region, lambda route: route < DIRECT)

    def _pass_on(
        self, rank: int, source: Source, found: Mapping[int, Tensor], marks: frozenset[Mark]
    ) -> None:
        own = Source(source.region, DETACHED) if source.route is None else source
        for route, share in found.items():
            self.give(rank, own if route == DIRECT else Source(source.region, route), share, marks)

    def _undo_landing(self, rank: int, call: CollectiveEntry) -> None:
        if any(region in self.buffers[rank] for region in call.outputs):
            members = cast("Sequence[CollectiveEntry]", self.schedule.members.get(call, ()))
            inputs = [source for each in members for source in each.inputs]
            flows = call.kind is Kind.RECV or any(each.route is not None for each in inputs)
            self._arrived[call] = [self._overwritten(rank, r, flows) for r in call.outputs]
            self._marks_after[call] = self.marks_on(rank, call.outputs)

    def _undo_issue(self, rank: int, call: CollectiveEntry) -> None:
        members = cast("Sequence[CollectiveEntry]", self.schedule.members.get(call, ()))
        if any(each in self._arrived for each in members):
            arrived = [self._arrived.pop(each, [{}] * len(each.outputs)) for each in members]
            marks = frozenset().union(*(self._marks_after.pop(each, ()) for each in members))
            if not is_differentiable(call):
                marks |= {Gap(f"a reduction by {call.reduction} has no derivative here", call.site)}
            for each in members:
                self._shares[each], self._marks_after[each] = {}, marks
            for route in {route for parts in arrived for part in parts for route in part}:
                by_rank = [[part.get(route) for part in parts] for parts in arrived]
                for each, shares in zip(members, inputs_share(members, by_rank), strict=True):
                    self._shares[each][route] = shares
        if call not in self._shares:
            return
        found, marks = self._shares.pop(call), self._marks_after.pop(call)
        if found:
            self.truth.reached.append(call)
        for at, source in enumerate(call.inputs):
            own = {route: shares[at] for route, shares in found.items() if shares}
            self._pass_on(rank, source, own, marks | {call} if call.is_raw else marks)

    def undo_function(
        self, rank: int, entry: FunctionStart | FunctionEnd, is_landing: bool
    ) -> None:
        """By the ops of its forward, which come next. Only its views need passing on."""
        if isinstance(entry, FunctionStart) or is_landing:
            return
        for at, region in enumerate(entry.outputs):
            if region is None or region not in self.buffers[rank]:
                continue
            marks = self.marks_on(rank, [region]) | (set() if entry.is_library else {entry})
            if at not in entry.aliases:
                self._marks[rank, region.storage] = marks
            for share in self.buffers[rank].take(region, entry.route.__eq__).values():
                self.give(rank, Source(region, entry.aliases.get(at, DIRECT)), share, marks)
