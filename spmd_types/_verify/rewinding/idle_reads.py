"""Leaving out the reads of weights on which no loss depends, as in setting up or logging."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ..tape import (
    BackwardEntry,
    CollectiveEntry,
    CopyEntry,
    Entry,
    FunctionEnd,
    GapEntry,
    Interruption,
    OpEntry,
    Region,
    Source,
    WeightRead,
)
from .schedule import Schedule


def without_idle_reads(schedule: Schedule) -> list[list[Entry]]:
    """The tapes. One that was cut short keeps its reads, which name what was not judged."""
    liveness = _Liveness(schedule)
    for rank, entry, is_landing in reversed(schedule.moments):
        for source in () if is_landing else liveness.sources(rank, entry):
            if source is not None:
                liveness.routes.add((rank, source.route))
                liveness.storages.add((rank, source.region.storage))
    is_cut_short = any(isinstance(each, Interruption) for each in schedule.rank_of)
    return [
        [
            each
            for each in tape
            if is_cut_short
            or not isinstance(each, WeightRead)
            or (rank, each.route) in liveness.routes
        ]
        for rank, tape in enumerate(schedule.tapes)
    ]


class _Liveness:
    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self.routes: set[tuple[int, int | None]] = set()
        self.storages: set[tuple[int, int]] = set()

    def _is_live(self, rank: int, regions: Iterable[Region | None]) -> bool:
        return any((rank, each.storage) in self.storages for each in regions if each)

    def sources(self, rank: int, entry: Entry) -> Sequence[Source | None]:
        """Those on which a loss depends through this entry."""
        if isinstance(entry, BackwardEntry):
            return [root.source for root in entry.roots]
        if isinstance(entry, OpEntry) and self._is_live(rank, entry.outputs):
            return [each.source for each in entry.operands]
        if isinstance(entry, CopyEntry):
            return [source for source, target in entry.pairs if self._is_live(rank, [target])]
        if isinstance(entry, GapEntry) and self._is_live(rank, [entry.region]):
            return entry.behind
        if isinstance(entry, FunctionEnd):
            made = (each for at, each in enumerate(entry.outputs) if at not in entry.aliases)
            if (rank, entry.route) in self.routes or self._is_live(rank, made):
                return entry.inputs
        if isinstance(entry, CollectiveEntry):
            rank_of = self._schedule.rank_of
            for member in self._schedule.members.get(entry, ()):
                assert isinstance(member, CollectiveEntry)
                if self._is_live(rank_of[member], member.outputs):
                    return entry.inputs
        return ()
