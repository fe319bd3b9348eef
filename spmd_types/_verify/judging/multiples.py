"""Saying which multiple of the true gradient the updates receive."""

from __future__ import annotations

from typing import NamedTuple

from .gradients import Judgement, Outcome
from .job import TapedJob


class _Multiple(NamedTuple):
    factor: float
    """Of the gradient of the sum of all losses."""
    ranks: int
    losses: int

    def __str__(self) -> str:
        whose = "the ranks' losses" if self.ranks > 1 else "the losses"
        if _is_one(self.factor * self.ranks) and self.ranks > 1:
            return f"the gradient of the mean of {whose}"
        if _is_one(self.factor):
            return f"the gradient of {'the loss' if self.losses == 1 else f'the sum of {whose}'}"
        if _is_one(self.factor * self.losses):
            return "the gradient of the mean of all the microbatches' losses"
        return f"{self.factor * self.ranks:.4g} times the gradient of the mean of {whose}"


class Multiples:
    def __init__(self, job: TapedJob) -> None:
        self._job = job
        self._seen: list[_Multiple] = []
        self._taken_out: set[str] = set()

    def enter(self, judgement: Judgement) -> None:
        is_proven = any(each.outcome is Outcome.RIGHT for each in judgement.comparisons)
        if judgement.multiple is None or not is_proven:
            return
        ranks = [self._job.schedule.rank_of[backward] for backward, _ in judgement.truth.losses]
        self._seen.append(_Multiple(judgement.multiple, len(set(ranks)), len(ranks)))
        for _, each in judgement.scalings:
            if each.factor != 1:
                self._taken_out.add("clipping" if each.is_clipping else "loss scaling")

    def in_words(self) -> str | None:
        if not self._seen:
            return None
        text, *others = dict.fromkeys(map(str, self._seen))
        if others:
            means = [each.factor * each.ranks for each in self._seen]
            text = (
                f"between {min(means):.4g} and {max(means):.4g} times the gradient of the mean of "
                "the ranks' losses"
            )
        taken_out = " and ".join(sorted(self._taken_out, reverse=True))
        return f"{text}, apart from {taken_out}" if taken_out else text


def _is_one(value: float) -> bool:
    return abs(value - 1) < 5e-3
