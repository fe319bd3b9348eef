"""The entries of all ranks in one order, in which nothing is received before it was sent."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ..._core.distributed_calls import Kind
from ..tape import CollectiveEntry, Entry, FunctionEnd


class Moment(NamedTuple):
    """A collective has two: when its inputs are taken, and when its outputs are first needed.

    So has a Function that several ranks apply to equal values, since they may share its gradient.
    """

    rank: int
    entry: Entry
    is_landing: bool = False


class Schedule:
    def __init__(self, tapes: Sequence[Sequence[Entry]]) -> None:
        self.tapes = tapes
        self.rank_of = {entry: rank for rank, tape in enumerate(tapes) for entry in tape}
        self.members: dict[Entry, Sequence[Entry]] = {}
        """The entries of one collective, in the order of its ranks. It lacks one that hung."""
        self._match()
        self.moments = self._merge([_with_landings(rank, tape) for rank, tape in enumerate(tapes)])
        self.position = {m.entry: at for at, m in enumerate(self.moments) if not m.is_landing}

    def _match(self) -> None:
        calls: dict[object, dict[int, Entry]] = defaultdict(dict)
        for rank, tape in enumerate(self.tapes):
            counts: Counter[object] = Counter()
            for entry in tape:
                if isinstance(entry, CollectiveEntry):
                    side = entry.kind is Kind.RECV
                    counts[entry.channel, side] += 1
                    is_transfer = entry.kind in (Kind.SEND, Kind.RECV)
                    place = side if is_transfer else entry.ranks.index(rank)
                    calls[entry.channel, counts[entry.channel, side]][place] = entry
                elif isinstance(entry, FunctionEnd) and entry.signature:
                    counts[entry.signature] += 1
                    calls[entry.signature, counts[entry.signature]][rank] = entry
        for by_place in calls.values():
            entries = [by_place[place] for place in sorted(by_place)]
            first = entries[0]
            if not isinstance(first, CollectiveEntry) or _agree(first, entries):
                self.members.update(dict.fromkeys(entries, entries))

    def _merge(self, queues: Sequence[Sequence[Moment]]) -> list[Moment]:
        moments: list[Moment] = []
        issued: set[Entry] = set()
        done = [0] * len(queues)

        def is_ready(moment: Moment) -> bool:
            members = self.members.get(moment.entry)
            return not moment.is_landing or bool(members and issued.issuperset(members))

        while True:
            before = len(moments)
            for rank, queue in enumerate(queues):
                while done[rank] < len(queue) and is_ready(moment := queue[done[rank]]):
                    moments.append(moment)
                    issued.add(moment.entry)
                    done[rank] += 1
            if len(moments) > before:
                continue
            waiting = (
                queue[at].entry for queue, at in zip(queues, done, strict=True) if queue[at:]
            )
            function = next((each for each in waiting if isinstance(each, FunctionEnd)), None)
            if function is None:
                return moments
            for member in self.members[function]:  # They only happened to be equal.
                self.members[member] = [member]


def _agree(first: CollectiveEntry, entries: Sequence[Entry]) -> bool:
    kinds = {each.kind for each in entries if isinstance(each, CollectiveEntry)}
    return len(entries) == len(first.ranks) and (len(kinds) == 1 or kinds == {Kind.SEND, Kind.RECV})


def _with_landings(rank: int, tape: Sequence[Entry]) -> list[Moment]:
    """A result lands as late as can be, since an early `irecv` waits for nothing."""
    moments: list[Moment] = []
    in_flight: dict[int, list[CollectiveEntry]] = defaultdict(list)
    landed: set[Entry] = set()
    for entry in tape:
        for region in entry.regions():
            flights = in_flight.get(region.storage, [])
            for flight in flights:
                if flight not in landed and any(map(region.overlaps, flight.outputs)):
                    landed.add(flight)
                    moments.append(Moment(rank, flight, is_landing=True))
            flights[:] = [each for each in flights if each not in landed]
        moments.append(Moment(rank, entry))
        if isinstance(entry, CollectiveEntry):
            for storage in {region.storage for region in entry.outputs}:
                in_flight[storage].append(entry)
        elif isinstance(entry, FunctionEnd) and entry.signature:
            moments.append(Moment(rank, entry, is_landing=True))
    return moments
