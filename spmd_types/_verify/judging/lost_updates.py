"""Updates that change what an optimizer holds, and never what the next forward reads.

A script may undo one update, as when it restores a checkpoint. So only what happens to every update
of a tensor is reported, and it is an error only if nothing read the result.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..._core.diagnostics.codes import Code
from ..._core.diagnostics.verdict import Doubt, listed
from ..._launch.failures import format_ranks
from ..rewinding.rewind import WeightId
from ..tape import Aftermath, Fate, Held, UpdateEntry
from ..values import Stored
from .job import TapedJob
from .messages import finding
from .pieces import flat_real
from .replicas import Accusation


class _Change(NamedTuple):
    update: UpdateEntry
    held: Held
    aftermath: Aftermath
    result: Stored
    following: Stored
    """The tensor's value in the next round that reads or updates it."""

    @property
    def is_undone(self) -> bool:
        before, result, following = self.held.value, self.result, self.following
        if following in (before, result):
            return following == before
        if result.file is None or not before.shape == result.shape == following.shape:
            return False
        # Other ranks may have updated its other parts.
        old = flat_real(before)
        return not bool(((flat_real(result) != old) & (flat_real(following) != old)).any())


class LostUpdates:
    def __init__(self, job: TapedJob) -> None:
        self._job = job
        self._changes = {
            weight: own for weight, own in sorted(_changes_in(job).items()) if len(own) > 1
        }
        self._undone = [weight for weight, own in self._changes.items() if _are_undone(own)]

    def errors(self) -> Iterator[Accusation]:
        if overwritten := [each for each in self._undone if not self._was_read(each)]:
            yield self._overwritten(overwritten)
        unread = [x for x in self._changes if x not in self._undone and not self._was_read(x)]
        stranded = {x: still for x in unread if (still := self._left_behind_by(x))}
        if stranded:
            yield self._stranded(list(stranded), [x for own in stranded.values() for x in own])

    def doubts(self) -> Iterator[tuple[Sequence[str], Doubt]]:
        for weight in filter(self._was_read, self._undone):
            doubt = Doubt(
                "each of its updates was read, and then undone before the next forward",
                "if it should move only after several updates, run more, with --steps;\n"
                "if not, see what writes its old values back",
            )
            yield self._names([weight]), doubt

    def _was_read(self, weight: WeightId) -> bool:
        return any(x.aftermath.fate in (Fate.READ, Fate.EDITED) for x in self._changes[weight])

    def _names(self, weights: Sequence[WeightId]) -> list[str]:
        job, names = self._job, []
        for weight in weights:
            first = self._changes[weight][0]
            pieces = job.pieces.of(first.update, first.held)
            names += [job.name_of_piece(each) for each in pieces] or [job.name_of(weight)]
        return list(dict.fromkeys(names))

    def _left_behind_by(self, master: WeightId) -> list[WeightId]:
        """The weights that it is, or may be, a master copy of, if none of them ever changes."""
        job, changes = self._job, self._changes[master]
        pieces = job.pieces.of(changes[0].update, changes[0].held)
        weights = [each.weight for each in pieces]
        if not weights and changes[0].held.is_from_backward:
            updated = {
                job.copies.of[piece.weight]
                for number in range(job.rounds.aligned)
                for update in job.rounds.updates_in(number)
                for held in update.held
                for piece in job.pieces.of(update, held)
            }
            own = (x for x in job.copies.read if x.rank == master.rank)
            weights = [
                x for x in own if job.weights[x].is_parameter and job.copies.of[x] not in updated
            ]
        histories = [job.copies.values[each].values() for each in weights]
        are_still = all(len(each) > 1 and len(set(each)) == 1 for each in histories)
        return sorted(weights) if are_still else []

    def _overwritten(self, weights: Sequence[WeightId]) -> Accusation:
        names, first = self._names(weights), self._changes[weights[0]][0]
        ranks = format_ranks(sorted({each.rank for each in weights}))
        diagnostic = finding(
            Code.LOST_UPDATE,
            f"every update of {listed(names)} is overwritten before anything reads it",
            first.aftermath.site or first.update.site,
            [
                f"the update at {first.update.site} changes it on {ranks}, and it then gets its "
                "old values back"
            ],
            "send each weight, or each part of one, from the rank that updates it;\n"
            "copy from the updated tensor, and not to it",
        )
        return Accusation(diagnostic, names)

    def _stranded(self, masters: Sequence[WeightId], still: Sequence[WeightId]) -> Accusation:
        job, held = self._job, listed(map(self._job.name_of, masters))
        diagnostic = finding(
            Code.LOST_UPDATE,
            f"the updates of {held} never reach the model",
            self._changes[masters[0]][0].update.site,
            [
                "nothing reads what the optimizer writes",
                f"every forward reads the same values of {listed(map(job.name_of, still))}",
            ],
            "after each step, gather the updated parts, if it is sharded, and copy them into the\n"
            "model's parameters",
        )
        return Accusation(diagnostic, self._names(masters))


def _are_undone(changes: Sequence[_Change]) -> bool:
    # The next round's first read may come between two optimizers, and so before this update.
    at_next = (a._replace(following=b.held.value) for a, b in itertools.pairwise(changes))
    return all(x.aftermath.fate is not Fate.EDITED and x.is_undone for x in (*changes, *at_next))


def _changes_in(job: TapedJob) -> dict[WeightId, list[_Change]]:
    """The updates that changed each tensor, and that a later round has seen the end of."""
    changes: dict[WeightId, list[_Change]] = defaultdict(list)
    for rank, tape in enumerate(job.schedule.tapes):
        last: dict[int, tuple[UpdateEntry, Held]] = {}
        for entry in tape:
            if isinstance(entry, UpdateEntry):
                last.update({each.weight: (entry, each) for each in entry.held})
            elif isinstance(entry, Aftermath) and entry.weight in last:
                (update, held), weight = last[entry.weight], WeightId(rank, entry.weight)
                number, values = job.rounds.number_of[update], job.copies.values[weight]
                later, result = [n for n in values if n > number], entry.result or held.after
                is_judged = number < job.rounds.aligned and not update.is_superseded
                if is_judged and later and result and result != held.value:
                    changes[weight].append(_Change(update, held, entry, result, values[min(later)]))
    return changes
