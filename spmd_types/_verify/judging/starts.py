"""Side by side: shards that should start apart, and copies that should start equal."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from ..._core.diagnostics.codes import Code
from ..._core.diagnostics.verdict import listed
from ..._launch.failures import format_ranks
from .copies import Copies
from .job import TapedJob
from .messages import AS_COPIES, finding
from .replicas import Accusation
from .teams import Teams


def equal_starts(job: TapedJob, apart: Collection[Copies]) -> Iterator[Accusation]:
    """`apart` are those whose gradients show that the script treats them as separate."""
    random = sorted(
        (each for each in apart if each.twins and not each.is_constant),
        key=lambda each: each.members[0],
    )
    stage_of = job.copies.stage_of
    across = [c for c in random if any(stage_of(twin) != stage_of(c) for twin in c.twins)]
    shards = [c for c in random if any(stage_of(twin) == stage_of(c) for twin in c.twins)]
    for group, is_across in ((shards, False), (across, True)):
        if not group:
            continue
        first = group[0]
        names = listed(job.name_of(each.members[0]) for each in group)
        ranks = format_ranks(
            sorted({rank for each in (first, *first.twins) for rank in each.ranks})
        )
        weight = job.weights[first.members[0]]
        site = weight.drawn_at or weight.made_at or job.rounds.updates_in(0)[0].site
        if is_across:
            message = f"{names} start with equal values on different pipeline stages"
            notes = ["their gradients are not added together"]
            advice = (
                "if they are tied, all-reduce their gradients over those stages;\n"
                "if they are not, seed each stage differently"
            )
        else:
            message = f"the shards of {names} start equal on {ranks}"
            notes = [
                "shards that start equal, and see the same input, learn the same and stay equal"
            ]
            advice = (
                "draw each shard from a seed of its own, or draw the whole weight and slice it;\n"
                "if they are copies, sum their gradients and declare them R"
            )
        yield Accusation(finding(Code.EQUAL_START, message, site, notes, advice))


def unrelated_weights(
    job: TapedJob, right: Collection[Copies], teams: Teams
) -> Iterator[Accusation]:
    """Weights of one name that are neither copies nor shards. `right` have their true gradient."""
    roles = {job.copies.role_of[each.members[0]] for each in right}
    found = [job.copies.with_role[each] for each in roles if teams.each_have_their_own(each)]
    if not found:
        return
    first = min(found)
    weight, names = job.weights[first[0]], [job.name_of(each[0]) for each in sorted(found)]
    yield Accusation(
        finding(
            Code.UNRELATED_WEIGHTS,
            f"{format_ranks({each.rank for each in first})} each train their own {listed(names)}",
            weight.drawn_at or weight.made_at or job.rounds.updates_in(0)[0].site,
            ["the values differ from the start, and no activation or gradient joins them"],
            f"{AS_COPIES};\nif each rank is meant to have its own, declare them V",
        )
    )
