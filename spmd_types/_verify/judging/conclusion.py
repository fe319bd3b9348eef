"""All that the tapes of one run say: findings, a verdict for each parameter, and the multiple."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Final

from ..._core.diagnostics.codes import Code
from ..._core.diagnostics.diagnostic import Diagnostic
from ..._core.diagnostics.verdict import Doubt, ParameterVerdict, Standing, Verdict, listed
from ..rewinding.rewind import Gap, WeightId
from ..tape import Interruption, Site
from . import batches, replicas
from .blame import Cause, Symptom, causes_in
from .copies import Copies
from .gradients import Comparison, Judgement, Outcome, judge_update
from .job import TapedJob
from .messages import diagnostic_for, finding, names_in
from .replicas import Accusation

_MORE_STEPS: Final = "run more steps, with --steps, or data that reaches it"
_UNINFORMATIVE: Final[Mapping[Outcome, tuple[str, str]]] = {
    Outcome.TOO_LATE: (
        "its gradient could not be judged before others had gone wrong",
        "mend the error, and run again",
    ),
    Outcome.DROWNED: (
        "rounding may be as large as the gradient itself",
        "run it in float32, or from weights that are further from an optimum",
    ),
    Outcome.NOT_FINITE: ("its gradient was never finite", "run more steps, or mend the overflow"),
    Outcome.DROPPED: ("the script removed its gradient before each update", _MORE_STEPS),
    Outcome.ZERO: ("its true gradient was zero at every update, which proves nothing", _MORE_STEPS),
    Outcome.UNUSED: ("no loss depended on it", _MORE_STEPS + "; freeze it if it is never used"),
}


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
    losses: Mapping[int, Sequence[tuple[int, float, Site]]]
    """For each round, the ranks and values of its losses."""
    matches_reference: bool = False


class _Account:
    """What the updates have shown of one parameter."""

    def __init__(self) -> None:
        self.outcomes: set[Outcome] = set()
        self.doubt: Doubt | None = None
        self.code: str | None = None
        self.distance: float | None = None
        self.order: tuple[int, int] = (1, 0)
        self.site: Site = None

    def verdict(self, name: str, otherwise: Doubt | None) -> ParameterVerdict:
        if self.code is not None:
            return ParameterVerdict(name, Standing.WRONG, code=self.code, distance=self.distance)
        if Outcome.RIGHT in self.outcomes and self.doubt is None:
            return ParameterVerdict(name, Standing.VERIFIED, distance=self.distance)
        words = next((text for key, text in _UNINFORMATIVE.items() if key in self.outcomes), None)
        unread = (
            "no forward that was followed reads it, or a plain copy of it",
            "if it is a master copy, run at least two steps",
        )
        doubt = self.doubt or (words is None and otherwise) or Doubt(*(words or unread), self.site)
        return ParameterVerdict(name, Standing.UNKNOWN, doubt)


class Concluder:
    def __init__(self, job: TapedJob, show: Callable[[str], None]) -> None:
        self._job, self._show = job, show
        self._accounts: dict[str, _Account] = defaultdict(_Account)
        self._causes: dict[object, Cause] = {}
        self._blamed: set[Copies] = set()
        self._averaged: set[Copies] = set()
        self._apart: set[Copies] = set()
        self._merged: set[Copies] = set()
        self._hints: dict[object, Diagnostic] = {}
        self._multiples: list[tuple[float, int, int]] = []
        self._scaled_by: set[bool] = set()
        self._intakes: list[tuple[int, dict[int, batches.Intake]]] = []
        self._losses: dict[int, list[tuple[int, float, Site]]] = {}
        self._precision = 0.0

    def conclude(self) -> Conclusion:
        job = self._job
        for number in range(job.rounds.aligned):
            self._show(f"the true gradient of update {number + 1} of {job.rounds.aligned}")
            for update in job.rounds.joint_updates(number):
                self._take(judge_update(job, update))
        otherwise = self._account_for_the_rest()
        accusations = [
            Accusation(diagnostic_for(job, cause), names_in(job, cause))
            for cause in self._causes.values()
        ]
        accusations += self._side_by_side()
        for diagnostic, names in accusations:
            for name in names:
                if name in self._accounts:
                    self._accounts[name].code = self._accounts[name].code or diagnostic.code
        ordered = sorted(self._accounts.items(), key=lambda item: item[1].order)
        verdict = Verdict(
            tuple(each.verdict(name, otherwise) for name, each in ordered), job.world_size
        )
        diagnostics = [
            *(each.diagnostic for each in accusations),
            *batches.sameness(job, self._intakes),
            *batches.unequal_divisors(self._intakes),
            *self._hints.values(),
        ]
        return Conclusion(
            diagnostics,
            verdict,
            job.rounds.aligned,
            None if self._causes and not verdict.count(Standing.VERIFIED) else self._multiple(),
            self._precision,
            self._intakes,
            self._losses,
        )

    def _take(self, judgement: Judgement) -> None:
        job, truth, number = self._job, judgement.truth, judgement.update.number
        rank_of = job.schedule.rank_of
        self._intakes.append((number, batches.intakes_of(job, truth, number)))
        values = ((b, root.value) for b, root in reversed(truth.losses) if root.value)
        self._losses.setdefault(
            number,
            [
                (
                    rank_of[b],
                    abs(x.load().item()) if x.dtype.is_complex else x.load().item(),
                    b.site,
                )
                for b, x in values
            ],
        )
        for cause in causes_in(job, judgement):
            self._take_cause(cause)
        for each in judgement.comparisons:
            self._take_comparison(judgement, each)
        for end in truth.own_gradients:
            self._hints.setdefault(
                end.name,
                finding(
                    Code.OWN_GRADIENT,
                    f"the backward of `{end.name}` is not the derivative of its forward, and "
                    "is taken as meant",
                    end.site,
                    [
                        "that is so of a straight-through estimator, a gradient reversal or "
                        "an added loss"
                    ],
                    "if it should be the derivative, test it with torch.autograd.gradcheck",
                ),
            )
        if judgement.multiple is not None and any(
            c.outcome is Outcome.RIGHT for c in judgement.comparisons
        ):
            per_rank = Counter(rank_of[backward] for backward, _ in truth.losses)
            self._multiples.append((judgement.multiple, len(per_rank), len(truth.losses)))
            self._scaled_by.update(
                each.is_clipping for _, each in judgement.scalings if each.factor != 1
            )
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
        number = cause.judgement.update.number
        for ailment in list(cause.ailments):
            comparisons = ailment.comparisons
            is_own_share = ailment.symptom is Symptom.UNSUMMED or comparisons[0].fit.size == 1
            copies = comparisons[0].copies
            if is_own_share and len(comparisons) == len(copies.members):
                if copies not in self._averaged:
                    averaging = replicas.later_average(self._job, copies, number)
                    if averaging is None:
                        continue
                    self._averaged.add(copies)
                    message = (
                        "each rank follows its own gradient, and the weights are averaged here"
                    )
                    self._hints.setdefault(
                        Symptom.UNSUMMED, finding(Code.OWN_GRADIENT, message, averaging.site)
                    )
                cause.ailments.remove(ailment)
                for each in comparisons:
                    each.outcome = Outcome.RIGHT

    def _take_comparison(self, judgement: Judgement, comparison: Comparison) -> None:
        job, piece, truth = self._job, comparison.piece, judgement.truth
        name, outcome = job.name_of_piece(piece), comparison.outcome
        account = self._accounts[name]
        account.outcomes.add(outcome)
        account.site = account.site or piece.update.site
        if piece.weight in truth.last_use and account.order == (1, 0):
            stage = job.copies.role_of[piece.weight].stage
            account.order = (
                -stage,
                -sum(
                    at < truth.last_use[piece.weight]
                    for w, at in truth.last_use.items()
                    if w.rank == piece.weight.rank
                ),
            )
        if outcome in (Outcome.RIGHT, Outcome.WRONG) and judgement.multiple and comparison.scaling:
            fit = comparison.merged_fit if comparison.is_merged else comparison.fit
            assert fit is not None
            distance = fit.distance(judgement.multiple * comparison.scaling)
            if math.isfinite(distance) and (
                outcome is Outcome.WRONG or distance <= max(comparison.rounding, 1e-3)
            ):
                account.distance = max(account.distance or 0.0, distance)
        if outcome is Outcome.RIGHT:
            (self._merged if comparison.is_merged else self._apart).add(comparison.copies)
            self._precision = max(self._precision, comparison.rounding)
        elif outcome is Outcome.BEHIND_GAP:
            marks = (
                mark for each in comparison.copies.members for mark in truth.marks.get(each, ())
            )
            gap = min(
                (each for each in marks if isinstance(each, Gap)), key=lambda each: each.reason
            )
            remedy = (
                "for this run, use PyTorch's own ops there, or wrap the kernel alone in a Function"
            )
            account.doubt = account.doubt or Doubt(gap.reason, remedy, gap.site)
        elif outcome is Outcome.UNEXPLAINED:
            reason = "it is given a gradient that comes from no loss that was followed"
            account.doubt = account.doubt or Doubt(
                reason, "compute its gradient with backward()", account.site
            )
        if comparison.is_edited:
            site = piece.held.edited_at
            self._hints.setdefault(
                site,
                finding(
                    Code.OWN_GRADIENT,
                    f"the gradient of {listed([name])} is the true one until it is changed "
                    "here, which is taken as meant",
                    site,
                ),
            )

    def _account_for_the_rest(self) -> Doubt | None:
        """Give an account to all that is trained. The result is why some were not judged."""
        job, rounds = self._job, self._job.rounds
        mapped: set[object] = set()
        unmapped: dict[WeightId, tuple[Site, bool]] = {}
        for number in range(rounds.made):
            for update in rounds.updates_in(number):
                for held in update.held:
                    own = WeightId(job.schedule.rank_of[update], held.weight)
                    if pieces := job.pieces.of(update, held):
                        mapped.add(job.copies.role_of[own])
                        for piece in pieces:
                            self._accounts[job.name_of_piece(piece)].site = update.site
                    elif held.region.numel:
                        has_gradient = held.gradient and held.gradient.load().any()
                        unmapped[own] = (
                            update.site,
                            bool(has_gradient) or unmapped.get(own, (0, False))[1],
                        )
        for weight, (site, has_gradient) in unmapped.items():
            if job.copies.role_of[weight] not in mapped:
                account = self._accounts[job.name_of(weight)]
                account.site = site
                if not has_gradient:
                    account.outcomes.add(Outcome.UNUSED)
        stopped = next((each for _, each in job.entries(Interruption)), None)
        if stopped is not None:
            if not self._accounts:
                for weight in job.copies.read:
                    if job.weights[weight].is_parameter:
                        self._accounts[job.name_of(weight)].site = stopped.site
            return Doubt(stopped.reason, stopped.remedy, stopped.site)
        if rounds.aligned < rounds.made:
            reason = f"the ranks do not make update {rounds.aligned + 1} together"
            return Doubt(
                reason, "make every rank take each step", rounds.updates_in(rounds.aligned)[0].site
            )
        return None

    def _side_by_side(self) -> Iterator[Accusation]:
        job = self._job
        unequal = [*replicas.skipped_update(job), *replicas.unequal_settings(job)]
        yield from unequal
        if not unequal and not self._causes:
            yield from replicas.partings(job, self._blamed | self._averaged)
        yield from replicas.equal_starts(job, self._apart - self._merged - self._blamed)
        read = {
            (rank, origin)
            for _, own in self._intakes
            for rank in own
            for origin in own[rank].origins
        }
        yield from replicas.state_that_parts(job, batches.replica_pairs(job), read)

    def _multiple(self) -> str | None:
        if not self._multiples:
            return None
        words = list(dict.fromkeys(_in_words(*each) for each in self._multiples))
        means = [multiple * ranks for multiple, ranks, _ in self._multiples]
        text = words[0]
        if len(words) > 1:
            text = (
                f"between {min(means):.4g} and {max(means):.4g} times the gradient of the mean of "
                "the ranks' losses"
            )
        taken_out = " and ".join(
            "clipping" if each else "loss scaling" for each in sorted(self._scaled_by)
        )
        return f"{text}, apart from {taken_out}" if taken_out else text


def _in_words(multiple: float, ranks: int, losses: int) -> str:
    def is_one(value: float) -> bool:
        return abs(value - 1) < 5e-3

    whose = "the ranks' losses" if ranks > 1 else "the losses"
    if is_one(multiple * ranks):
        return (
            f"the gradient of the mean of {whose}"
            if ranks > 1
            else "the gradient of the loss"
            if losses == 1
            else "the gradient of the sum of the microbatches' losses"
        )
    if is_one(multiple):
        return f"the gradient of the sum of {whose}"
    if is_one(multiple * losses):
        return "the gradient of the mean of all the microbatches' losses"
    return f"{multiple * ranks:.4g} times the gradient of the mean of {whose}"
