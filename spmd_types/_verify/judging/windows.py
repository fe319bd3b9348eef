"""Losses whose gradients reach no update, or one more than they seem to be for."""

from __future__ import annotations

from ..._core.diagnostics.codes import Code
from ..._core.diagnostics.diagnostic import Diagnostic
from ..._core.diagnostics.verdict import listed
from ..tape import Site
from .gradients import Judgement, Outcome
from .job import TapedJob
from .messages import finding


class Windows:
    def __init__(self, job: TapedJob) -> None:
        self._job = job
        self._discards: dict[int, Diagnostic] = {}
        self._leaks: dict[Site, Diagnostic] = {}

    def findings(self) -> list[Diagnostic]:
        """A warm-up, or a bad batch that is skipped, discards gradients too, but not every time."""
        is_habit = len(self._discards) == self._job.rounds.aligned > 1
        return [*([self._discards[0]] if is_habit else []), *self._leaks.values()]

    def enter(self, judgement: Judgement) -> None:
        right = [each.piece for each in judgement.comparisons if each.outcome is Outcome.RIGHT]
        if judgement.wrong or not right:
            return
        job, rank, passes = self._job, right[0].rank, judgement.passes
        pieces, number = [each for each in right if each.rank == rank], judgement.update.number
        own = [each for each in job.rounds.of_rank[rank][number].backwards if each.accumulates]
        counted = [each for each in own if passes.get(each)]
        if not counted:
            return
        first, names = counted[0], listed(map(job.name_of_piece, pieces))
        held = {each.held.weight for each in pieces}
        dropped = [each for each in own[: own.index(first)] if each.site == first.site]
        is_all_cleared = first.cleared >= held and not first.holding
        if dropped and is_all_cleared and not any(each.was_read for each in dropped):
            self._discards[number] = finding(
                Code.DISCARDED_GRADIENT,
                f"the gradients of {len(dropped)} of {len(dropped) + len(counted)} backward passes "
                "are cleared before any update receives them",
                first.site,
                [f"so the updates of {names} learn nothing from those microbatches"],
                "clear the gradients once for each update, not before each microbatch",
            )
        sites = {each.site for each in own}
        on_rank = (each for each in passes if passes[each] and job.schedule.rank_of[each] == rank)
        other = next((each for each in on_rank if each.site not in sites), None)
        if other is not None and number > 1 and first.holding >= held:
            self._leaks[other.site] = finding(
                Code.OWN_GRADIENT,
                f"the update of {names} also receives the gradient of this loss, which is taken "
                "as meant",
                other.site,
                ["another optimizer has already stepped on it, as a GAN's generator does"],
                f"if it is not meant, clear those gradients just before the backward at "
                f"{first.site}",
            )
