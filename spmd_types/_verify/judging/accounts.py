"""What the updates have shown of each trained parameter, and so how it stands."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Final

from ..._core.diagnostics.verdict import Doubt, ParameterVerdict, Standing, Verdict
from ..rewinding.rewind import Gap, Truth, WeightId
from ..tape import Interruption, Site
from .gradients import TOLERANCE, Comparison, Judgement, Outcome
from .job import TapedJob

_MORE_STEPS: Final = "run more steps, with --steps, or data that reaches it"
_UNINFORMATIVE: Final[Mapping[Outcome, Doubt]] = {
    Outcome.TOO_LATE: Doubt(
        "its gradient could not be judged before others had gone wrong",
        "mend the error, and run again",
    ),
    Outcome.DROWNED: Doubt(
        "its gradient is a sum that nearly cancels, so that rounding is a large part of it",
        "have the script compute in float32, or run more steps, with a shorter warm-up",
    ),
    Outcome.NOT_FINITE: Doubt(
        "its gradient was never finite", "run more steps, or mend the overflow"
    ),
    Outcome.DROPPED: Doubt("the script removed its gradient before each update", _MORE_STEPS),
    Outcome.ZERO: Doubt(
        "its true gradient was zero at every update, which proves nothing", _MORE_STEPS
    ),
    Outcome.UNUSED: Doubt(
        "no loss depended on it", f"{_MORE_STEPS}; freeze it if it is never used"
    ),
}
_NOT_READ: Final = "no forward that was followed reads it, or a plain copy of it"
_UNREAD_YET: Final = Doubt(_NOT_READ, "if it is a master copy, run at least two steps")
_UNREAD: Final = Doubt(
    _NOT_READ, "if it is a master copy, see that it is copied to the model after each step"
)
_HAND_MADE: Final = Doubt(
    "the script works out its gradient by a rule of its own, so no loss says what it should be",
    "if that is meant, as for DiLoCo's outer optimizer, test the rule separately;\n"
    "if not, compute the gradient with backward()",
)
_UNEXPLAINED: Final = Doubt(
    "it is given a gradient that comes from no loss that was followed",
    "compute its gradient with backward()",
)
_AROUND_GAP: Final = (
    "for this run, use PyTorch's own ops there, or wrap the kernel alone in a Function"
)
_NEVER_USED: Final = (1, 0)


@dataclass
class _Account:
    outcomes: set[Outcome] = field(default_factory=set)
    doubt: Doubt | None = None
    """One that no other update can lift."""
    code: str | None = None
    distance: float | None = None
    rounding: float = math.inf
    """At the update that shows it best."""
    order: tuple[int, int] = _NEVER_USED
    site: Site = None
    unjudged: Doubt = _UNREAD
    """Why no update of it was compared, if none was."""

    def verdict(self, name: str, unjudged: Doubt | None) -> ParameterVerdict:
        if self.code is not None:
            return ParameterVerdict(name, Standing.WRONG, code=self.code, distance=self.distance)
        if Outcome.RIGHT in self.outcomes and self.doubt is None:
            return ParameterVerdict(name, Standing.VERIFIED, distance=self.distance)
        seen = (doubt for outcome, doubt in _UNINFORMATIVE.items() if outcome in self.outcomes)
        doubt = self.doubt or next(seen, None) or unjudged or self.unjudged
        located = doubt._replace(location=doubt.location or self.site)
        return ParameterVerdict(name, Standing.UNKNOWN, located)


class Accounts:
    def __init__(self, job: TapedJob) -> None:
        self._job = job
        self._of: dict[str, _Account] = defaultdict(_Account)

    def enter(self, judgement: Judgement) -> None:
        places = _places_in_backward(judgement.truth)
        for comparison in judgement.comparisons:
            piece = comparison.piece
            account = self._of[self._job.name_of_piece(piece)]
            account.outcomes.add(comparison.outcome)
            account.site = account.site or piece.update.site
            if piece.weight in places and account.order == _NEVER_USED:
                account.order = -self._job.copies.role_of[piece.weight].stage, places[piece.weight]
            if (distance := _distance(judgement, comparison)) is not None:
                account.distance = max(account.distance or 0.0, distance)
            if comparison.outcome is Outcome.RIGHT:
                account.rounding = min(account.rounding, comparison.rounding)
            account.doubt = account.doubt or _doubt(judgement.truth, comparison)

    def open_the_rest(self) -> None:
        """All that is trained gets an account, though no update of it was judged."""
        job, rounds = self._job, self._job.rounds
        mapped: set[object] = set()
        unmapped: dict[WeightId, Site] = {}
        with_gradient: dict[WeightId, Doubt] = {}
        unread = _UNREAD if rounds.made > 1 else _UNREAD_YET
        for update in (each for n in range(rounds.made) for each in rounds.updates_in(n)):
            for held in update.held:
                own = WeightId(job.schedule.rank_of[update], held.weight)
                if pieces := job.pieces.of(update, held):
                    mapped.add(job.copies.role_of[own])
                    for piece in pieces:
                        self._of[job.name_of_piece(piece)].site = update.site
                elif held.region.numel:
                    unmapped[own] = update.site
                    if held.gradient and held.gradient.load().any():
                        with_gradient[own] = unread if held.is_from_backward else _HAND_MADE
        for weight, site in unmapped.items():
            if job.copies.role_of[weight] not in mapped:
                account = self._of[job.name_of(weight)]
                account.site, account.unjudged = site, with_gradient.get(weight, unread)
                if weight not in with_gradient:
                    account.outcomes.add(Outcome.UNUSED)

    def doubt_all(self, doubt: Doubt) -> None:
        """Faults such as a gradient that is never cleared show only at a later update."""
        for weight, entry in () if self._of else self._job.weights.items():
            name = self._job.name_of(weight) if weight in self._job.copies.of else entry.name
            if entry.is_parameter:
                self._of[name or f"parameter #{entry.number}"].site = doubt.location
        for account in self._of.values():
            account.doubt = account.doubt or doubt

    def doubt(self, names: Iterable[str], doubt: Doubt) -> None:
        for account in filter(None, map(self._of.get, names)):
            account.doubt = account.doubt or doubt

    def precision(self) -> float:
        return max((x.rounding for x in self._of.values() if x.rounding < math.inf), default=0.0)

    def accuse(self, names: Iterable[str], code: str) -> None:
        for account in filter(None, map(self._of.get, names)):
            account.code = account.code or code

    def verdict(self) -> Verdict:
        rounds, unjudged = self._job.rounds, None
        if rounds.aligned < rounds.made:
            unjudged = Doubt(
                f"the ranks do not make update {rounds.aligned + 1} together",
                "make every rank take each step",
                rounds.updates_in(rounds.aligned)[0].site,
            )
        ordered = sorted(self._of.items(), key=lambda item: item[1].order)
        parameters = tuple(each.verdict(name, unjudged) for name, each in ordered)
        return Verdict(parameters, self._job.world_size)


def interruption_of(job: TapedJob) -> Doubt | None:
    stopped = next((each for _, each in job.entries(Interruption)), None)
    if stopped is None:
        return None
    if not (judged := job.rounds.aligned):
        return Doubt(stopped.reason, stopped.remedy, stopped.site)
    remedy = f"{stopped.remedy}; or judge no further, with --steps {judged}"
    return Doubt(f"{stopped.reason}, after update {judged}", remedy, stopped.site)


def _places_in_backward(truth: Truth) -> dict[WeightId, int]:
    counts: dict[int, int] = defaultdict(int)
    places = {}
    for weight in sorted(truth.last_use, key=truth.last_use.__getitem__):
        counts[weight.rank] -= 1
        places[weight] = counts[weight.rank]
    return places


def _distance(judgement: Judgement, comparison: Comparison) -> float | None:
    is_judged = comparison.outcome in (Outcome.RIGHT, Outcome.WRONG)
    if not (is_judged and judgement.multiple and comparison.scaling):
        return None
    fit = (comparison.is_merged and comparison.merged_fit) or comparison.fit
    distance = fit.distance(judgement.multiple * comparison.scaling)
    # One that is zero on paper is right, though all rounding.
    is_noise = comparison.outcome is Outcome.RIGHT and distance > max(
        comparison.rounding, TOLERANCE
    )
    return distance if math.isfinite(distance) and not is_noise else None


def _doubt(truth: Truth, comparison: Comparison) -> Doubt | None:
    if comparison.outcome is Outcome.UNEXPLAINED:
        return _UNEXPLAINED
    if comparison.outcome is not Outcome.BEHIND_GAP:
        return None
    marks = (mark for each in comparison.copies.members for mark in truth.marks.get(each, ()))
    gap = min((each for each in marks if isinstance(each, Gap)), key=lambda each: each.reason)
    return Doubt(gap.reason, _AROUND_GAP, gap.site)
