"""The axes of a job, from its groups, and the ranks that must be replayed to see along them."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Final, NamedTuple

from ..._launch.failures import format_ranks
from ..trace import Group, Trace

MOST_REPLAYS: Final = 32
WHOLE_JOB: Final = "the job's ranks"
_MOST_RANKS_LISTED: Final = 8


class Axis(NamedTuple):
    stride: int
    size: int

    def ranks_through(self, rank: int) -> range:
        first = rank - rank // self.stride % self.size * self.stride
        return range(first, first + self.size * self.stride, self.stride)

    def neighbour_of(self, rank: int) -> int:
        ranks = self.ranks_through(rank)
        return ranks[0] if rank == ranks[-1] else ranks[-1]


class Axes:
    """Overlapping groups are cut into the finest axes that make up each of them."""

    def __init__(self, first: Trace, groups: Iterable[Sequence[int]], world_size: int) -> None:
        self._names: Mapping[Group, str] = first.group_names
        self._rank, self._world_size = first.rank, world_size
        cuts = {1, world_size}
        pairs = [(first.rank, peer) for peer in first.stage_peers]
        for cut in (*(c for g in groups for c in _cuts(g)), *(abs(a - b) for a, b in pairs)):
            if cut and all(max(cut, each) % min(cut, each) == 0 for each in cuts):
                cuts.add(cut)
        self.all = [Axis(a, b // a) for a, b in itertools.pairwise(sorted(cuts))]
        along = (x for x in self.all if first.stage_peers & set(x.ranks_through(first.rank)))
        self.stages = next(along, None)
        """That of a pipeline."""
        self.within_stage = [each for each in self.all if each != self.stages]
        self.bases = list(self.stages.ranks_through(first.rank)) if self.stages else [first.rank]
        """One rank of each stage. Its neighbours tell what it holds."""
        self._spanned: dict[tuple[int, int], tuple[Group, frozenset[Axis]]] = {}

    def ranks_to_replay(self) -> list[int]:
        """None, if there would be too many."""
        others = (axis.neighbour_of(base) for base in self.bases for axis in self.within_stage)
        ranks = [*self.bases, *others]
        return ranks if len(ranks) <= MOST_REPLAYS else []

    def spanned_by(self, group: Group, rank: int) -> frozenset[Axis]:
        # A group may have a million ranks, so it is hashed by identity.
        if (id(group), rank) not in self._spanned:
            members = set(group)
            found = (x for x in self.all if len(members.intersection(x.ranks_through(rank))) > 1)
            self._spanned[id(group), rank] = group, frozenset(found)
        return self._spanned[id(group), rank][1]

    def name(self, axes: Iterable[Axis]) -> str:
        """Such as "`dp` and `cp`"."""
        return " and ".join(map(self._name, sorted(axes, reverse=True)))

    def _name(self, axis: Axis) -> str:
        ranks = tuple(axis.ranks_through(self._rank))
        if ranks in self._names:
            return f"`{self._names[ranks]}`"
        if len(ranks) == self._world_size:
            return WHOLE_JOB
        if len(ranks) <= _MOST_RANKS_LISTED:
            return format_ranks(ranks)
        return f"ranks {ranks[0]}, {ranks[1]}, ... {ranks[-1]}"


def _cuts(group: Sequence[int]) -> list[int]:
    """Each stride of a grid of ranks, and where it ends. An irregular group has none."""
    offsets, cuts = [each - min(group[0], group[-1]) for each in sorted(group)], []
    while len(offsets) > 1:
        stride = offsets[1]
        size = next((n for n, each in enumerate(offsets) if each != n * stride), len(offsets))
        if len(offsets) % size:
            return []
        cuts += [stride, stride * size]
        offsets = offsets[::size]
    return cuts
