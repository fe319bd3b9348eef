"""Which updates of the ranks belong together, and which losses each should have the gradient of."""

from __future__ import annotations

import bisect
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from ..rewinding.schedule import Schedule
from ..tape import BackwardEntry, CollectiveEntry, Entry, UpdateEntry

Passes: TypeAlias = dict[BackwardEntry, float]
"""How much each backward's losses count. One that does not may still carry on another."""


@dataclass
class Round:
    """On one rank, the updates that follow one another, and the backward passes before them."""

    backwards: list[BackwardEntry] = field(default_factory=list)
    updates: list[UpdateEntry] = field(default_factory=list)

    @property
    def is_made(self) -> bool:
        return any(each.is_made for each in self.updates)


class JointUpdate(NamedTuple):
    """Updates, on any ranks, that should receive the gradient of the same losses."""

    number: int
    updates: Sequence[UpdateEntry]
    readings: Sequence[Passes]
    """The likeliest first. A script does not say which of its losses an optimizer is for."""


class Rounds:
    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self.of_rank: list[list[Round]] = []
        self.number_of: dict[Entry, int] = {}
        """How many rounds its rank had begun before each entry. An update has its own round's."""
        for tape in schedule.tapes:
            self.of_rank.append(self._split(tape))
        self.ranks = [rank for rank, rounds in enumerate(self.of_rank) if rounds]
        self.made = max((sum(each.is_made for each in own) for own in self.of_rank), default=0)
        self.aligned = next((n for n in range(self.made) if not self._is_aligned(n)), self.made)
        """How many rounds every rank made together."""

    def _split(self, tape: Sequence[Entry]) -> list[Round]:
        rounds: list[Round] = []
        backwards: list[BackwardEntry] = []
        for entry in tape:
            self.number_of[entry] = len(rounds)
            if isinstance(entry, BackwardEntry):
                backwards.append(entry)
            elif isinstance(entry, UpdateEntry) and not entry.is_superseded:
                if backwards or not rounds:
                    rounds.append(Round(backwards))
                    backwards = []
                rounds[-1].updates.append(entry)
                self.number_of[entry] = len(rounds) - 1
        return rounds

    def _is_aligned(self, number: int) -> bool:
        """A rank that skipped an update meets the others in the backward of another round."""
        schedule, spans = self._schedule, {}
        for rank in self.ranks:
            own = self.of_rank[rank][number : number + 1]
            if not own or not own[0].is_made or own[0].updates[-1] not in schedule.position:
                return False
            first = (own[0].backwards or own[0].updates)[0]
            spans[rank] = range(schedule.position[first], schedule.position[own[0].updates[0]])
        for rank, span in spans.items():
            for moment in schedule.moments[span.start : span.stop]:
                if moment.rank == rank and isinstance(moment.entry, CollectiveEntry):
                    members = () if moment.is_landing else schedule.members.get(moment.entry, ())
                    if any(self._is_in_another_backward(each, number) for each in members):
                        return False
        return True

    def _is_in_another_backward(self, entry: Entry, number: int) -> bool:
        own, position = self.number_of[entry], self._schedule.position
        rounds = self.of_rank[self._schedule.rank_of[entry]]
        if own == number or own >= len(rounds) or not rounds[own].backwards:
            return False
        return position.get(rounds[own].backwards[0], len(position) * 2) < position.get(entry, 0)

    def updates_in(self, number: int) -> list[UpdateEntry]:
        own = (rounds[number].updates for rounds in self.of_rank if number < len(rounds))
        return [each for updates in own for each in updates if each.is_made]

    def joint_updates(self, number: int) -> Iterator[JointUpdate]:
        by_optimizer: dict[int, list[list[UpdateEntry]]] = {}
        for rank in self.ranks:
            own: dict[int | None, list[UpdateEntry]] = {}
            for update in self.of_rank[rank][number].updates:
                if update.is_made:
                    own.setdefault(update.optimizer, []).append(update)
            by_optimizer[rank] = list(own.values())
        joint: list[tuple[list[UpdateEntry], list[Passes]]] = []
        for at in range(max(map(len, by_optimizer.values()))):
            nearest = {rank: own[min(at, len(own) - 1)] for rank, own in by_optimizer.items()}
            updates = [
                each for own in by_optimizer.values() for part in own[at : at + 1] for each in part
            ]
            readings = self._readings(number, nearest)
            same = next((each for each in joint if each[1][0] == readings[0]), None)
            if same is None:
                joint.append((updates, readings))
            else:
                same[0].extend(updates)
        return (JointUpdate(number, *each) for each in joint)

    def _readings(self, number: int, updates: dict[int, list[UpdateEntry]]) -> list[Passes]:
        whole: list[BackwardEntry] = self._on_ranks_that_never_update(number)
        since_clearing, meant = list(whole), set(whole)
        for rank, own in updates.items():
            held = {each.weight for update in own for each in update.held}
            window = self._since_last_update(rank, number, own[0].optimizer, held)
            start = max((at for at, each in enumerate(window) if each.cleared & held), default=0)
            whole += window
            since_clearing += window[start:]
            meant.update(each for each in window if each.only is None or each.only & held)
        readings: list[Passes] = []
        for window in (since_clearing, whole):
            usual = [each for each in window if each.accumulates and each in meant]
            has_loss = any(root.seed is None for each in usual for root in each.roots)
            # `autograd.grad` may be for logging, or be how the gradients are computed.
            functional = _once_each([e for e in window if e.was_used and e.roots], self._schedule)
            restricted = [each for each in functional if each in meant]
            for extra in ([], functional) if has_loss else (restricted, functional):
                counted = {*usual, *extra}
                passes = {each: float(each in counted) for each in whole}
                if counted and passes not in readings:
                    readings.append(passes)
        return [*readings, *filter(None, map(_equal_losses_once, readings))] or [{}]

    def _since_last_update(
        self, rank: int, number: int, optimizer: int | None, held: set[int]
    ) -> list[BackwardEntry]:
        rounds = self.of_rank[rank]
        window = list(rounds[number].backwards)
        for earlier in reversed(rounds[:number]):
            for update in earlier.updates:
                is_same = optimizer is not None and update.optimizer == optimizer
                if is_same or any(each.weight in held for each in update.held):
                    return window
            window[:0] = earlier.backwards
        return window

    def _on_ranks_that_never_update(self, number: int) -> list[BackwardEntry]:
        """A worker's backward belongs to the round of the rank that it next talks to."""
        schedule, found = self._schedule, []
        for rank, tape in enumerate(schedule.tapes):
            if rank in self.ranks:
                continue
            talks = [
                (at, self.number_of[member])
                for at, entry in enumerate(tape)
                if isinstance(entry, CollectiveEntry)
                for member in schedule.members.get(entry, ())
                if schedule.rank_of[member] in self.ranks
            ]
            for at, entry in enumerate(tape):
                if isinstance(entry, BackwardEntry) and entry in schedule.position:
                    following = talks[bisect.bisect(talks, (at, 0)) :][:1]
                    found += [entry for _, own in following if own == number]
        return found


def _once_each(passes: Sequence[BackwardEntry], schedule: Schedule) -> list[BackwardEntry]:
    """One loss may be differentiated for its inputs, and then for its weights."""
    by_roots = {
        (schedule.rank_of[each], *(root.source for root in each.roots)): each for each in passes
    }
    return list(by_roots.values())


def _equal_losses_once(passes: Passes) -> Passes | None:
    """One loss may be held whole by several ranks, and another in shares. None if all are alike."""
    keys = {
        each: (each.number, *((root.value, root.seed) for root in each.roots))
        for each, counts in passes.items()
        if counts
    }
    holders = Counter(keys.values())
    if len(set(holders.values())) < 2:
        return None
    return {each: 1 / holders[keys[each]] if each in keys else 0.0 for each in passes}
