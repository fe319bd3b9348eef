"""Comparing what one update receives, on all ranks, with the true gradient."""

from __future__ import annotations

import enum
import functools
import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Final, NamedTuple

import torch
from torch import Tensor

from ..rewinding.rewind import Gap, Truth, WeightId
from ..tape import BackwardEntry, Held, ScalingEntry
from ..values import Stored
from .copies import Copies
from .job import TapedJob
from .pieces import Piece, Received
from .rounds import JointUpdate, Passes

TOLERANCE: Final = 1e-3
"""Of a gradient's norm. Rounding in float32 is usually a thousandth of this."""
_SAME_DIRECTION: Final = 0.05
_CHUNK: Final = 1 << 22


class Fit(NamedTuple):
    """The inner products of a received gradient `g` and a true one `t`."""

    gg: float
    gt: float
    tt: float
    size: int

    @property
    def factor(self) -> float:
        return self.gt / self.tt if self.tt else 0.0

    def gap(self, multiple: float) -> float:
        return math.sqrt(max(self.gg - 2 * multiple * self.gt + multiple**2 * self.tt, 0.0))

    def distance(self, multiple: float) -> float:
        size = abs(multiple) * math.sqrt(self.tt)
        return self.gap(multiple) / size if size else math.inf if self.gg else 0.0

    @property
    def has_direction(self) -> bool:
        return bool(self.tt and self.gg) and self.distance(self.factor) < _SAME_DIRECTION


class Outcome(enum.Enum):
    RIGHT = enum.auto()
    WRONG = enum.auto()
    ZERO = enum.auto()
    """It is right, but that proves nothing."""
    UNUSED = enum.auto()
    UNEXPLAINED = enum.auto()
    """It has a gradient, though no loss that we followed reads it."""
    BEHIND_GAP = enum.auto()
    NOT_FINITE = enum.auto()
    DROPPED = enum.auto()
    TOO_LATE = enum.auto()
    DROWNED = enum.auto()
    """Rounding may be as large as a fault."""


@dataclass(eq=False)
class Comparison:
    piece: Piece
    copies: Copies
    fit: Fit
    scaling: float
    """What clipping and unscaling have multiplied it by."""
    outcome: Outcome = Outcome.WRONG
    merged_fit: Fit | None = None
    """If those that start with equal values are copies after all."""
    is_merged: bool = False
    is_edited: bool = False
    rounding: float = 0.0
    """Its distance from the true gradient, if it takes rounding to explain that."""

    @property
    def best_fit(self) -> Fit:
        prefers_merged = self.is_merged or not self.fit.has_direction
        return self.merged_fit if self.merged_fit and prefers_merged else self.fit


@dataclass
class Judgement:
    """Of one update. Each gradient should be `multiple` times the true one, then scaled."""

    update: JointUpdate
    passes: Passes
    truth: Truth
    comparisons: list[Comparison] = field(default_factory=list)
    multiple: float | None = None
    unmapped: list[tuple[int, Held]] = field(default_factory=list)
    """Held tensors that no forward reads, nor a copy of."""
    scalings: list[tuple[int, ScalingEntry]] = field(default_factory=list)
    clips_unequally: ScalingEntry | None = None

    @property
    def wrong(self) -> list[Comparison]:
        return [each for each in self.comparisons if each.outcome is Outcome.WRONG]


def judge_update(job: TapedJob, update: JointUpdate) -> Judgement:
    """By the first reading of the script under which nothing is wrong, or else the likeliest."""
    first = lossless = None
    for passes in update.readings:
        for by_forward in (False, True):
            judgement = _Judge(job, update, passes, by_forward).judgement
            if not judgement.truth.losses:
                lossless = lossless or judgement
                break
            if not judgement.wrong and (first is None or _proves_as_much(judgement, first)):
                return judgement
            first = first or judgement
            if not judgement.truth.own_gradients:
                break
    chosen = first or lossless
    assert chosen is not None
    return chosen


def _proves_as_much(other: Judgement, first: Judgement) -> bool:
    pairs = zip(first.comparisons, other.comparisons, strict=True)
    return all(b.outcome is Outcome.RIGHT for a, b in pairs if a.outcome is Outcome.WRONG)


def summed(truth: Truth, members: Iterable[WeightId], piece: Piece) -> Tensor | None:
    parts = [truth.gradients[each][piece.there] for each in members if each in truth.gradients]
    return functools.reduce(torch.add, parts) if parts else None


def fit_of(received: Received, piece: Piece, true: Tensor | None) -> Fit:
    given = received.values[piece.here]
    if received.used is not None:
        used = received.used[piece.here]
        given, true = given[used], None if true is None else true[used]
    gg = gt = tt = 0.0
    for start in range(0, len(given), _CHUNK):
        g = given[start : start + _CHUNK].double()
        gg += float(g @ g)
        if true is not None:
            t = true[start : start + _CHUNK].double()
            gt, tt = gt + float(g @ t), tt + float(t @ t)
    return Fit(gg, gt, tt, len(given))


class _Judge:
    def __init__(
        self, job: TapedJob, update: JointUpdate, passes: Passes, by_forward: bool
    ) -> None:
        self._job, self._by_forward = job, by_forward
        self._truth = job.truth(passes, by_forward=by_forward)
        judgement = self.judgement = Judgement(update, passes, self._truth)
        self._find_scalings()
        self._compare()
        self._multiple = judgement.multiple = self._common_multiple()
        for each in judgement.comparisons:
            each.outcome = self._outcome(each)
        self._excuse_edits()
        if judgement.wrong and self._multiple is not None:
            self._bound_rounding(self._multiple)
        if judgement.clips_unequally:
            for each in judgement.comparisons:
                if each.outcome is Outcome.RIGHT and self._is_scaled(each.piece):
                    each.outcome = Outcome.WRONG

    def _find_scalings(self) -> None:
        job, judgement = self._job, self.judgement
        number, number_of = judgement.update.number, job.rounds.number_of
        for rank, entry in job.entries(ScalingEntry):
            own = job.rounds.of_rank[rank][number : number + 1]
            last = job.schedule.position[(own[0].backwards or own[0].updates)[-1]] if own else None
            if last is not None and number_of[entry] in (number, number + 1):
                at = job.schedule.position.get(entry, -1)
                if last < at < job.schedule.position[own[0].updates[-1]]:
                    judgement.scalings.append((rank, entry))
        self._scalings: dict[tuple[int, int], list[ScalingEntry]] = defaultdict(list)
        factors: dict[object, dict[int, set[float]]] = defaultdict(lambda: defaultdict(set))
        for rank, entry in judgement.scalings:
            self._scalings[rank, entry.region.storage].append(entry)
            factors[entry.site][rank].add(entry.factor)
        for entry in {(r, e.site, e.factor): e for r, e in judgement.scalings}.values():
            # A rank that finds nothing to clip may skip the multiplication.
            used = (factors[entry.site].get(rank, {1.0}) for rank in self._ranks_sharing(entry))
            if not all(_has_close(entry.factor, each) for each in used):
                judgement.clips_unequally = entry
                return

    def _ranks_sharing(self, entry: ScalingEntry) -> Iterable[int]:
        """Those that should scale alike: all that have a gradient for this update."""
        rank_of = self._job.schedule.rank_of
        updates = self.judgement.update.updates
        holding = {
            rank_of[u] for u in updates if any(h.gradient and h.gradient.numel for h in u.held)
        }
        stages = self._job.copies.stages
        at_site = {rank for rank, each in self.judgement.scalings if each.site == entry.site}
        return {
            r for r in holding if r in at_site or stages.get(r, 0) == stages.get(rank_of[entry], 0)
        }

    def _scalings_of(self, piece: Piece) -> list[ScalingEntry]:
        region = piece.held.gradient_region
        if region is None:
            return []
        if piece.here != slice(None) and region.end - region.offset == region.numel:
            start = region.offset + piece.here.start
            region = region._replace(shape=(1,), strides=(1,), offset=start)
        position = self._job.schedule.position
        found = self._scalings.get((piece.rank, region.storage), ())
        before = (each for each in found if position[each] < position[piece.update])
        return [each for each in before if each.region.overlaps(region)]

    def _is_scaled(self, piece: Piece) -> bool:
        unequal = self.judgement.clips_unequally
        return unequal is not None and any(e.site == unequal.site for e in self._scalings_of(piece))

    def _compare(self) -> None:
        job, judgement = self._job, self.judgement
        pieces: list[Piece] = []
        for update in judgement.update.updates:
            for held in update.held:
                own = job.pieces.of(update, held)
                pieces += own
                if not own and held.region.numel:
                    judgement.unmapped.append((job.schedule.rank_of[update], held))
        received: tuple[Held, Received] | None = None
        for piece in job.pieces.updated(pieces):
            copies = job.copies.of[piece.weight]
            if received is None or received[0] is not piece.held:
                received = piece.held, job.pieces.received(piece)
            scaling = math.prod(each.factor for each in self._scalings_of(piece))
            fit = fit_of(received[1], piece, summed(self._truth, copies.members, piece))
            comparison = Comparison(piece, copies, fit, scaling)
            if copies.twins and not copies.is_certain:
                true = summed(self._truth, _with_twins(copies), piece)
                comparison.merged_fit = fit_of(received[1], piece, true)
            if fit.size:
                judgement.comparisons.append(comparison)

    def _common_multiple(self) -> float | None:
        """The one that most weights get. Copies count double, and so does a natural multiple."""
        votes: dict[object, tuple[float, float]] = {}
        last_use = self._truth.last_use
        fitting = [c for c in self.judgement.comparisons if c.best_fit.has_direction and c.scaling]
        fitting = [each for each in fitting if each.fit.size > 1] or fitting
        nearest = max(fitting, key=lambda each: last_use.get(each.piece.weight, 0), default=None)
        for each in fitting:
            weight = 1 + (len(each.copies.members) > 1) + (each is nearest)
            role = self._job.copies.role_of[each.piece.weight]
            if role not in votes or each is nearest:
                votes[role] = each.best_fit.factor / each.scaling, weight
        if not votes:
            return None
        spread = max(
            2 * TOLERANCE, *(each.best_fit.distance(each.best_fit.factor) for each in fitting)
        )
        ranks = {self._job.schedule.rank_of[backward] for backward, _ in self._truth.losses}

        def agreeing(factor: float) -> list[tuple[float, float]]:
            return [v for v in votes.values() if abs(v[0] - factor) <= spread * abs(factor)]

        def support(factor: float) -> float:
            is_mean, is_sum = (math.isclose(factor * n, 1, rel_tol=spread) for n in (len(ranks), 1))
            return sum(weight for _, weight in agreeing(factor)) + max(3 * is_mean, 1.5 * is_sum)

        best = max({round(f, 12): f for f, _ in votes.values()}.values(), key=support)
        return statistics.median(factor for factor, _ in agreeing(best))

    def _is_right(self, comparison: Comparison, fit: Fit | None, slack: float = 0.0) -> bool:
        if fit is None or self._multiple is None:
            return False
        multiple = self._multiple * comparison.scaling
        return fit.gap(multiple) <= abs(multiple) * (TOLERANCE * math.sqrt(fit.tt) + slack)

    def _outcome(self, comparison: Comparison) -> Outcome:
        fit, piece, truth = comparison.fit, comparison.piece, self._truth
        members = comparison.copies.members
        if self._is_right(comparison, comparison.merged_fit) and not fit.tt and fit.gg:
            comparison.is_merged = True
            return Outcome.RIGHT
        if not math.isfinite(fit.tt):
            marks = (mark for each in members for mark in truth.marks.get(each, ()))
            is_gap = any(isinstance(each, Gap) for each in marks)
            return Outcome.BEHIND_GAP if is_gap else Outcome.NOT_FINITE
        if not math.isfinite(fit.gg * comparison.scaling):
            return Outcome.NOT_FINITE
        if not (truth.losses and any(each in truth.gradients for each in members)):
            is_stale = any(piece.held.weight in e.holding for e in self._first_passes(piece.rank))
            if fit.gg:
                return Outcome.WRONG if is_stale and truth.losses else Outcome.UNEXPLAINED
            return Outcome.UNUSED
        if not fit.tt and not fit.gg:
            return Outcome.ZERO
        if piece.held.was_dropped and not all(each.was_dropped for each in piece.update.held):
            return Outcome.DROPPED
        if self._is_right(comparison, fit):
            return Outcome.RIGHT
        comparison.is_merged = self._is_right(comparison, comparison.merged_fit)
        return Outcome.RIGHT if comparison.is_merged else Outcome.WRONG

    def _first_passes(self, rank: int) -> Sequence[BackwardEntry]:
        rank_of, passes = self._job.schedule.rank_of, self.judgement.passes
        return [each for each, counts in passes.items() if counts and rank_of[each] == rank][:1]

    def _excuse_edits(self) -> None:
        wrong = self.judgement.wrong
        edited = [each for each in wrong if each.piece.held.unedited]
        if edited and len(edited) * 2 > sum(
            c.outcome is Outcome.RIGHT for c in self.judgement.comparisons
        ):
            # An edit of every gradient leaves no multiple to be found among the results.
            before = [each.fit for each in edited]
            for each in edited:
                each.fit = self._fit_with(each, each.piece.held.unedited)
            self._multiple = self.judgement.multiple = self._common_multiple()
            for each, fit in zip(edited, before, strict=True):
                each.fit = fit
        for each in edited:
            self._fits_before_edit(each)

    def _fit_with(self, comparison: Comparison, stored: Stored | None) -> Fit:
        piece = comparison.piece
        true = summed(self._truth, comparison.copies.members, piece)
        return fit_of(self._job.pieces.received(piece, stored), piece, true)

    def _fits_before_edit(self, comparison: Comparison) -> None:
        """Clamping, masking or adding noise to a true gradient is the script's own business."""
        fit = self._fit_with(comparison, comparison.piece.held.unedited)
        for scaling in (comparison.scaling, 1.0):
            if self._is_right(Comparison(comparison.piece, comparison.copies, fit, scaling), fit):
                comparison.outcome, comparison.is_edited = Outcome.RIGHT, True
                comparison.fit, comparison.scaling = fit, scaling
                return

    def _bound_rounding(self, multiple: float) -> None:
        """A gradient may be all rounding, as that of a bias before a softmax or a norm is."""
        judgement, truth = self.judgement, self._truth
        rounded = self._job.truth(judgement.passes, by_forward=self._by_forward, rounds=True)
        fits = (each.fit for each in judgement.comparisons if math.isfinite(each.fit.tt))
        largest = max(math.sqrt(each.tt / each.size) for each in fits)
        for each in judgement.wrong:
            for fit, members in (
                (each.fit, each.copies.members),
                (each.merged_fit, _with_twins(each.copies)),
            ):
                error = _rounding_error(truth, rounded, members, each.piece)
                if fit is None or not math.isfinite(error):
                    continue
                # With few elements, one sample of the error says little of the next.
                root_size = math.sqrt(fit.size)
                slack = error * (3 + 12 / root_size) + 1e-8 * largest * root_size
                if not self._is_right(each, fit, slack):
                    continue
                is_zero_on_paper = math.sqrt(fit.tt) < slack < 1e-3 * largest * root_size
                each.is_merged = fit is not each.fit
                each.rounding = 0.0 if is_zero_on_paper else fit.distance(multiple * each.scaling)
                is_close = each.rounding <= _SAME_DIRECTION
                each.outcome = Outcome.RIGHT if is_close else Outcome.DROWNED
                break


def _with_twins(copies: Copies) -> list[WeightId]:
    return [member for each in (copies, *copies.twins) for member in each.members]


def _rounding_error(
    exact: Truth, rounded: Truth, members: Iterable[WeightId], piece: Piece
) -> float:
    known = [each for each in members if each in exact.gradients and each in rounded.gradients]
    gaps = (exact.gradients[w][piece.there] - rounded.gradients[w][piece.there] for w in known)
    return math.hypot(*(float(each.norm()) for each in gaps))


def _has_close(factor: float, others: Iterable[float]) -> bool:
    return not math.isfinite(factor) or any(
        math.isclose(factor, x, rel_tol=TOLERANCE) for x in others
    )
