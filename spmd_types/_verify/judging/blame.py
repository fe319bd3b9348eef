"""From the wrong gradients of one update to their causes, one finding for each."""

from __future__ import annotations

import enum
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..._core.distributed_calls import REDUCING
from ..rewinding.rewind import Gap, WeightId
from ..tape import CollectiveEntry, DrawEntry, Entry, FunctionEnd, OpEntry
from .copies import Copies
from .gradients import TOLERANCE, Comparison, Fit, Judgement, Outcome, fit_of, summed
from .job import TapedJob


class Symptom(enum.Enum):
    MISSING = enum.auto()
    STALE = enum.auto()
    UNSUMMED = enum.auto()
    """It is the sum over some of the copies only."""
    OVERSUMMED = enum.auto()
    """It is the sum over weights that are not copies."""
    SCALED = enum.auto()
    CLIPPED = enum.auto()
    OUT_OF_STEP = enum.auto()
    OTHER = enum.auto()


class Ailment(NamedTuple):
    symptom: Symptom
    comparisons: Sequence[Comparison]
    """Those of one set of copies."""
    summed_over: tuple[int, ...] = ()
    factor: float = 1.0
    """Relative to the common multiple."""
    is_loose: bool = False
    """Whether the symptom explains the gradient only roughly."""


@dataclass
class Cause:
    judgement: Judgement
    ailments: list[Ailment]
    """In the order of backward."""
    culprit: Entry | None = None
    """A Function, a raw collective or a layer, behind which every gradient is wrong."""
    more_names: list[str] = field(default_factory=list)
    """Those that have the same symptom at later updates."""

    @property
    def symptom(self) -> Symptom:
        return self.ailments[0].symptom

    @property
    def key(self) -> object:
        place = getattr(self.culprit, "site", None)
        return place or (self.symptom, round(self.ailments[0].factor, 2))


def causes_in(job: TapedJob, judgement: Judgement) -> list[Cause]:
    by_copies: dict[Copies, list[Comparison]] = defaultdict(list)
    for each in judgement.comparisons:
        by_copies[each.copies].append(each)
    last_use = judgement.truth.last_use

    def order(copies: Copies) -> tuple[int, int]:
        used = [each for each in copies.members if each in last_use]
        first = min(used, default=copies.members[0])
        return first.rank - job.world_size * job.copies.stage_of(copies), -last_use.get(first, 0)

    ailments = [
        _examine(job, judgement, by_copies[copies])
        for copies in sorted({each.copies for each in judgement.wrong}, key=order)
    ]
    if any(each.symptom is Symptom.STALE for each in ailments):
        # One that is the same at every step piles up into a multiple of itself.
        for alike in by_copies.values():
            if all(x.outcome is Outcome.RIGHT and _was_held(job, judgement, x) for x in alike):
                ailments.append(Ailment(Symptom.STALE, alike))
                for each in alike:
                    each.outcome = Outcome.WRONG
    if judgement.clips_unequally and ailments:
        # The norms differ because the gradients do.
        if unsummed := [x for x in ailments if x.symptom is Symptom.UNSUMMED and not x.is_loose]:
            rest = [each for each in ailments if all(each is not x for x in unsummed)]
            return [Cause(judgement, unsummed + rest)]
        return [Cause(judgement, [each._replace(symptom=Symptom.CLIPPED) for each in ailments])]
    if ailments and (draw := _mask_out_of_step(job, judgement, ailments[0])):
        return [Cause(judgement, [x._replace(symptom=Symptom.OUT_OF_STEP) for x in ailments], draw)]
    if any(x.symptom is Symptom.OTHER and x.comparisons[0].fit.size > 1 for x in ailments):
        # A small gradient, such as a bias's, is often near some symptom by chance.
        ailments = [Ailment(Symptom.OTHER, x.comparisons) if x.is_loose else x for x in ailments]
    causes = []
    for culprit, behind in _culprits(job, judgement, ailments):
        own = [each for each in ailments if each.comparisons[0].copies in behind]
        if own:
            causes.append(Cause(judgement, own, culprit))
            ailments = [each for each in ailments if each.comparisons[0].copies not in behind]
    by_key: dict[object, Cause] = {}
    for ailment in ailments:
        cause = Cause(judgement, [])
        # A scalar has no direction to go by, and what has no symptom may follow from another.
        is_vague = ailment.symptom is Symptom.OTHER or ailment.comparisons[0].fit.size == 1
        cause.ailments.append(ailment)
        known = by_key.get(cause.key) or (
            is_vague and next(iter([*by_key.values(), *causes]), None)
        )
        if known:
            known.ailments.append(ailment)
        else:
            by_key[cause.key] = cause
    return causes + list(by_key.values())


def _was_held(job: TapedJob, judgement: Judgement, comparison: Comparison) -> bool:
    """Whether it had a gradient already when the first backward of this update began."""
    piece, counted = comparison.piece, (each for each, counts in judgement.passes.items() if counts)
    opening = next((each for each in counted if job.schedule.rank_of[each] == piece.rank), None)
    return opening is not None and piece.held.weight in opening.holding


def _examine(job: TapedJob, judgement: Judgement, comparisons: Sequence[Comparison]) -> Ailment:
    wrong = [each for each in comparisons if each.outcome is Outcome.WRONG]
    if not any(each.fit.gg for each in wrong):
        return Ailment(Symptom.MISSING, comparisons)
    first = max(wrong, key=lambda each: (each.fit.size, -each.piece.rank))
    if judgement.update.number and _was_held(job, judgement, first):
        return Ailment(Symptom.STALE, comparisons)
    factors = [each.fit.factor / (each.scaling or 1) for each in comparisons if each.fit.tt]
    is_uniform = all(math.isclose(each, factors[0], rel_tol=10 * TOLERANCE) for each in factors)
    if factors and is_uniform and all(each.fit.has_direction for each in wrong):
        factor = factors[0] / (judgement.multiple or factors[0])
        # Copies with equal shares cannot tell a missing sum from a wrong scale.
        return Ailment(Symptom.SCALED, comparisons, factor=factor, is_loose=_is_loose(first.fit))
    members = first.copies.members
    same_role = job.copies.with_role[job.copies.role_of[first.piece.weight]]
    shape = job.copies.start(first.piece.weight).shape
    same_role = [each for each in same_role if job.copies.start(each).shape == shape]
    found, count = None, 0
    for group in ((first.piece.rank,), *job.groups):
        if first.piece.rank not in group:
            continue
        for symptom, among in ((Symptom.UNSUMMED, members), (Symptom.OVERSUMMED, same_role)):
            chosen = [each for each in among if each.rank in group]
            is_new = set(chosen) != set(members)
            is_new &= symptom is Symptom.UNSUMMED or not set(chosen) <= set(members)
            if is_new and (fit := _fit(job, judgement, first, chosen)).has_direction:
                ailment = Ailment(symptom, comparisons, group, is_loose=_is_loose(fit))
                # Where shares are equal, as behind shards that start so, a sum looks like one.
                is_wider = symptom is Symptom.UNSUMMED and len(chosen) > count
                if found is None or (is_wider and found.symptom is symptom and not _is_loose(fit)):
                    found, count = ailment, len(chosen)
    return found or Ailment(Symptom.OTHER, comparisons)


def _is_loose(fit: Fit) -> bool:
    return fit.distance(fit.factor) > TOLERANCE


def _mask_out_of_step(job: TapedJob, judgement: Judgement, first: Ailment) -> DrawEntry | None:
    """Dropout with different masks, on values that are equal."""
    rank_of, ranks = job.schedule.rank_of, first.comparisons[0].copies.ranks
    draws = {(rank, each.origin): each for rank, each in job.entries(DrawEntry)}
    masked: dict[object, DrawEntry] = {}
    for op in judgement.truth.reached:
        if (
            not isinstance(op, OpEntry)
            or not op.name.startswith("aten.mul")
            or rank_of[op] not in ranks
        ):
            continue
        for draw in filter(None, (draws.get((rank_of[op], each)) for each in op.origins)):
            other = masked.setdefault(
                (draw.site, *(x.value for x in op.operands if x.source)), draw
            )
            if (
                draw.op == "bernoulli"
                and rank_of[other] != rank_of[op]
                and other.value != draw.value
            ):
                return (
                    draw
                    if first.symptom in (Symptom.UNSUMMED, Symptom.OTHER)
                    and not _sums_elsewhere(judgement, ranks)
                    else None
                )
    return None


def _sums_elsewhere(judgement: Judgement, ranks: Sequence[int]) -> bool:
    """Whether other copies on these ranks are right, as if the masks were meant to differ."""
    right = (each for each in judgement.comparisons if each.outcome is Outcome.RIGHT)
    return any(each.copies.ranks == list(ranks) for each in right)


def _fit(job: TapedJob, judgement: Judgement, each: Comparison, members: Sequence[WeightId]) -> Fit:
    piece = each.piece
    return fit_of(job.pieces.received(piece), piece, summed(judgement.truth, members, piece))


def _culprits(
    job: TapedJob, judgement: Judgement, ailments: Sequence[Ailment]
) -> Iterator[tuple[Entry, set[Copies]]]:
    """The places behind which nothing is right. Those that explain most come first."""
    behind: dict[Entry, set[Copies]] = defaultdict(set)
    for weight, marks in judgement.truth.marks.items():
        for mark in marks:
            if not isinstance(mark, Gap) and weight in job.copies.of:
                behind[mark].add(job.copies.of[weight])
    right = {each.copies for each in judgement.comparisons if each.outcome is Outcome.RIGHT}
    ailing = {each.comparisons[0].copies: each for each in ailments}
    right -= ailing.keys()
    suspects = [mark for mark, own in behind.items() if own & ailing.keys() and not own & right]
    position, rank_of = job.schedule.position, job.schedule.rank_of

    def precedence(mark: Entry) -> tuple[int, ...]:
        """A layer is blamed for a missing sum only where no Function stands ready to make it."""
        explained, rank = len(behind[mark] & ailing.keys()), rank_of[mark]
        stage = job.copies.stages.get(rank, 0)
        return -explained, isinstance(mark, OpEntry), -stage, rank, -position[mark]

    for mark in sorted(suspects, key=precedence):
        own = [each for copies, each in ailing.items() if copies in behind[mark]]
        if isinstance(mark, OpEntry):  # A tied weight may come first, and lie on both sides.
            own.sort(key=lambda each: each.symptom is not Symptom.UNSUMMED)
        if _could_cause(job, judgement, mark, own[0], bool(right)):
            yield mark, behind[mark]


def _could_cause(
    job: TapedJob, judgement: Judgement, mark: Entry, first: Ailment, others_are_right: bool
) -> bool:
    if first.symptom in (Symptom.STALE, Symptom.OVERSUMMED):
        return False
    comparison = first.comparisons[0]
    if first.symptom is Symptom.UNSUMMED and not _work_alike(job, comparison.copies, first):
        return False  # It is the reduction over the batches that is missing.
    if isinstance(mark, CollectiveEntry):
        return len(mark.ranks) > 1 and (
            mark.kind not in REDUCING or first.symptom is not Symptom.MISSING
        )
    if isinstance(mark, FunctionEnd):
        communicates = any(each.communicates for each in job.functions.backwards_of(mark))
        if mark.communicates or communicates:
            return others_are_right or first.symptom is Symptom.OTHER
        return (
            bool(mark.aliases)
            and first.symptom in (Symptom.UNSUMMED, Symptom.SCALED)
            and _work_alike(job, comparison.copies, first)
        )
    assert isinstance(mark, OpEntry)
    return first.symptom is Symptom.UNSUMMED and bool(shards_meeting_one_input(job, mark))


def _work_alike(job: TapedJob, copies: Copies, ailment: Ailment) -> bool:
    """Whether some copies that were not summed are applied to the same values."""
    rank = ailment.comparisons[0].piece.rank
    inside = ailment.summed_over or (rank,)
    own = [job.copies.inputs_of(each) for each in copies.members if each.rank in inside]
    return any(job.copies.inputs_of(x) in own for x in copies.members if x.rank not in inside)


def shards_meeting_one_input(job: TapedJob, op: OpEntry) -> list[WeightId]:
    """The shards of this layer's weight, if they are all applied to the same input."""
    rank = job.schedule.rank_of[op]
    for operand in sorted(op.operands, key=lambda each: -len(each.value.shape)):
        weight = job.weight_read_by(rank, operand.source)
        if weight in job.copies.of:
            assert weight is not None
            peers = job.copies.with_role[job.copies.role_of[weight]]
            alike = [x for x in peers if job.copies.inputs_of(x) == job.copies.inputs_of(weight)]
            if len({job.copies.of[each] for each in alike}) > 1:
                return alike
    return []
