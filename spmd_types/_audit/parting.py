"""Finding the copies of a parameter that start equal and end apart, with or without a type."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Final, NamedTuple

from .._compare.fingerprints import Reading, distance
from .._core.diagnostics.codes import Code
from .._core.diagnostics.diagnostic import Diagnostic
from .._core.diagnostics.verdict import Doubt, Standing, Verdict, listed, staged_name
from .._launch.failures import format_ranks
from .copies import Course, Courses, Ranks

_CODE: Final = Code.VALUES_DIFFER
_OF_DIFFERENCES: Final = (_CODE.id, Code.REPLICAS_DRIFT.id)
_MOST_GROUPS_SHOWN: Final = 4
_SKIPPED: Final = (
    "let all ranks skip a step or none: all-reduce the condition, such as whether the loss is "
    "finite"
)
_UNREDUCED: Final = (
    "average its gradient over those ranks before the step, or have DDP or FSDP wrap it;\n"
    "if each rank is meant to have its own, declare it V with assert_type"
)
_UNEQUAL: Final = (
    "look for Python numbers that depend on the rank, such as a learning rate or the `.item()`\n"
    "of a local norm; --tolerance X allows for non-deterministic kernels"
)
_APART_FOR_NOW: Final = Doubt(
    "each rank follows its own gradient, so its copies differ where checking ended",
    "average its gradient over the ranks before the step, or have DDP or FSDP wrap it;\n"
    "if the weights are averaged later, as in local SGD, check every step up to there",
)


class Parted(NamedTuple):
    name: str
    stage: int
    courses: Mapping[int, Course]
    """Of the ranks that hold its copies."""
    axis: str | None
    """The one on which its type says that it is equal, if it has a type."""

    @property
    def names(self) -> tuple[str, str]:
        """Those that a verdict may give it."""
        return self.name, staged_name(self.name, self.stage)

    @property
    def advice(self) -> str:
        if len({each.updates for each in self.courses.values()}) > 1:
            return _SKIPPED
        return _UNREDUCED if self.axis is None else _UNEQUAL


def find_parted(of_ranks: Mapping[int, Courses], tolerance: float) -> list[Parted]:
    if len({each.steps_before for each in of_ranks.values()} - {None}) > 1:
        return []  # They were last read in different steps.
    holders: dict[tuple[int, str], dict[int, Course]] = {}
    for rank, courses in sorted(of_ranks.items()):
        for name, course in courses.by_name.items():
            holders.setdefault((courses.stage, name), {})[rank] = course
    routing = {group for each in of_ranks.values() for group in each.routing}
    splitting = {group for each in of_ranks.values() for group in each.splitting}
    found = []
    for (stage, name), held in holders.items():
        if any(each.is_rewritten for each in held.values()):
            continue
        # No tensor parallelism splits a single number.
        is_scalar = all(each.is_scalar for each in held.values())
        for ranks, axis in _copies(held, routing if is_scalar else routing | splitting, tolerance):
            copies = {rank: held[rank] for rank in ranks if rank in held}
            if len(_alike(_endings(copies), tolerance)) > 1:
                found.append(Parted(name, stage, copies, axis))
                break
    return found


def _copies(
    held: Mapping[int, Course], splits: Iterable[Ranks], tolerance: float
) -> Iterator[tuple[Sequence[int], str | None]]:
    """Ranks that are said to hold copies, and then those that can hold nothing else."""
    said = {ranks: axis for each in held.values() for ranks, axis in each.copied_over.items()}
    yield from said.items()
    sharding = {group for each in held.values() for group in each.sharded_over}
    places: dict[tuple[int, int], dict[int, Reading | None]] = {}
    for model in _connected(held, [*splits, *sharding]):
        for place, rank in enumerate(model):
            if rank in held:
                places.setdefault((len(model), place), {})[rank] = held[rank].first
    for starts in places.values():
        yield from ((ranks, None) for ranks in _alike(starts, tolerance))


def _connected(ranks: Iterable[int], groups: Iterable[Ranks]) -> set[Ranks]:
    """The sets of ranks that may hold one model between them."""
    around: dict[int, Ranks] = {rank: (rank,) for rank in ranks}
    for group in groups:
        joined = tuple(sorted({other for rank in group for other in around.get(rank, (rank,))}))
        around.update(dict.fromkeys(joined, joined))
    return set(around.values())


def _endings(copies: Mapping[int, Course]) -> dict[int, Reading | None]:
    """The parts that ranks update may be gathered only when the next forward needs them."""
    in_parts = any(each.is_updated_in_part for each in copies.values())
    return {rank: each.last_used if in_parts else each.last for rank, each in copies.items()}


def _alike(readings: Mapping[int, Reading | None], tolerance: float) -> list[list[int]]:
    groups: list[tuple[Reading, list[int]]] = []
    for rank, reading in sorted(readings.items()):
        if reading is not None:
            near = (ranks for first, ranks in groups if distance(first, reading) <= tolerance)
            if (ranks := next(near, None)) is None:
                groups.append((reading, ranks := []))
            ranks.append(rank)
    return [ranks for _, ranks in groups]


def sparing_local_steps(
    verdict: Verdict, parted: Sequence[Parted], of_ranks: Mapping[int, Courses], tolerance: float
) -> tuple[Verdict, list[Parted]]:
    """For a script that was not followed to its end. Returns those that are wrong even so.

    Ranks that keep no weight in step may be about to average them all.
    """
    groups = {tuple(each.courses) for each in parted}
    local = {x for x in groups if not _keep_a_weight_in_step(x, of_ranks, tolerance)}
    doubts, wrong = {}, []
    for each in parted:
        if each.advice is _UNREDUCED and tuple(each.courses) in local:
            doubt = _APART_FOR_NOW._replace(location=next(iter(each.courses.values())).location)
            doubts.update(dict.fromkeys(each.names, doubt))
        else:
            wrong.append(each)
    parameters = tuple(
        dataclasses.replace(each, standing=Standing.UNKNOWN, doubt=doubts[each.name])
        if each.name in doubts and not each.code
        else each
        for each in verdict.parameters
    )
    return dataclasses.replace(verdict, parameters=parameters), wrong


def _keep_a_weight_in_step(ranks: Ranks, of_ranks: Mapping[int, Courses], tolerance: float) -> bool:
    for name, course in of_ranks[ranks[0]].by_name.items():
        copies = {rank: x for rank in ranks if (x := of_ranks[rank].by_name.get(name))}
        is_trained = course.first != course.last and not course.is_rewritten
        is_equal = _alike(_endings(copies), tolerance) == [sorted(ranks)]
        is_shared_out = any(set(ranks) <= set(group) for group in course.sharded_over)
        if is_trained and (is_equal or is_shared_out):
            return True
    return False


def findings_for(parted: Sequence[Parted], tolerance: float) -> list[Diagnostic]:
    """One for each cause."""
    causes: dict[str, list[Parted]] = {}
    for each in parted:
        causes.setdefault(each.advice, []).append(each)
    return [_finding(alike, tolerance) for alike in causes.values()]


def _finding(parted: Sequence[Parted], tolerance: float) -> Diagnostic:
    first, names = parted[0], listed(each.name for each in parted)
    starts = {rank: each.first for rank, each in first.courses.items()}
    how = "start equal, and differ" if len(_alike(starts, tolerance)) == 1 else "differ"
    message = f"the copies of {names} on {format_ranks(first.courses)} {how} after the last update"
    groups = _alike(_endings(first.courses), tolerance)
    notes = []
    for at, ranks in enumerate(groups[:_MOST_GROUPS_SHOWN]):
        count = first.courses[ranks[0]].updates
        updates = f"{count} update{'s' * (count != 1)}"
        notes.append(f"{format_ranks(ranks)}: {'another' if at else 'one value'}, after {updates}")
    if hidden := [rank for ranks in groups[_MOST_GROUPS_SHOWN:] for rank in ranks]:
        notes.append(f"{format_ranks(hidden)}: others still")
    where = next(iter(first.courses.values())).location
    return Diagnostic(
        _CODE.id, _CODE.severity, message, where, tuple(notes), first.advice, first.axis
    )


def with_parted(
    verdict: Verdict, parted: Iterable[Parted], errors: Iterable[Diagnostic]
) -> tuple[Verdict, list[Parted]]:
    """The verdict in which they are wrong, and those for which none of `errors` accounts."""
    by_name = {name: x for x in parted for name in x.names}
    reported = next((each.code for each in errors if each.code in _OF_DIFFERENCES), None)
    parameters, news = [], []
    for each in verdict.parameters:
        if each.name in by_name:
            news += [] if each.code or reported else [by_name[each.name]]
            code = each.code or reported or _CODE.id
            each = dataclasses.replace(each, standing=Standing.WRONG, doubt=None, code=code)
        parameters.append(each)
    return dataclasses.replace(verdict, parameters=tuple(parameters)), news
