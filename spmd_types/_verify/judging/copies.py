"""Which weights, on which ranks, are copies of one another, and so share one true gradient."""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..._core.distributed_calls import REDUCING, Kind
from ..rewinding.rewind import Weighing, WeightId
from ..rewinding.schedule import Schedule
from ..tape import CollectiveEntry, Model, UpdateEntry, Weight, WeightRead
from ..values import Stored
from .rounds import Rounds
from .usage import Usage, usages_in


class Role(NamedTuple):
    """What a weight is in the model. Its copies and its shards have the same."""

    stage: int
    model: Model | None
    name: str | None
    occurrence: int


@dataclass(eq=False)
class Copies:
    members: list[WeightId]
    is_constant: bool
    is_certain: bool = False
    """Whether it cannot be a copy of one of `twins`, whatever the gradients say."""
    twins: list[Copies] = field(default_factory=list)
    """Others that start with the same values."""

    @property
    def ranks(self) -> list[int]:
        return sorted({each.rank for each in self.members})


class CopyFinder:
    def __init__(self, schedule: Schedule, weighing: Weighing, rounds: Rounds) -> None:
        self._weights = weighing.weights
        self.stages = _stages(schedule, weighing.weights)
        self.values: dict[WeightId, dict[int, Stored]] = defaultdict(dict)
        """By round, as they were when it began."""
        self.read: set[WeightId] = set()
        for entry, rank in schedule.rank_of.items():
            number = rounds.number_of[entry]
            if isinstance(entry, WeightRead) and entry.value is not None:
                self.values[WeightId(rank, entry.weight)].setdefault(number, entry.value)
                self.read.add(WeightId(rank, entry.weight))
            elif isinstance(entry, UpdateEntry):
                for held in entry.held:
                    own = self.values[WeightId(rank, held.weight)]
                    if not own or next(iter(own.values())).shape == held.value.shape:
                        own.setdefault(number, held.value)
        self._usages = {
            WeightId(rank, number): usage
            for rank, tape in enumerate(schedule.tapes)
            for number, usage in usages_in(tape).items()
        }
        self.role_of = self._roles(rounds)
        self.with_role: dict[Role, list[WeightId]] = defaultdict(list)
        for weight, role in self.role_of.items():
            self.with_role[role].append(weight)
        self.of: dict[WeightId, Copies] = {}
        self._positions: dict[WeightId, object] = {}
        for members in sorted(self.with_role.values(), key=self._precedence):
            self._partition(members)
        self._tie_stages()

    def _roles(self, rounds: Rounds) -> dict[WeightId, Role]:
        roles: dict[WeightId, Role] = {}
        counts: Counter[object] = Counter()
        for weight, entry in self._weights.items():
            if weight in self.values:
                # A leaf that is made anew at each step is another weight each time.
                made_in = 0 if entry.is_parameter else rounds.number_of[entry]
                key = weight.rank, entry.model, entry.name, made_in, entry.is_parameter
                stage = self.stages.get(weight.rank, 0)
                roles[weight] = Role(stage, entry.model, entry.name, counts[key] + (made_in << 20))
                counts[key] += 1
        return roles

    def start(self, weight: WeightId) -> Stored:
        return self.values[weight][min(self.values[weight])]

    def start_equal(self, a: WeightId, b: WeightId) -> bool:
        common = self.values[a].keys() & self.values[b].keys()
        return bool(common) and self.values[a][min(common)] == self.values[b][min(common)]

    def is_constant(self, weight: WeightId) -> bool:
        return _is_constant(self.start(weight))

    def inputs_of(self, weight: WeightId) -> Sequence[Stored]:
        return self._usages.get(weight, Usage()).inputs

    def is_sharded(self, weight: WeightId) -> bool:
        """By its declaration or its use, whatever its values."""
        usage = self._usages.get(weight, Usage())
        if self._gathered_over(weight):
            return True
        if usage.neighbour and usage.neighbour_is_certain:
            matrix = WeightId(weight.rank, usage.neighbour)
            is_assembled = self._usages.get(matrix, Usage()).assembled_over
            return not is_assembled and self.is_sharded(matrix)
        return bool(self._weights[weight].sharded_over or self.splitting_exits(weight))

    def shard_index(self, weight: WeightId) -> int:
        shards = dict.fromkeys(
            self.of[each] for each in sorted(self.with_role[self.role_of[weight]])
        )
        return list(shards).index(self.of[weight])

    def _precedence(self, members: Sequence[WeightId]) -> tuple[bool, bool]:
        """A vector follows the matrix beside it, and a part of an expert follows the rest."""
        return self._has_neighbour(members), any(map(self._may_follow_expert, members))

    def _may_follow_expert(self, weight: WeightId) -> bool:
        if self._usages.get(weight, Usage()).routed_over is None:
            return False
        return not _is_matrix(self.start(weight)) or self.is_constant(weight)

    def _has_neighbour(self, members: Iterable[WeightId]) -> bool:
        return any(self._usages.get(each, Usage()).neighbour for each in members)

    def _partition(self, members: Sequence[WeightId]) -> None:
        alike: list[list[WeightId]] = []
        for weight in members:
            group = next((each for each in alike if self.start_equal(each[0], weight)), None)
            if group is None:
                alike.append([weight])
            else:
                group.append(weight)
        for group in alike:
            is_constant = len(group) > 1 and _is_constant(self.start(group[0]))
            by_position: dict[object, Copies] = {}
            for weight in group:
                position, is_certain = self._position(weight, members, is_constant)
                self._positions[weight] = position
                copies = by_position.setdefault(position, Copies([], is_constant, is_certain))
                copies.members.append(weight)
                self.of[weight] = copies
            for copies in by_position.values():
                copies.twins = [each for each in by_position.values() if each is not copies]

    def _position(
        self, weight: WeightId, members: Sequence[WeightId], is_constant: bool
    ) -> tuple[object, bool]:
        """Which shard it is, as far as values do not tell, and whether that is certain."""
        entry, rank = self._weights[weight], weight.rank
        usage = self._usages.get(weight, Usage())
        gathered = None if usage.gathered_over in entry.copied_over else self._gathered_over(weight)
        declared = [*entry.sharded_over, *filter(None, [gathered])]
        position = tuple(group.index(rank) for group in declared if rank in group)
        if entry.sharded_over or entry.copied_over:
            return position, True
        if gathered and not usage.neighbour_is_certain:
            return position, is_constant
        expert = self._expert_holding(weight, is_constant)
        known = next((m for m in (weight, *members) if self._has_neighbour([m])), None)
        if known is not None:
            theirs = self._usages[known]
            role = self.role_of.get(WeightId(known.rank, theirs.neighbour or 0))
            beside = (
                next((x for x in self.with_role[role] if x.rank == rank), None) if role else None
            )
            if beside in self.of:
                parts = self._parts_applied_with(beside)
                follows = [self.of[x] if is_constant else self._positions[x] for x in parts]
                if not theirs.neighbour_is_certain:
                    return (expert, *follows), False
                return (*position, *follows), not self.of[beside].twins
        if gathered or expert is not None:
            return (*position, expert), False
        groups = sorted({each.ranks for each in self.splitting_exits(weight)})
        return tuple(group.index(rank) for group in groups), False

    def peers(self, weight: WeightId, ranks: Sequence[int]) -> list[WeightId]:
        return [each for each in self.with_role[self.role_of[weight]] if each.rank in ranks]

    def _gathered_over(self, weight: WeightId) -> tuple[int, ...] | None:
        """The ranks that all use it as a part of what they gather, and in no other way."""
        ranks = self._usages.get(weight, Usage()).gathered_over
        usages = (self._usages.get(each, Usage()) for each in self.peers(weight, ranks or ()))
        return ranks if all(each.gathered_over == ranks for each in usages) else None

    def _parts_applied_with(self, matrix: WeightId) -> list[WeightId]:
        """The bias of a matrix that is gathered spans the whole of it, and not this rank's part."""
        usages = (self._usages.get(x, Usage()) for x in self.with_role[self.role_of[matrix]])
        groups = filter(None, (each.assembled_over for each in usages))
        return self.peers(matrix, next((x for x in groups if matrix.rank in x), [matrix.rank]))

    def _expert_holding(self, weight: WeightId, is_constant: bool) -> int | None:
        """The place in its group of the expert that it is a part of, as that expert's norm is."""
        ranks = self._ranks_sharing_tokens(weight) if self._may_follow_expert(weight) else ()
        if not ranks:
            return None
        usage = self._usages[weight]
        assert usage.onward is not None
        numbers = usage.onward.ahead.union(filter(None, [usage.behind]))
        around = [x for number in numbers if (x := WeightId(weight.rank, number)) in self.of]
        experts: dict[int, list[object]] = {rank: [] for rank in ranks}
        for matrix in around:
            for each in self.peers(matrix, ranks):
                if len(around) > 1:
                    experts[each.rank].append(
                        self.of[each] if is_constant else self._positions[each]
                    )
                elif is_constant:  # If it starts equal, it may be the next layer's router.
                    experts[each.rank].append(self.start(each))
        held, own = list(experts.values()), experts[weight.rank]
        return None if all(each == own for each in held) else held.index(own)

    def _ranks_sharing_tokens(self, weight: WeightId) -> Sequence[int]:
        """Those among which the tokens that it is applied to were dealt out, if they were."""
        usage = self._usages[weight]
        if usage.onward is None or usage.onward.matrices == math.inf:
            return ()
        exits, routed = usage.onward.exits, usage.routed_over
        if routed:
            # A sum over the same ranks shows that they split the features, and not the tokens.
            others = (each.ranks for each in exits if each.kind is not Kind.ALL_TO_ALL)
            return () if any(len(set(each) & set(routed)) > 1 for each in others) else routed
        groups = {each.ranks for each in exits}
        if len(groups) != 1 or usage.onward.matrices < 2:
            return ()
        # Two layers of shards would have to be given one input.
        (ranks,) = groups
        is_common = all(self.inputs_of(x) == usage.inputs for x in self.peers(weight, ranks))
        return () if is_common else ranks

    def splitting_exits(self, weight: WeightId) -> list[CollectiveEntry]:
        """The collectives that join this matrix's results with other ranks', as a shard's are."""
        usage = self._usages.get(weight)
        if not usage or not usage.onward or usage.onward.matrices > 1:
            return []
        if not _is_matrix(self.start(weight)):
            return []

        def has_common_input(ranks: Sequence[int]) -> bool:
            others = self.peers(weight, ranks)
            return all(self._usages.get(x, usage).inputs == usage.inputs for x in others)

        return [
            each
            for each in usage.onward.exits
            if each.kind in REDUCING or usage.input_was_exchanged or has_common_input(each.ranks)
        ]

    def _tie_stages(self) -> None:
        by_value: dict[Stored, list[Copies]] = defaultdict(list)
        for copies in dict.fromkeys(self.of.values()):
            first = copies.members[0]
            if self._weights[first].is_parameter and self.read.intersection(copies.members):
                by_value[self.start(first)].append(copies)
        for value, group in by_value.items():
            if len({self.stage_of(each) for each in group}) < 2 or _is_constant(value):
                continue
            for a in group:
                for b in group:
                    if a.members and b.members and self.stage_of(a) != self.stage_of(b):
                        self._relate(a, b)
            for copies in group:
                copies.twins = [each for each in copies.twins if each.members]

    def _relate(self, a: Copies, b: Copies) -> None:
        sources = [self._weights[each].tied_over for each in (*a.members, *b.members)]
        spans = [set(each) for each in sources if each]
        is_tied = () in sources or any(s & set(a.ranks) and s & set(b.ranks) for s in spans)
        if is_tied and not (a.twins or b.twins):
            a.members, b.members = a.members + b.members, []
            self.of.update(dict.fromkeys(a.members, a))
        elif b not in a.twins:
            a.twins.append(b)

    def stage_of(self, copies: Copies) -> int:
        return self.role_of[copies.members[0]].stage


def _is_matrix(value: Stored) -> bool:
    return sum(size > 1 for size in value.shape) > 1


@functools.lru_cache(maxsize=1 << 12)
def _is_constant(value: Stored) -> bool:
    flat = value.load().flatten()
    return bool((flat == flat[:1]).all())


def _stages(schedule: Schedule, weights: Mapping[WeightId, Weight]) -> Mapping[int, int]:
    """A rank is a stage further on than the one from which it first receives a leaf."""
    stages: dict[int, int] = {}
    received: dict[tuple[int, int], int] = {}
    for rank, entry, _ in schedule.moments:
        if isinstance(entry, CollectiveEntry) and entry.kind is Kind.RECV:
            received.update({(rank, each.storage): entry.ranks[0] for each in entry.outputs})
        elif isinstance(entry, WeightRead):
            sender = received.get((rank, entry.region.storage))
            if sender is not None and not weights[WeightId(rank, entry.weight)].is_parameter:
                stages.setdefault(rank, stages.setdefault(sender, 0) + 1)
    return stages
