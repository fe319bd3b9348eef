"""Which part of which weight each updated tensor stands for, and which gradient it is given.

An optimizer may hold flat shards or master copies, and may itself reduce the gradients. Both are
found by labelling elements where they are used, and following the labels back through copies.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Final, NamedTuple, cast

import torch
from torch import Tensor

from ..rewinding.adjoints import inputs_share
from ..rewinding.buffers import Buffers
from ..rewinding.rewind import WeightId
from ..rewinding.schedule import Schedule
from ..tape import (
    DIRECT,
    BackwardEntry,
    CollectiveEntry,
    CopyEntry,
    Entry,
    GradientUse,
    Held,
    Region,
    UpdateEntry,
    WeightRead,
)
from ..values import Stored
from .copies import CopyFinder
from .rounds import Rounds

_INDEX_BITS: Final = 40


class Part(NamedTuple):
    """Consecutive elements of one tensor, and where they are in another."""

    here: slice
    owner: int
    there: slice | Tensor


class Piece(NamedTuple):
    update: UpdateEntry
    held: Held
    rank: int
    here: slice
    weight: WeightId
    there: slice | Tensor


class Received(NamedTuple):
    """The flat gradient of a held tensor, and which of its elements this rank uses."""

    values: Tensor
    used: Tensor | None = None


class Pieces:
    def __init__(self, schedule: Schedule, rounds: Rounds, copies: CopyFinder) -> None:
        self._schedule, self._rounds, self._copies = schedule, rounds, copies
        self._parts: dict[WeightId, dict[int, list[tuple[slice, WeightId, slice | Tensor]]]] = {}
        self._uses: dict[int, dict[Held, list[tuple[Part, GradientUse]]]] = {}
        self._regions = {
            (WeightId(rank, entry.weight), entry.region.shape)
            for entry, rank in schedule.rank_of.items()
            if isinstance(entry, WeightRead)
        }
        self._held = {
            WeightId(rank, held.weight)
            for entry, rank in schedule.rank_of.items()
            if isinstance(entry, UpdateEntry)
            for held in entry.held
        }
        seen: set[WeightId] = set()
        for number in range(rounds.aligned):
            reads = self._reads_in(number)
            weights = {WeightId(schedule.rank_of[each], each.weight) for each in reads}
            # In the first round, masters are copied from the weights, and not to them.
            if number < 2 or not weights <= seen:
                self._trace_weights(number, reads)
            seen |= weights

    def of(self, update: UpdateEntry, held: Held) -> list[Piece]:
        rank, number = self._schedule.rank_of[update], self._rounds.number_of[update]
        own = WeightId(rank, held.weight)
        if self._is_weight(own, held):
            return [Piece(update, held, rank, slice(None), own, slice(None))]
        by_round = self._parts.get(own, {})
        nearest = min(by_round, key=lambda each: (each > number, abs(each - number)), default=0)
        pieces = [Piece(update, held, rank, *part) for part in by_round.get(nearest, ())]
        # An outer optimizer is given how far an inner one has moved the weights.
        is_outer = not held.is_from_backward and all(x.weight in self._held for x in pieces)
        return [] if is_outer else pieces

    def _is_weight(self, own: WeightId, held: Held) -> bool:
        """Whether a forward reads this very tensor, here or as a copy on another rank."""
        return any(
            (each, held.region.shape) in self._regions for each in self._copies.of[own].members
        )

    def _reads_in(self, number: int) -> list[WeightRead]:
        entries = (moment.entry for moment in self._schedule.moments)
        numbers = self._rounds.number_of
        return [
            e for e in entries if isinstance(e, WeightRead) and numbers[e] == number and e.value
        ]

    def _trace_weights(self, number: int, reads: Sequence[WeightRead]) -> None:
        schedule, rounds = self._schedule, self._rounds
        wanted = {
            (schedule.rank_of[update], held.region): held
            for update in rounds.updates_in(number)
            for held in update.held
            if not self._is_weight(WeightId(schedule.rank_of[update], held.weight), held)
        }
        if not wanted:
            return
        # An optimizer that is not stepped in every round left its copies some rounds ago.
        numbers = {(rank, held.weight) for (rank, _), held in wanted.items()}
        earlier = (
            [
                schedule.position[update]
                for update in rounds.updates_in(before)
                if any((schedule.rank_of[update], each.weight) in numbers for each in update.held)
            ]
            for before in reversed(range(number))
        )
        start = min(next(filter(None, earlier), [0]))
        for (rank, region), labels in _trace(schedule, reads, wanted, start):
            parts = [
                (here, WeightId(schedule.rank_of[reads[at]], reads[at].weight), there)
                for here, at, there in _parts(labels)
            ]
            own = WeightId(rank, wanted[rank, region].weight)
            self._parts.setdefault(own, {})[number] = parts

    def updated(self, pieces: Sequence[Piece]) -> list[Piece]:
        """An optimizer that reduces may hold every weight, and leave some to other ranks."""
        copies_of = self._copies.of
        reduced = {copies_of[each.weight] for each in pieces if self._is_reduced_in_step(each)}
        return [
            x for x in pieces if copies_of[x.weight] not in reduced or self._is_reduced_in_step(x)
        ]

    def _is_reduced_in_step(self, piece: Piece) -> bool:
        return piece.held in self._uses_in(self._rounds.number_of[piece.update])

    def received(self, piece: Piece, stored: Stored | None = None) -> Received:
        """By default, as it is when it meets optimizer state or a weight."""
        held = piece.held
        uses = self._uses_in(self._rounds.number_of[piece.update]).get(held)
        if stored is not None or uses is None:
            stored = stored or held.gradient
            return Received(flat_real(stored) if stored else torch.zeros(held.region.numel))
        values = torch.zeros(held.region.numel, dtype=torch.float64)
        used = torch.zeros(held.region.numel, dtype=torch.bool)
        for part, use in uses:
            values[part.here] = flat_real(use.value)[part.there].double() / use.factor
            used[part.here] = True
        return Received(values, used)

    def _uses_in(self, number: int) -> Mapping[Held, list[tuple[Part, GradientUse]]]:
        if number not in self._uses:
            found = self._uses[number] = {}
            for rank in self._rounds.ranks:
                found.update(self._trace_uses(rank, number))
        return self._uses[number]

    def _trace_uses(
        self, rank: int, number: int
    ) -> Iterator[tuple[Held, list[tuple[Part, GradientUse]]]]:
        schedule, rounds = self._schedule, self._rounds.of_rank
        own = rounds[rank][number]
        uses: list[GradientUse] = []
        start = schedule.position[(own.backwards or own.updates)[-1]]
        for moment in schedule.moments[start + 1 :]:
            if moment.rank == rank and isinstance(moment.entry, BackwardEntry):
                break
            if moment.rank == rank and isinstance(moment.entry, GradientUse):
                uses.append(moment.entry)
        if not uses:
            return
        held = (each for update in own.updates for each in update.held)
        wanted = {(rank, each.gradient_region): each for each in held if each.gradient_region}
        for key, labels in _trace(schedule, uses, wanted, start):
            yield wanted[key], [(part, uses[part.owner]) for part in _parts(labels)]


def flat_real(stored: Stored) -> Tensor:
    values = stored.load()
    return (torch.view_as_real(values) if values.is_complex() else values).flatten()


def _trace(
    schedule: Schedule,
    uses: Sequence[WeightRead | GradientUse],
    wanted: Iterable[tuple[int, Region]],
    start: int,
) -> Iterator[tuple[tuple[int, Region], Tensor]]:
    """For the wanted regions whose elements end up in `uses`, a label for each element."""
    buffers = [Buffers(torch.int64) for _ in schedule.tapes]
    owners: dict[Entry, int] = {use: at for at, use in enumerate(uses)}
    in_storage: dict[tuple[int, int], list[Region]] = defaultdict(list)
    for rank, region in wanted:
        in_storage[rank, region.storage].append(region)
    found: dict[tuple[int, Region], Tensor] = {}

    def collect(rank: int, regions: Iterable[Region]) -> None:
        for region in regions:
            labels = buffers[rank].peek(region, DIRECT)
            if labels is not None and labels.any():
                earlier = found.get((rank, region))
                new = labels.clone() if earlier is None else earlier.where(earlier > 0, labels)
                found[rank, region] = new

    def take(rank: int, region: Region) -> Tensor | None:
        if region not in buffers[rank]:
            return None
        collect(rank, filter(region.overlaps, in_storage.get((rank, region.storage), ())))
        return buffers[rank].take(region).get(DIRECT)

    arrived: dict[Entry, list[Tensor | None]] = {}
    shares: dict[Entry, list[Tensor]] = {}
    end = max((schedule.position[each] for each in uses), default=0)
    for rank, entry, is_landing in reversed(schedule.moments[start : end + 1]):
        moved: Iterable[tuple[Region, Tensor | None]] = ()
        if isinstance(entry, (WeightRead, GradientUse)) and entry in owners:
            first = (owners[entry] + 1) << _INDEX_BITS
            moved = [(entry.region, torch.arange(first, first + entry.region.numel))]
        elif isinstance(entry, CopyEntry):
            moved = [(source.region, take(rank, target)) for source, target in entry.pairs]
        elif isinstance(entry, CollectiveEntry) and is_landing:
            arrived[entry] = [take(rank, region) for region in entry.outputs]
        elif isinstance(entry, CollectiveEntry):
            members = cast("Sequence[CollectiveEntry]", schedule.members.get(entry, ()))
            outputs = [arrived.pop(each, [None] * len(each.outputs)) for each in members]
            if any(labels is not None for own in outputs for labels in own):
                shares.update(zip(members, inputs_share(members, outputs), strict=True))
            moved = zip((each.region for each in entry.inputs), shares.pop(entry, ()), strict=False)
        for region, labels in moved:
            if labels is not None:
                buffers[rank].add(region, DIRECT, labels)
    for (rank, _), regions in in_storage.items():
        collect(rank, regions)
    return ((key, labels.flatten()) for key, labels in found.items())


def _parts(labels: Tensor) -> Iterator[Part]:
    owners, counts = torch.unique_consecutive(labels >> _INDEX_BITS, return_counts=True)
    start = 0
    for owner, count in zip(owners.tolist(), counts.tolist(), strict=True):
        here, start = slice(start, start + count), start + count
        if owner:
            there = labels[here] - (owner << _INDEX_BITS)
            is_run = bool((there.diff() == 1).all())
            yield Part(
                here, owner - 1, slice(int(there[0]), int(there[0]) + count) if is_run else there
            )
