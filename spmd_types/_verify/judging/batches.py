"""Side by side: the data and the noise that should differ, and the divisors that should not."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Final, NamedTuple

from ..._core.diagnostics.codes import Code
from ..._core.diagnostics.diagnostic import Diagnostic
from ..._launch.failures import format_ranks
from ..rewinding.rewind import Truth, WeightId
from ..tape import CollectiveEntry, CopyEntry, DrawEntry, OpEntry, Operand, Site
from ..values import Stored
from .copies import Role
from .job import TapedJob
from .messages import finding, numbers

_MASKS: Final = ("bernoulli", "native_dropout")
_MEAN, _SUM = 1, 2
_FALLS_BEYOND_CHANCE: Final = 4


class Term(NamedTuple):
    """A sum over items, such as tokens, that is part of a loss."""

    site: Site
    weight: float = 1.0
    """Of each item."""
    divisor: float = 1.0
    """The counts that the weight has been divided by."""
    divided_at: Site = None


@dataclass
class Intake:
    """What one rank's losses were computed from, at one update."""

    data: list[Stored] = field(default_factory=list)
    """Operands that take no gradient, other than dropout's masks."""
    operands: list[Stored] = field(default_factory=list)
    labels: list[Stored] = field(default_factory=list)
    draws: list[DrawEntry] = field(default_factory=list)
    origins: set[int] = field(default_factory=set)
    joined_with: set[int] = field(default_factory=set)
    """The ranks whose activations its own meet."""
    terms: list[Term] = field(default_factory=list)
    site: Site = None


def intakes_of(job: TapedJob, truth: Truth, number: int) -> dict[int, Intake]:
    intakes: dict[int, Intake] = defaultdict(Intake)
    draws = {(rank, each.origin): each for rank, each in job.entries(DrawEntry)}
    for entry in reversed(truth.reached):
        rank = job.schedule.rank_of[entry]
        intake = intakes[rank]
        if isinstance(entry, CollectiveEntry):
            intake.joined_with.update(entry.ranks)
        elif isinstance(entry, OpEntry):
            own = [draws[rank, each] for each in sorted(entry.origins) if (rank, each) in draws]
            # A generator's forward may come before the discriminator's update.
            rounds = (number, job.rounds.number_of[entry] or number)
            recent = (each for each in own if job.rounds.number_of[each] in rounds)
            intake.draws += [each for each in recent if each not in intake.draws]
            intake.origins |= entry.origins
            intake.operands += [each.value for each in entry.operands]
            if entry.name.startswith("aten.nll_loss"):
                intake.labels.append(entry.args[1].value)
            data = [x.value for x in entry.operands if x.source is None and x.value.numel > 1]
            if data and not (
                entry.name.startswith("aten.mul") and any(d.op in _MASKS for d in own)
            ):
                intake.data += data
                intake.site = intake.site or entry.site
    for backward, root in truth.losses:
        rank = job.schedule.rank_of[backward]
        if root.source.region.numel == 1:
            intakes[rank].terms += _terms(job, rank, backward, root.source.region.storage)
    return intakes


def _terms(job: TapedJob, rank: int, backward: Any, loss: int) -> Iterator[Term]:
    """Back from a loss, through scalars that are only scaled and added."""
    waiting = {loss: Term(None)}
    for moment in reversed(job.schedule.moments[: job.schedule.position[backward]]):
        entry = moment.entry
        if not waiting:
            return
        if moment.rank != rank:
            continue
        if isinstance(entry, CopyEntry):
            for source, target in entry.pairs:
                if source.route is not None and target.storage in waiting:
                    waiting[source.region.storage] = waiting.pop(target.storage)
        elif (
            isinstance(entry, OpEntry) and entry.outputs[0] and entry.outputs[0].storage in waiting
        ):
            term = waiting.pop(entry.outputs[0].storage)
            flowing = [each.source.region for each in entry.operands if each.source]
            if all(each.numel == 1 for each in flowing):
                if scaled := _scaled(entry, term):
                    waiting.update(dict.fromkeys((each.storage for each in flowing), scaled))
            elif (count := _count(entry)) is not None and count:
                at = entry.site if count > 1 and not term.divided_at else term.divided_at
                yield Term(entry.site, term.weight / count, term.divisor * count, at)


def _scaled(op: OpEntry, term: Term) -> Term | None:
    family = op.name.split(".")[1].rstrip("_")
    if family in ("add", "sub", "neg", "sum", "mean"):
        return term
    constants = [x for x in op.args[:2] if not (isinstance(x, Operand) and x.source)]
    if family not in ("mul", "div") or len(constants) != 1:
        return None
    if family == "div" and constants[0] is not op.args[1]:
        return None
    number = constants[0].value.load().item() if isinstance(constants[0], Operand) else constants[0]
    if not isinstance(number, (int, float)) or not number or not math.isfinite(number):
        return None
    divisor = number if family == "div" else 1 / number
    if divisor > 0.5 and abs(divisor - round(divisor)) < 1e-4:
        return Term(None, term.weight / divisor, term.divisor * round(divisor), op.site)
    return term._replace(weight=term.weight / divisor)


def _count(op: OpEntry) -> float | None:
    """What a reduction to a scalar divides by. None if it is no sum and no mean."""
    name, first = op.name.split(".")[1], op.operands[0].value
    if name in ("sum", "mean"):
        return first.numel if name == "mean" else 1
    if name.startswith("nll_loss"):
        _, target, weights, reduction, ignored = op.args[:5]
        is_mean = reduction == _MEAN and weights is None
        return (
            int((target.value.load() != ignored).sum())
            if is_mean
            else 1
            if reduction == _SUM
            else None
        )
    if name.endswith("_loss") or name.startswith("binary_cross_entropy"):
        reductions = [each for each in op.args if type(each) is int]
        return first.numel if reductions[:1] in ([], [_MEAN]) else 1
    return None


def _pairs(job: TapedJob) -> Iterator[tuple[int, int, list[tuple[WeightId, WeightId]]]]:
    """Ranks of one stage that have weights of the same names, and those which are not copies."""
    copies = job.copies
    roles: dict[int, dict[Role, WeightId]] = defaultdict(dict)
    for weight in copies.read:
        if job.weights[weight].is_parameter:
            roles[weight.rank][copies.role_of[copies.of[weight].members[0]]] = weight
    for a, b in itertools.combinations(sorted(roles), 2):
        both = [(roles[a][role], roles[b][role]) for role in roles[a].keys() & roles[b].keys()]
        if both and copies.stages.get(a, 0) == copies.stages.get(b, 0):
            yield a, b, [(x, y) for x, y in both if copies.of[x] is not copies.of[y]]


def replica_pairs(job: TapedJob) -> list[tuple[int, int]]:
    """Ranks that hold copies of the same weights, and of no others."""
    return [(a, b) for a, b, own in _pairs(job) if not own]


def expert_pairs(job: TapedJob) -> list[tuple[int, int]]:
    """Ranks that differ only in weights that get other inputs, as a layer's shards do not."""
    inputs = job.copies.inputs_of
    return [
        (a, b) for a, b, own in _pairs(job) if own and all(inputs(x) != inputs(y) for x, y in own)
    ]


def sameness(
    job: TapedJob, history: Sequence[tuple[int, dict[int, Intake]]]
) -> Iterator[Diagnostic]:
    """`history` has the number of each round that was judged, and the ranks' intakes in it."""
    same_batch: list[tuple[int, int]] = []
    same_draws: dict[bool, tuple[set[int], dict[Site, DrawEntry]]] = {}
    for a, b in replica_pairs(job):
        both = [(n, own[a], own[b]) for n, own in history if a in own and b in own]
        are_joined = any(b in x.joined_with for _, x, _ in both)
        is_same = bool(both) and all(_read_the_same(x, y, b) for _, x, y in both)
        if is_same or (not are_joined and _have_the_same_labels([(x, y) for _, x, y in both])):
            same_batch.append((a, b))
        elif not are_joined:
            for draw in _drawn_alike([(x, y) for number, x, y in both if number]):
                ranks, draws = same_draws.setdefault(draw.op in _MASKS, (set(), {}))
                ranks.update((a, b))
                draws.setdefault(draw.site, draw)
    if same_batch:
        first = same_batch[0][0]
        ranks = {rank for pair in same_batch if first in pair for rank in pair}
        yield finding(
            Code.SAME_BATCH,
            f"{format_ranks(ranks)} hold the same weights and read the same data",
            next(own[first].site for _, own in history if first in own),
            [
                "so they repeat each other's work, and a missing reduction between them "
                "would not show"
            ],
            "give each its own part of the data: use a DistributedSampler, or add the "
            "data-parallel "
            "rank\nto the seed",
        )
    for is_mask, (ranks, draws) in same_draws.items():
        site, *others = draws
        yield finding(
            Code.SAME_MASKS if is_mask else Code.SAME_NOISE,
            f"{format_ranks(ranks)} draw the same "
            f"{'dropout masks' if is_mask else 'random numbers'} "
            "for different data",
            site,
            [f"and so they do at {each}" for each in others[:4]],
            "once the model is built, seed each rank's generator differently: "
            "torch.manual_seed(seed + dp_rank)",
        )


def _read_the_same(x: Intake, y: Intake, rank_of_y: int) -> bool:
    """Ranks that split one batch between them, as by sequence, start from the same data."""
    if rank_of_y in x.joined_with:
        return bool(x.data) and x.operands == y.operands
    return bool(x.data) and x.data == y.data


def _have_the_same_labels(pairs: Sequence[tuple[Intake, Intake]]) -> bool:
    """Each rank may augment the same samples differently. Fixed or sorted labels prove nothing."""
    labels = {each for x, _ in pairs for each in x.labels}
    if len(labels) < 2 or any(x.labels != y.labels for x, y in pairs):
        return False
    steps = [each.load().flatten().diff() for each in labels]
    falls = [fall for each in steps for fall in each[each < 0].tolist()]
    # Labels that count round and round, as in made-up data, always fall by the same amount.
    return len(falls) >= _FALLS_BEYOND_CHANCE and len(set(falls)) > 1


def _drawn_alike(pairs: Sequence[tuple[Intake, Intake]]) -> list[DrawEntry]:
    alike: dict[Site, DrawEntry] = {}
    differing: set[Site] = set()
    for x, y in pairs:
        theirs = {each.value for each in y.draws}
        for draw in x.draws:
            if draw.value not in theirs:
                differing.add(draw.site)
            elif draw.value.numel > 1:
                alike.setdefault(draw.site, draw)
    return [draw for site, draw in alike.items() if site not in differing]


def unequal_divisors(history: Sequence[tuple[int, dict[int, Intake]]]) -> Iterator[Diagnostic]:
    for number, intakes in history:
        by_shape: dict[tuple[Site, ...], dict[int, list[Term]]] = defaultdict(dict)
        for rank, intake in sorted(intakes.items()):
            by_shape[tuple(each.site for each in intake.terms)][rank] = intake.terms
        for by_rank in by_shape.values():
            for terms in zip(*by_rank.values(), strict=True):
                weights = [abs(each.weight) for each in terms]
                if len({each.divisor for each in terms}) > 1 and max(weights) > 1.00001 * min(
                    weights
                ):
                    ratio = max(weights) / min(weights)
                    yield finding(
                        Code.UNEQUAL_DIVISORS,
                        "each rank divides its loss by a count of its own",
                        terms[0].divided_at or terms[0].site,
                        [
                            f"at update {number + 1}, {format_ranks(by_rank)} divide by "
                            f"{numbers(each.divisor for each in terms)}",
                            f"so an item on one rank weighs {ratio:.3g} times as much as on "
                            "another",
                        ],
                        "sum the loss, and divide it by the count over all ranks; if gradients are "
                        "then averaged,\nmultiply it by the number of ranks too",
                    )
                    return
