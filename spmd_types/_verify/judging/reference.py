"""Comparing a job with the same script on one rank, which shows a wrong loss or a wrong scale."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Final, NamedTuple, cast

import torch
from torch import Tensor

from ..._core.diagnostics.codes import Code
from ..._core.diagnostics.verdict import listed
from ..rewinding.rewind import WeightId
from ..tape import DrawEntry, ModuleEntry, OpEntry, Site
from ..values import Stored
from .conclusion import Conclusion
from .gradients import TOLERANCE, Fit, fit_of
from .job import TapedJob
from .messages import finding, numbers
from .pieces import Piece, flat_real
from .replicas import Accusation, pieces_in

_SAME_WEIGHTS: Final = 1e-5


class Examined(NamedTuple):
    job: TapedJob
    conclusion: Conclusion


class _Place(NamedTuple):
    """Where a weight is in the reference's."""

    weight: WeightId
    dim: int = 0
    start: int | None = None


class NotComparable(Exception):
    """Its arguments are why, and what would make the runs comparable."""


def initial_weights(job: TapedJob) -> dict[str, list[Stored]]:
    """By name, each weight that is whole, or whose shards are declared, in the ranks' order."""
    found: dict[str, list[Stored]] = {}
    names = [
        role.name
        for role in job.copies.with_role
        if job.copies.read.intersection(job.copies.with_role[role])
    ]
    for role, members in job.copies.with_role.items():
        read = sorted(job.copies.read.intersection(members))
        if not read or role.model is None or role.name is None or names.count(role.name) > 1:
            continue
        firsts = {job.copies.of[each]: each for each in reversed(read)}.values()
        if len(firsts) == 1 or all(len(job.weights[each].sharded_over) == 1 for each in firsts):
            found[role.name] = [job.copies.start(each) for each in sorted(firsts)]
    return found


def compare_with_reference(parallel: Examined, alone: Examined) -> Accusation | None:
    job, rounds = parallel.job, min(parallel.conclusion.updates, alone.conclusion.updates)
    if not rounds:
        raise NotComparable(
            "on one rank the script made no update", "give it other --reference-args"
        )
    if any("batch_norm" in op.name and op.args[5:6] == [True] for _, op in job.entries(OpEntry)):
        raise NotComparable(
            "batch norm takes its statistics from each rank's own batch", "use SyncBatchNorm"
        )
    _require_same_input(parallel, alone, 0)
    places = _places(job, alone.job)
    for number in range(rounds):
        if found := _other_settings(job, alone.job, places, number):
            return found
    for number in range(rounds):
        try:
            _require_same_input(parallel, alone, number)
        except NotComparable:
            break
        if not all(_is_in_step(job, alone.job, w, place, number) for w, place in places.items()):
            break  # Rounding has grown, as it does under Adam.
        if found := _other_gradients(parallel, alone, places, number):
            return found
    return None


def _same_numbers(parts: Iterable[Sequence[Stored]], whole: Sequence[Stored], rtol: float) -> bool:
    """Whether the ranks have between them, in any layout, what one rank has. Some may be copies."""

    def ordered(values: Iterable[Stored]) -> Tensor:
        flat = [flat_real(each).double() for each in values]
        return torch.cat([*flat, torch.empty(0, dtype=torch.float64)]).sort().values

    by_rank = [tuple(each) for each in parts]
    wanted = ordered(whole)
    scale = float(wanted.nan_to_num(0, 0, 0).abs().max()) if len(wanted) else 0.0
    for own in (by_rank, list(dict.fromkeys(by_rank))):
        values = [value for each in own for value in each]
        if all(each.file for each in (*values, *whole)):
            found = ordered(values)
            if found.shape == wanted.shape and found.allclose(
                wanted, 0, rtol * scale, equal_nan=True
            ):
                return True
    return False


def _inputs(job: TapedJob, number: int) -> list[list[Stored]]:
    found: dict[int, list[Stored]] = defaultdict(list)
    for rank, entry in job.entries(ModuleEntry):
        if job.rounds.number_of[entry] == number and not job.copies.stages.get(rank):
            found[rank] += [each for each in entry.inputs if each.numel > 1]
    return list(found.values())


def _require_same_input(parallel: Examined, alone: Examined, number: int) -> None:
    ours, theirs = (
        next(own for n, own in x.conclusion.intakes if n == number) for x in (parallel, alone)
    )
    first = [each for rank, each in ours.items() if not parallel.job.copies.stages.get(rank)]
    inputs = [value for own in _inputs(alone.job, number) for value in own]
    single = theirs.get(0)
    drawn: dict[Site, list[Stored]] = defaultdict(list)
    for _, draw in alone.job.entries(DrawEntry):
        if alone.job.rounds.number_of[draw] == number:
            drawn[draw.site].append(draw.value)
    for site, op in {each.site: each.op for own in ours.values() for each in own.draws}.items():
        by_rank = ([each.value for each in own.draws if each.site == site] for own in ours.values())
        if not _same_numbers(by_rank, drawn[site], 0):
            advice = (
                "turn dropout off"
                if op == "bernoulli"
                else "draw for the whole batch, and slice it,"
            )
            raise NotComparable(
                f"the two runs draw other random numbers at {site}", f"{advice} for this run"
            )
    if inputs and _same_numbers(_inputs(parallel.job, number), inputs, _SAME_WEIGHTS):
        return
    if (
        single
        and single.data
        and _same_numbers((each.data[:1] for each in first), single.data[:1], _SAME_WEIGHTS)
    ):
        return
    raise NotComparable(
        "the two runs read other data",
        "have one rank read what the ranks read together: give it the whole batch size with "
        "--reference-args",
    )


def _places(job: TapedJob, alone: TapedJob) -> dict[WeightId, _Place]:
    """A shard is found in its whole by its values."""
    trained = {each.weight for n in range(job.rounds.aligned) for each in pieces_in(job, n)}
    wholes = list(
        {each.weight: 0 for n in range(alone.rounds.aligned) for each in pieces_in(alone, n)}
    )
    places: dict[WeightId, _Place] = {}
    for weight in sorted(trained):
        name, value = job.weights[weight].name or "", job.copies.start(weight)
        named = [w for w in wholes if f".{alone.weights[w].name}".endswith(f".{name}")]
        exact = [w for w in named if alone.weights[w].name == name]
        is_constant = job.copies.is_constant(weight)
        candidates = (
            (exact or named)
            if is_constant
            else [*named, *(w for w in wholes if alone.copies.start(w) == value)]
        )
        if is_constant and len(candidates) > 1:
            continue
        for whole in candidates:
            found = _find(
                value,
                alone.copies.start(whole),
                job.copies.shard_index(weight) if is_constant else None,
            )
            if found is not None:
                places[weight] = _Place(whole, *found)
                break
        else:
            if not is_constant:
                raise NotComparable(
                    f"`{job.name_of(weight)}` starts with other values on one rank",
                    "draw each weight whole, under one seed, and slice it",
                )
    return places


def _find(part: Stored, whole: Stored, index: int | None) -> tuple[int, int | None] | None:
    """The dim and the offset of a shard. One that is constant goes by its `index`."""
    if part == whole:
        return 0, None
    dims = [d for d, (a, b) in enumerate(zip(part.shape, whole.shape, strict=False)) if a != b]
    if len(part.shape) != len(whole.shape) or len(dims) != 1 or not part.shape[dims[0]]:
        return None
    dim, size, wanted, values = dims[0], part.shape[dims[0]], part.load(), whole.load()
    last = whole.shape[dim] - size
    starts = [*range(0, last, size), last] if index is None else [index * size]
    return next(
        ((dim, s) for s in starts if 0 <= s <= last and values.narrow(dim, s, size).equal(wanted)),
        None,
    )


def _cut(flat: Tensor, whole: Stored, place: _Place, part: Stored) -> Tensor:
    if place.start is None:
        return flat
    shaped = flat.view(*whole.shape, -1)
    return shaped.narrow(place.dim, place.start, part.shape[place.dim]).flatten()


def _is_in_step(
    job: TapedJob, alone: TapedJob, weight: WeightId, place: _Place, number: int
) -> bool:
    part, whole = (
        job.copies.values[weight].get(number),
        alone.copies.values[place.weight].get(number),
    )
    if part is None or whole is None:
        return True
    wanted = _cut(flat_real(whole), whole, place, part).double()
    return bool((flat_real(part) - wanted).norm() <= _SAME_WEIGHTS * wanted.norm())


def _other_settings(
    job: TapedJob, alone: TapedJob, places: Mapping[WeightId, _Place], number: int
) -> Accusation | None:
    """A rate that is scaled with the number of ranks is meant. One that runs ahead is not."""
    first, now = (
        {p.weight: p.held.settings.get("lr") for p in pieces_in(alone, n)} for n in (0, number)
    )
    starts = {p.weight: p.held.settings.get("lr") for p in pieces_in(job, 0)}
    for piece in pieces_in(job, number):
        whole = places[piece.weight].weight if piece.weight in places else piece.weight
        rates = (
            piece.held.settings.get("lr"),
            now.get(whole),
            starts.get(piece.weight),
            first.get(whole),
        )
        if piece.weight not in places or not all(isinstance(x, (int, float)) for x in rates):
            continue
        ours, theirs, our_start, their_start = cast("Sequence[float]", rates)
        # A warm-up starts from zero, which does not tell how the rate was scaled.
        size = job.world_size
        ratios = [our_start / their_start] if their_start else [1, size, math.sqrt(size)]
        if not any(math.isclose(ours, each * theirs, rel_tol=1e-6) for each in ratios):
            return Accusation(
                finding(
                    Code.DIFFERS_FROM_REFERENCE,
                    "the learning rate follows another schedule than it does on one rank",
                    piece.update.site,
                    [f"at update {number + 1}, `lr` is {ours:.4g}, and {theirs:.4g} on one rank"],
                    "step the scheduler once for each update, and count its length in updates",
                )
            )
    return None


def _received_whole(alone: TapedJob, pieces: Sequence[Piece]) -> Tensor:
    size = flat_real(alone.copies.start(pieces[0].weight)).numel()
    whole = torch.zeros(size, dtype=torch.float64)
    for piece in pieces:
        whole[piece.there] = alone.pieces.received(piece).values[piece.here].double()
    return whole


def _fits(
    job: TapedJob, alone: TapedJob, places: Mapping[WeightId, _Place], number: int
) -> Iterator[tuple[Piece, Fit]]:
    theirs: dict[WeightId, list[Piece]] = defaultdict(list)
    for piece in pieces_in(alone, number):
        theirs[piece.weight].append(piece)
    for piece in job.pieces.updated(pieces_in(job, number)):
        place = places.get(piece.weight)
        if place is not None and theirs[place.weight]:
            whole = _received_whole(alone, theirs[place.weight])
            shapes = alone.copies.start(place.weight), job.copies.start(piece.weight)
            wanted = _cut(whole, shapes[0], place, shapes[1])[piece.there]
            yield piece, fit_of(job.pieces.received(piece), piece, wanted)


def _other_gradients(
    parallel: Examined, alone: Examined, places: Mapping[WeightId, _Place], number: int
) -> Accusation | None:
    job = parallel.job
    fits = [
        (p, fit)
        for p, fit in _fits(job, alone.job, places, number)
        if fit.size and math.isfinite(fit.gg + fit.tt)
    ]
    largest = max((math.sqrt(fit.tt / fit.size) for _, fit in fits), default=0.0)
    tolerance = max(TOLERANCE, 2 * parallel.conclusion.precision)
    wrong = [
        (piece, fit)
        for piece, fit in fits
        if fit.gap(1) > tolerance * math.sqrt(fit.tt) + 1e-5 * largest * math.sqrt(fit.size)
    ]
    if not wrong:
        return None
    names = [job.name_of_piece(piece) for piece, _ in wrong]
    site = wrong[0][0].update.site
    factors = [fit.factor for _, fit in wrong]
    factor = statistics.median(factors)
    is_scale = all(
        fit.gap(factor) <= 10 * tolerance * abs(factor) * math.sqrt(fit.tt) for _, fit in wrong
    )
    if is_scale and factor:
        notes = [
            f"the optimizer receives {parallel.conclusion.multiple}",
            *_about_factor(job, factor),
        ]
        message = f"the gradient of {listed(names)} is {factor:.4g} times what it is on one rank"
        verb, by = ("divide", factor) if abs(factor) > 1 else ("multiply", 1 / factor)
        advice = f"{verb} the loss or the gradients by {by:.4g}"
        advice += ", unless the learning rate allows for it"
        if parallel.conclusion.multiple and "clipping" in parallel.conclusion.multiple:
            advice = (
                "check the norm by which it is clipped, in which a copy must count once;\n"
                f"or {advice}"
            )
        return Accusation(finding(Code.DIFFERS_FROM_REFERENCE, message, site, notes, advice), names)
    ours, theirs = (
        parallel.conclusion.losses.get(number, ()),
        alone.conclusion.losses.get(number, ()),
    )
    notes = [
        f"each gradient is true to the job's losses, but that of {listed(names)} differs on "
        "one rank"
    ]
    if ours and theirs:
        notes.append(
            f"the ranks' losses are {numbers(each.value for each in ours)}; on one rank, "
            f"{numbers(each.value for each in theirs)}"
        )
    notes += _where_forward_parts(job, alone.job)
    return Accusation(
        finding(
            Code.DIFFERS_FROM_REFERENCE,
            "the ranks compute another loss than one rank does from the same data",
            ours[0].site if ours else site,
            notes,
            "from there to the loss, check the order of what is gathered, the offsets of "
            "labels and\n"
            "positions, sums that are left out, and whatever is normalised on each rank alone",
        ),
        names,
    )


def _about_factor(job: TapedJob, factor: float) -> Iterator[str]:
    for size in {len(group) for group in job.groups} - {1}:
        if math.isclose(factor, size, rel_tol=1e-2):
            yield f"{size} is the size of a group: look for a sum where a mean belongs"
        elif math.isclose(factor * size, 1, rel_tol=1e-2):
            yield (
                f"{size} is the size of a group: look for a mean over ranks of losses "
                "that are sums, or a division that is made twice"
            )


def _where_forward_parts(job: TapedJob, alone: TapedJob) -> list[str]:
    ours: dict[str, dict[int, list[Stored]]] = defaultdict(lambda: defaultdict(list))
    theirs: dict[str, list[Stored]] = defaultdict(list)
    for rank, entry in job.entries(ModuleEntry):
        ours[entry.name][rank] += entry.outputs
    for _, entry in alone.entries(ModuleEntry):
        if entry.outputs and entry.name in ours:
            theirs[entry.name] += entry.outputs
    agrees = {
        name: _same_numbers(ours[name].values(), own, TOLERANCE) for name, own in theirs.items()
    }
    names = list(agrees)
    last = max((at for at, name in enumerate(names) if agrees[name]), default=-1)
    shown = [f"`{name}`" if name else "the model" for name in names]
    notes = [f"the last output that agrees is that of {shown[last]}"] if last >= 0 else []
    return notes + [f"the output of {each} differs" for each in shown[last + 1 : last + 2]]
