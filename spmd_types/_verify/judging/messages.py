"""Wording the cause of a wrong gradient, with advice that fits what was seen."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Sequence
from typing import Final, NamedTuple

from ..._core.diagnostics.codes import Code
from ..._core.diagnostics.diagnostic import Diagnostic
from ..._core.diagnostics.verdict import listed
from ..._core.distributed_calls import REDUCING
from ..._launch.failures import format_ranks
from ..tape import CollectiveEntry, DrawEntry, FunctionEnd, OpEntry, Site
from .blame import Ailment, Cause, Symptom, shards_meeting_one_input
from .gradients import TOLERANCE
from .job import TapedJob
from .teams import Teams

AS_COPIES: Final = (
    "if they are meant to be copies, put them inside DDP or FSDP,\n"
    "or else broadcast them and average their gradients"
)


class Explanation(NamedTuple):
    notes: Sequence[str]
    help: str
    site: Site = None


def finding(
    code: Code, message: str, site: Site, notes: Iterable[str] = (), help: str | None = None
) -> Diagnostic:
    return Diagnostic(code.id, code.severity, message, site, tuple(notes), help)


def numbers(values: Iterable[float]) -> str:
    shown = list(dict.fromkeys(f"{each:.4g}" for each in values))
    shown = shown if len(shown) <= 4 else [*shown[:3], "more"]
    return " and ".join(filter(None, [", ".join(shown[:-1]), shown[-1]]))


def names_in(job: TapedJob, cause: Cause) -> list[str]:
    pieces = (each.piece for ailment in cause.ailments for each in ailment.comparisons)
    return list(dict.fromkeys([*map(job.name_of_piece, pieces), *cause.more_names]))


def diagnostic_for(job: TapedJob, cause: Cause) -> Diagnostic:
    first, names = cause.ailments[0], names_in(job, cause)
    piece = first.comparisons[0].piece
    may_be_copy = cause.symptom is Symptom.OVERSUMMED and not job.copies.is_sharded(piece.weight)
    if may_be_copy and (unequal := _unequal_start(job, cause, names)):
        return unequal
    explained = _by_culprit(job, cause) or _BY_SYMPTOM[cause.symptom](job, cause)
    what = "no gradient" if cause.symptom is Symptom.MISSING else "a wrong gradient"
    who = "the update" if piece.update.optimizer is None else "the optimizer"
    notes = [_measured(job, cause, names), *explained.notes]
    if number := cause.judgement.update.number:
        notes.append(f"this first shows at update {number + 1}")
    return finding(
        Code.WRONG_GRADIENT,
        f"{who} receives {what} for {listed(names)}",
        explained.site or piece.update.site,
        filter(None, notes),
        explained.help,
    )


def _measured(job: TapedJob, cause: Cause, names: Sequence[str]) -> str:
    first = cause.ailments[0]
    comparisons = [each for each in first.comparisons if each.fit.tt]
    if not comparisons or cause.symptom is Symptom.MISSING:
        return ""
    ranks = format_ranks(sorted({each.piece.rank for each in comparisons}))
    subject = "it" if len(names) == 1 else f"`{names[0]}`, the first in backward,"
    multiple = cause.judgement.multiple
    apart = max(each.fit.distance(each.fit.factor) for each in comparisons)
    is_chance = cause.symptom is Symptom.OTHER and apart > TOLERANCE
    if multiple and all(each.fit.has_direction for each in comparisons) and not is_chance:
        scaled = cause.symptom is not Symptom.CLIPPED
        factors = [c.fit.factor / multiple / ((scaled and c.scaling) or 1) for c in comparisons]
        is_mean_right = abs(statistics.fmean(factors) - 1) < 1e-2 and len(factors) > 1
        return (
            f"on {ranks}, {subject} gets {numbers(factors)} times the true gradient"
            f"{'; their mean is right' * is_mean_right}"
        )
    size = f"{apart:.1%} away from" if apart < 1 else "nothing like"
    return f"on {ranks}, {subject} gets a gradient that is {size} any multiple of the true one"


def _by_culprit(job: TapedJob, cause: Cause) -> Explanation | None:
    culprit = cause.culprit
    if isinstance(culprit, CollectiveEntry):
        form = f"torch.distributed.nn.functional.{culprit.kind}"
        advice = f"use a differentiable form, such as {form}"
        if culprit.kind in REDUCING:
            advice += ", if the ranks go on to compute\ndifferent things from the result"
        note = f"the loss depends on it through this `{culprit.kind}`, which autograd does not see"
        return Explanation(
            [note], f"{advice};\nif no gradient is meant to flow, detach its input", culprit.site
        )
    if isinstance(culprit, FunctionEnd):
        return _by_function(job, cause, culprit)
    if isinstance(culprit, OpEntry):
        shards = shards_meeting_one_input(job, culprit)
        ranks = format_ranks(sorted({each.rank for each in shards}))
        note = (
            f"here {ranks} apply their shards of `{job.name_of(shards[0])}` to one input, "
            "so each has only a share of that input's gradient"
        )
        advice = (
            f"pass the input through a Function that returns it as it is, and whose backward\n"
            f"all-reduces the gradient over {ranks}"
        )
        return Explanation([note], advice, culprit.site)
    return None


def _by_function(job: TapedJob, cause: Cause, end: FunctionEnd) -> Explanation:
    backwards = job.functions.backwards_of(end)
    site = next((each.site for each in backwards if each.site), end.site)
    communicates = any(each.communicates for each in backwards)
    notes = [f"every parameter behind `{end.name}`, applied at {end.site}, has a wrong gradient"]
    if not (end.communicates or communicates):
        ranks = format_ranks(cause.ailments[0].comparisons[0].copies.ranks)
        notes.append("its backward passes on this rank's share of the gradient, and sums nothing")
        advice = (
            f"all-reduce the gradient in `{end.name}.backward`, over the ranks that share its input"
        )
        return Explanation(notes, advice + f" (among {ranks})", site)
    factor = cause.ailments[0].factor
    if cause.symptom is Symptom.SCALED and communicates and factor > 1:
        advice = (
            f"if every rank gets the whole gradient of its output already, `{end.name}.backward`\n"
            "must not sum it; if each gets a share, check the group and any division"
        )
    elif communicates:
        advice = (
            f"make `{end.name}.backward` the adjoint of its forward: check its group, its "
            "reduction\n(a sum, not a mean) and which part each rank keeps"
        )
    else:
        notes.append("its forward makes a collective, and its backward makes none")
        advice = (
            "if the ranks should compute the same from its output, look for batches that differ,\n"
            "a sum that forward lacks, or a later layer whose input's gradient is not summed;\n"
            f"if they use it differently, `{end.name}.backward` must sum or gather their gradients"
        )
    return Explanation(notes, advice, site)


def _missing(job: TapedJob, cause: Cause) -> Explanation:
    if cause.ailments[0].comparisons[0].piece.held.was_dropped:
        return Explanation(
            ["backward left a gradient, which was cleared before the step"],
            "clear gradients after the step or before backward, not between the two",
        )
    return Explanation(
        ["the loss depends on it, but its gradient is None or zero"],
        "look for a backward that returns None for it, or for gradients that are cleared "
        "or not\ncopied to what the optimizer holds",
    )


def _stale(job: TapedJob, cause: Cause) -> Explanation:
    return Explanation(
        ["it still held the last update's gradient when backward began"],
        "clear the gradients after each update, with optimizer.zero_grad()",
    )


def _unsummed(job: TapedJob, cause: Cause) -> Explanation:
    first = cause.ailments[0]
    comparison = first.comparisons[0]
    members, ranks = comparison.copies.members, format_ranks(comparison.copies.ranks)
    share = (
        "only their own share"
        if len(first.summed_over) == 1
        else f"a sum over {format_ranks(first.summed_over)} alone"
    )
    notes = [f"its copies on {ranks} get {share}, so they would drift apart"]
    names = list(dict.fromkeys(map(job.name_of, members)))
    if len({job.copies.role_of[each].stage for each in members}) > 1:
        notes.append(f"{listed(names)} are tied across pipeline stages")
        return Explanation(
            notes, "all-reduce the tied weight's gradient over those stages, before the step"
        )
    weight, surroundings = job.weights[comparison.piece.weight], job.surroundings
    how = _reduction(cause, first)
    lacking = set(comparison.copies.ranks) - set(first.summed_over)
    if len(first.summed_over) == 1 and lacking & set(weight.ddp_over):
        notes.append("it is inside DistributedDataParallel, which did not reduce it")
        advice = (
            "call the wrapper and not its `.module`, make the last backward outside no_sync(),\n"
            "and do not move, convert or unfreeze the model once it is wrapped"
        )
        if lacking - set(weight.ddp_over):
            advice += f";\nit also needs a sum over {_ranks_left(job, first, weight.ddp_over)}"
        return Explanation(notes, advice)
    if (
        any(len(group) > 1 and set(group) - set(first.summed_over) for group in weight.copied_over)
        and weight.is_dtensor
    ):
        notes.append(
            "it is a DTensor that is replicated there, and its gradient is taken to be too"
        )
        advice = (
            "where it is used through to_local(), pass "
            f"grad_placements=[Partial({how.placement})];\n"
            f"or {how.verb} its gradient before the step"
        )
        return Explanation(notes, advice)
    wrapper = _wrapper_to_join(job, cause, lacking)
    if wrapper and len(first.summed_over) == 1:
        made = f"it was made at {weight.made_at}, and " if weight.made_at else "it "
        title = "DistributedDataParallel" if wrapper == "DDP" else "what FSDP shards"
        notes.append(f"{made}is outside {title}")
        if "accelerate" in surroundings.libraries and "transformers" not in surroundings.libraries:
            into = "make it a parameter of the model before accelerator.prepare()"
        elif wrapper == "FSDP":
            into = "call fully_shard, or FSDP, on a module that holds it, such as the root"
        elif weight.model and not any(
            each.ddp_over for each in job.weights.values() if each.model == weight.model
        ):
            into = "wrap its model in DistributedDataParallel too"
        else:
            into = "make it a parameter of the model before that is wrapped"
        return Explanation(notes, f"{into},\nor {how.verb} its gradient before the step")
    if weight.ddp_over:
        notes.append(
            f"DistributedDataParallel reduces it over {format_ranks(weight.ddp_over)} only"
        )
    left = _ranks_left(job, first, first.summed_over)
    return Explanation(notes, f"{how.verb} its gradient over {left} before the step")


def _wrapper_to_join(job: TapedJob, cause: Cause, lacking: set[int]) -> str | None:
    """The one that it is outside of, and that would make the sum with the `lacking` ranks."""
    piece = cause.ailments[0].comparisons[0].piece
    if job.weights[piece.weight].ddp_over:
        return None
    own = (each for weight, each in job.weights.items() if weight.rank == piece.rank)
    if any(lacking.issubset(each.ddp_over) for each in own):
        return "DDP"
    pieces = (each.piece for each in cause.judgement.comparisons)
    sharded = {x.weight for x in pieces if x.held.region.numel < job.copies.start(x.weight).numel}
    is_outside = sharded and piece.weight not in sharded
    return "FSDP" if is_outside and "FSDP" in job.surroundings.wrappers else None


def _ranks_left(job: TapedJob, ailment: Ailment, done: Sequence[int]) -> str:
    """The group whose sum, with that over `done`, joins all the copies."""
    comparison = ailment.comparisons[0]
    ranks = comparison.copies.ranks
    if len(done) == 1:
        return format_ranks(ranks)
    for group in job.groups:
        is_across = len(set(group) & set(done)) == 1 and len(group) * len(done) == len(ranks)
        if is_across and set(group) <= set(ranks):
            return f"{format_ranks(group)} (and each group like it)"
    return f"the rest of {format_ranks(ranks)}"


class _Reduction(NamedTuple):
    verb: str
    placement: str


def _reduction(cause: Cause, ailment: Ailment) -> _Reduction:
    """Whether a sum or a mean of what the copies get has the multiple that the others get."""
    multiple = cause.judgement.multiple
    comparisons = ailment.comparisons
    count = len(comparisons[0].copies.ranks) / max(len(ailment.summed_over), 1)
    # Only if the ranks that are left to join hold the same part can their shares be compared.
    are_side_by_side = len(comparisons) >= count * len({str(x.piece.there) for x in comparisons})
    along = sum(each.fit.gt / (each.scaling or 1) for each in comparisons)
    mean = along / (sum(each.fit.tt for each in comparisons) or 1)
    if multiple and are_side_by_side and abs(mean * count - multiple) < abs(mean - multiple):
        return _Reduction("sum", "")
    return _Reduction("average", '"avg"')


def _out_of_step(job: TapedJob, cause: Cause) -> Explanation:
    assert isinstance(cause.culprit, DrawEntry)
    return Explanation(
        ["ranks that read the same batch, and hold copies of it, draw different masks here"],
        "seed the generator alike on ranks that compute the same activations",
        cause.culprit.site,
    )


def _oversummed(job: TapedJob, cause: Cause) -> Explanation:
    ranks = format_ranks(cause.ailments[0].summed_over)
    advice = "reduce its gradient only over ranks that hold the same values"
    if job.weights[cause.ailments[0].comparisons[0].piece.weight].ddp_over:
        advice += ": give DDP that group,\nor keep the parameter out of it"
    return Explanation(
        [f"{ranks} hold different shards of it, whose gradients are added together"], advice
    )


def _starts_unequal(job: TapedJob, ailment: Ailment) -> bool:
    weight, copies = ailment.comparisons[0].piece.weight, job.copies
    return not all(copies.start_equal(weight, x) for x in copies.peers(weight, ailment.summed_over))


def _unequal_start(job: TapedJob, cause: Cause, names: Sequence[str]) -> Diagnostic | None:
    first = next((each for each in cause.ailments if _starts_unequal(job, each)), None)
    if first is None:
        return None
    piece, ranks = first.comparisons[0].piece, format_ranks(first.summed_over)
    made_at = job.weights[piece.weight].made_at
    return finding(
        Code.UNEQUAL_START,
        f"the gradients of {listed(names)} are combined over {ranks}, where the weights differ",
        piece.update.site,
        [
            f"`{job.name_of_piece(piece)}` differs between those ranks from the start"
            + f"; it was made at {made_at}" * bool(made_at)
        ],
        "if they are meant to be copies, build the model under one seed, or broadcast its "
        "weights;\n"
        "if they are shards or experts, leave them out of that reduction",
    )


def _scaled(job: TapedJob, cause: Cause) -> Explanation:
    factor = cause.ailments[0].factor
    reached = cause.judgement.truth.reached
    teams = Teams(job, (each.ranks for each in reached if isinstance(each, CollectiveEntry)))
    if teams.each_have_their_own(job.copies.role_of[cause.ailments[0].comparisons[0].piece.weight]):
        return Explanation(
            ["its values differ between ranks from the start, and nothing reduces its gradient"],
            f"{AS_COPIES};\n"
            f"if each rank is meant to have its own, divide its gradient by {factor:.4g}",
        )
    sizes = {len(group) for group in job.groups}
    notes = ["that is relative to the multiple that the other parameters get"]
    for size in sizes - {1}:
        if abs(factor / size - 1) < 1e-2:
            notes.append(
                f"{size} is the size of a group: a sum where the others have a mean, or a sum "
                "made twice"
            )
        elif abs(factor * size - 1) < 1e-2:
            notes.append(
                f"{size} is the size of a group: a mean where the others have a sum, or a sum "
                "left out"
            )
    return Explanation(
        notes,
        f"remove that factor where it arises, or divide its gradient by {factor:.4g} before "
        "the step",
    )


def _clipped(job: TapedJob, cause: Cause) -> Explanation:
    entry, judgement = cause.judgement.clips_unequally, cause.judgement
    assert entry is not None
    factors = numbers(each.factor for _, each in judgement.scalings if each.site == entry.site)
    if not entry.is_clipping:
        note = f"the ranks unscale their gradients by different factors, {factors}"
        return Explanation(
            [note],
            "keep one loss scale: use ShardedGradScaler, or reduce before unscale_",
            entry.site,
        )
    notes = [f"the ranks clip by different factors, {factors}: each goes by a norm of its own"]
    fits = (each.fit for ailment in cause.ailments for each in ailment.comparisons)
    if any(each.tt and each.distance(each.factor) > 10 * TOLERANCE for each in fits):
        advice = (
            "reduce the gradients first, and clip afterwards; if clipping already comes last,\n"
            "look for a reduction that is missing, as after a last backward under no_sync()"
        )
        return Explanation(notes, advice, entry.site)
    advice = (
        "all-reduce the squared norms of the shards, counting each copy once, and clip by the total"
    )
    if "FSDP" in job.surroundings.wrappers and not any(w.is_dtensor for w in job.weights.values()):
        advice = (
            "call the wrapper's own model.clip_grad_norm_(), which sums the norm over the shards"
        )
    return Explanation(notes, advice, entry.site)


def _likely_slip(job: TapedJob, cause: Cause) -> Explanation | None:
    comparisons = cause.ailments[0].comparisons
    if len(comparisons) > 1 and all(c.fit.distance(c.fit.factor) < TOLERANCE for c in comparisons):
        return Explanation(
            ["after the reduction, each rank scales it by a number of its own"],
            "scale it alike on every rank: all-reduce a count of tokens before dividing by it",
        )
    for ailment in cause.ailments:
        pieces = [each.piece for each in ailment.comparisons]
        lacking = {each.rank for each in pieces if each.held.gradient is None}
        if lacking and len(lacking) < len(pieces):
            name = job.name_of_piece(pieces[0])
            return Explanation(
                [f"`{name}` has no gradient on {format_ranks(lacking)}, but has one elsewhere"],
                "reduce the same gradients on every rank, with zeros for those that are None;\n"
                "or make every rank take the same branches",
            )
    return None


def _other(job: TapedJob, cause: Cause) -> Explanation:
    comparisons = cause.ailments[0].comparisons
    held = comparisons[0].piece.held
    if held.edited_at:
        return Explanation(
            [f"its gradient was changed at {held.edited_at}, and was not the true one before that"],
            "reduce gradients before anything that is not linear is done to them",
        )
    if likely := _likely_slip(job, cause):
        return likely
    wrong = {each.copies for each in cause.judgement.wrong}
    right = [
        c for c in cause.judgement.comparisons if c.fit.has_direction and c.copies not in wrong
    ]
    notes = []
    last_use = cause.judgement.truth.last_use
    here = last_use.get(comparisons[0].piece.weight, 0)
    later = [
        c
        for c in right
        if c.piece.rank == comparisons[0].piece.rank and last_use.get(c.piece.weight, 0) > here
    ]
    if later:
        nearest = min(later, key=lambda each: last_use[each.piece.weight])
        notes.append(f"the gradient is still right at `{job.name_of_piece(nearest.piece)}`")
    if len({job.copies.role_of[each].stage for each in comparisons[0].copies.members}) > 1:
        names = listed(map(job.name_of, comparisons[0].copies.members))
        notes.append(f"{names} are tied across pipeline stages")
        return Explanation(
            notes,
            "add the stages' gradients while each rank has them whole, before they are scattered",
        )
    advice = (
        "look at what lies between the loss and the update: hooks, a recomputation that differs\n"
        "from the forward, and the group, order and offsets of each reduction"
    )
    if job.backwards_after(comparisons[0].piece.rank, cause.judgement.update.number) > 1:
        advice += ";\na sum over the ranks after each microbatch counts the earlier ones again"
    return Explanation(notes, advice)


_BY_SYMPTOM = {
    Symptom.MISSING: _missing,
    Symptom.STALE: _stale,
    Symptom.UNSUMMED: _unsummed,
    Symptom.OVERSUMMED: _oversummed,
    Symptom.SCALED: _scaled,
    Symptom.CLIPPED: _clipped,
    Symptom.OUT_OF_STEP: _out_of_step,
    Symptom.OTHER: _other,
}
