"""Ranks that exchange activations work on one model. Other ranks must hold copies of it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable

from .copies import Role
from .job import TapedJob


class Teams:
    def __init__(self, job: TapedJob, joined: Iterable[Collection[int]]) -> None:
        self._job = job
        self._of = {rank: frozenset({rank}) for rank in range(job.world_size)}
        for ranks in set(map(frozenset, joined)):
            team = frozenset[int]().union(*map(self._of.__getitem__, ranks))
            self._of.update(dict.fromkeys(team, team))

    def are_joined(self, a: int, b: int) -> bool:
        return b in self._of[a]

    def each_have_their_own(self, role: Role) -> bool:
        """Whether the teams hold other values of this weight, and nothing declares them shards."""
        job, starts = self._job, defaultdict(set)
        for each in job.copies.read.intersection(job.copies.with_role[role]):
            team = self._of[each.rank]
            if not all(team.issuperset(group) for group in job.weights[each].sharded_over):
                return False
            starts[team].add(job.copies.start(each))
        return len(set(map(frozenset, starts.values()))) > 1
