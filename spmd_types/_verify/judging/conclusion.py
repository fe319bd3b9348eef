"""All that the tapes of one run say: findings, a verdict for each parameter, and the multiple."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..._core.diagnostics.codes import Code
from ..._core.diagnostics.diagnostic import Diagnostic
from ..._core.diagnostics.verdict import Doubt, Standing, Verdict, listed
from ..rewinding.rewind import Truth
from ..tape import Site
from . import batches, lost_updates, replicas, starts
from .accounts import Accounts, interruption_of
from .blame import Cause, Symptom, causes_in
from .copies import Copies
from .gradients import Judgement, Outcome, judge_update
from .job import TapedJob
from .messages import diagnostic_for, finding, names_in
from .multiples import Multiples
from .replicas import Accusation
from .teams import Teams
from .windows import Windows


class Loss(NamedTuple):
    value: float
    site: Site


@dataclass(frozen=True)
class Conclusion:
    diagnostics: Sequence[Diagnostic]
    verdict: Verdict
    updates: int
    multiple: str | None
    """What the optimizers receive, in words."""
    precision: float
    """The largest error that rounding could hide, if that is more than the usual tolerance."""
    intakes: Sequence[tuple[int, Mapping[int, batches.Intake]]]
    losses: Mapping[int, Sequence[Loss]]
    """By round."""
    matches_reference: bool = False


class Concluder:
    def __init__(self, job: TapedJob, show: Callable[[str], None]) -> None:
        self._job, self._show = job, show
        self._accounts, self._multiples = Accounts(job), Multiples(job)
        self._windows = Windows(job)
        self._causes: dict[object, Cause] = {}
        self._blamed: set[Copies] = set()
        self._averaged: set[Copies] = set()
        self._apart: set[Copies] = set()
        self._merged: set[Copies] = set()
        self._hints: dict[object, Diagnostic] = {}
        self._intakes: list[tuple[int, dict[int, batches.Intake]]] = []
        self._losses: dict[int, list[Loss]] = {}

    def conclude(self) -> Conclusion:
        job, accounts = self._job, self._accounts
        doubt = self._judge_updates() or interruption_of(job)
        accounts.open_the_rest()
        if doubt is not None:
            accounts.doubt_all(doubt)
        accusations = [
            Accusation(diagnostic_for(job, cause), names_in(job, cause))
            for cause in self._causes.values()
        ]
        accusations += self._side_by_side()
        lost = lost_updates.LostUpdates(job)
        accusations += lost.errors()
        for names, why in lost.doubts():
            accounts.doubt(names, why)
        for diagnostic, names in accusations:
            accounts.accuse(names, diagnostic.code)
        verdict = accounts.verdict()
        diagnostics = [
            *(each.diagnostic for each in accusations),
            *batches.sameness(job, self._intakes),
            *batches.unequal_divisors(self._intakes),
            *self._windows.findings(),
            *self._hints.values(),
        ]
        is_all_wrong = self._causes and not verdict.count(Standing.VERIFIED)
        return Conclusion(
            diagnostics,
            verdict,
            job.rounds.aligned,
            None if is_all_wrong or self._averaged else self._multiples.in_words(),
            accounts.precision(),
            self._intakes,
            self._losses,
        )

    def _judge_updates(self) -> Doubt | None:
        """The result is why they could not all be judged."""
        rounds = self._job.rounds
        for number in range(rounds.aligned):
            self._show(f"the true gradient of update {number + 1} of {rounds.aligned}")
            for update in rounds.joint_updates(number):
                try:
                    judgement = judge_update(self._job, update)
                except (RuntimeError, MemoryError) as error:  # As PyTorch's kernels fail.
                    why = str(error).partition("\n")[0][:200] or type(error).__name__
                    return Doubt(
                        f"the true gradient of update {number + 1} could not be computed ({why})",
                        "use a smaller model or batch, if memory ran out",
                    )
                self._take(judgement)
        return None

    def _take(self, judgement: Judgement) -> None:
        job, truth, number = self._job, judgement.truth, judgement.update.number
        self._intakes.append((number, batches.intakes_of(job, truth, number)))
        self._losses.setdefault(number, list(_losses_in(truth)))
        for cause in causes_in(job, judgement):
            self._take_cause(cause)
        self._accounts.enter(judgement)
        self._multiples.enter(judgement)
        for each in judgement.comparisons:
            if each.outcome is Outcome.RIGHT:
                (self._merged if each.is_merged else self._apart).add(each.copies)
        for key, hint in _taken_as_meant(job, judgement):
            self._hints.setdefault(key, hint)
        self._windows.enter(judgement)
        # What is kept of a judgement is for its wording alone.
        truth.gradients.clear()

    def _take_cause(self, cause: Cause) -> None:
        cause.ailments = [x for x in cause.ailments if x.comparisons[0].copies not in self._blamed]
        if cause.culprit is None:
            self._excuse_local_training(cause)
        if not cause.ailments:
            return
        first = next(iter(self._causes.values()), cause)
        known = self._causes.get(cause.key)
        if known is None and first.judgement.update.number < cause.judgement.update.number:
            # Once weights have gone wrong, anything may follow.
            for ailment in cause.ailments:
                for each in ailment.comparisons:
                    each.outcome = Outcome.TOO_LATE
            return
        self._blamed.update(each.comparisons[0].copies for each in cause.ailments)
        if known is None:
            self._causes[cause.key] = cause
        else:
            known.more_names += names_in(self._job, cause)

    def _excuse_local_training(self, cause: Cause) -> None:
        """Under local SGD each copy follows its own gradient, and the copies are then averaged."""
        for ailment in list(cause.ailments):
            comparisons, copies = ailment.comparisons, ailment.comparisons[0].copies
            is_own_share = ailment.symptom is Symptom.UNSUMMED or comparisons[0].fit.size == 1
            if not is_own_share or len(comparisons) != len(copies.members):
                continue
            if copies not in self._averaged:
                averaging = replicas.later_average(self._job, copies, cause.judgement.update.number)
                if averaging is None:
                    continue
                self._averaged.add(copies)
                message = "each rank follows its own gradient, and the weights are averaged here"
                hint = finding(Code.OWN_GRADIENT, message, averaging.site)
                self._hints.setdefault(Symptom.UNSUMMED, hint)
            cause.ailments.remove(ailment)
            for each in comparisons:
                each.outcome = Outcome.RIGHT

    def _side_by_side(self) -> Iterator[Accusation]:
        job = self._job
        unequal = [*replicas.skipped_update(job), *replicas.unequal_settings(job)]
        yield from unequal
        if not unequal and not self._causes:
            yield from replicas.partings(job, self._blamed | self._averaged)
        apart = self._apart - self._merged - self._blamed
        yield from starts.equal_starts(job, apart)
        teams = Teams(job, (x.joined_with for _, own in self._intakes for x in own.values()))
        yield from starts.unrelated_weights(job, apart - self._averaged, teams)
        read = {
            (rank, origin)
            for _, own in self._intakes
            for rank, intake in own.items()
            for origin in intake.origins
        }
        pairs = batches.replica_pairs(job)
        yield from replicas.state_that_parts(job, [*pairs, *batches.expert_pairs(job)], read)
        alone = [(a, b) for a, b in pairs if not teams.are_joined(a, b)]
        yield from replicas.frozen_apart(job, alone, read)


def _losses_in(truth: Truth) -> Iterator[Loss]:
    for backward, root in reversed(truth.losses):
        if root.value and root.value.numel == 1:
            yield Loss(root.value.load().item().real, backward.site)


def _taken_as_meant(job: TapedJob, judgement: Judgement) -> Iterator[tuple[object, Diagnostic]]:
    """Each hint, with what it is given once for."""
    for end in judgement.truth.own_gradients:
        message = (
            f"the backward of `{end.name}` is not the derivative of its forward, and is taken "
            "as meant"
        )
        note = "that is so of a straight-through estimator, a gradient reversal or an added loss"
        advice = "if it should be the derivative, test it with torch.autograd.gradcheck"
        yield end.name, finding(Code.OWN_GRADIENT, message, end.site, [note], advice)
    for each in judgement.comparisons:
        if each.is_edited:
            name, site = listed([job.name_of_piece(each.piece)]), each.piece.held.edited_at
            message = (
                f"the gradient of {name} is the true one until it is changed here, which is "
                "taken as meant"
            )
            yield site, finding(Code.OWN_GRADIENT, message, site)
