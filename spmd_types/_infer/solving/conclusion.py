"""All that the traces of one configuration say: findings, and a verdict for each parameter."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ..._core.diagnostics.codes import Code
from ..._core.diagnostics.diagnostic import Diagnostic
from ..._core.diagnostics.verdict import Doubt, ParameterVerdict, Standing, listed, staged_name
from ..trace import Trace
from .axes import WHOLE_JOB, Axes, Axis
from .backward import Backward
from .flaws import Flaw, doubt
from .flows import is_same_scale
from .forward import Forward
from .provenance import Equality, equalities
from .side_by_side import SideBySide, equal_shards
from .verdicts import StageVerdicts
from .walk import walk_together, with_late_receives


class Inferred(NamedTuple):
    diagnostics: Sequence[Diagnostic]
    parameters: Sequence[ParameterVerdict]
    equalities: Mapping[int, Equality]
    """For each stage's rank."""
    is_sound: bool
    """Whether every gradient was followed, and none is at fault."""


def infer(traces: Mapping[int, Trace], axes: Axes) -> Inferred:
    """`traces` has those of `axes.ranks_to_replay()`."""
    for trace in traces.values():
        trace.events = with_late_receives(trace.events)
    forwards = [Forward(traces[base]) for base in axes.bases]
    for each in forwards:
        walk_together([each])

    def follow(shards: Mapping[Axis, set[str]]) -> list[Backward]:
        equal = equalities(traces, axes, shards)
        backwards = [Backward(each, equal[each.rank], axes) for each in forwards]
        walk_together(backwards)
        return backwards

    backwards = follow({})
    stages = [StageVerdicts(each, axes) for each in backwards]
    hidden = [(axis, x.trace.weights[w]) for x in stages for axis, w in sorted(x.hidden_shards())]
    shards: dict[Axis, set[str]] = defaultdict(set)
    for axis, weight in hidden:
        shards[axis].add(weight.names[0])
    if shards:
        backwards = follow(shards)
        stages = [StageVerdicts(each, axes) for each in backwards]

    _compare_scales(stages)
    flawed = dict(_named(stages))
    diagnostics = list(_errors(flawed, axes))
    if random := [(axis, weight) for axis, weight in hidden if weight.is_random]:
        names = [weight.names[0] for _, weight in random]
        diagnostics.append(
            equal_shards(names, random[0][1].site, axes.name({x for x, _ in random}))
        )
    beside = (found for each in backwards for found in SideBySide(each, axes).findings(traces))
    by_code = {each.code: each for each in reversed(list(beside))}
    shuffled_at = traces[axes.bases[0]].lacks_indices_from
    if shuffled_at and by_code.pop(Code.SAME_BATCH.id, None):
        reason = (
            "this shuffle is too large to be computed here, so every rank seems to read one batch"
        )
        unclear = doubt(reason, shuffled_at, remedy="check it with a smaller data set")
        flawed = {name: flaw or unclear for name, flaw in flawed.items()}
    parameters = [_verdict(name, flaw, axes) for name, flaw in flawed.items()]
    equal = {each.rank: each.equality for each in backwards}
    is_sound = all(flaw is None or flaw.is_meant for flaw in flawed.values())
    return Inferred([*diagnostics, *by_code.values()], parameters, equal, is_sound)


def _compare_scales(stages: Sequence[StageVerdicts]) -> None:
    """Which stage has the multiple that is meant is not known."""
    firsts = [x for each in stages for x in each.multiples[:1] if x is not None]
    if not all(is_same_scale(each, firsts[0]) for each in firsts):
        ratio = max(firsts) / min(firsts)
        reason = f"one stage's gradients are scaled by {ratio:.4g} times as much as another's"
        for stage in stages:
            stage.flaws = {name: flaw or doubt(reason, None) for name, flaw in stage.flaws.items()}


def _named(stages: Sequence[StageVerdicts]) -> Iterator[tuple[str, Flaw | None]]:
    holders = Counter(name for each in stages for name in each.flaws)
    for number, stage in enumerate(stages):
        for name, flaw in stage.flaws.items():
            yield name if holders[name] == 1 else staged_name(name, number), flaw


def _errors(flawed: Mapping[str, Flaw | None], axes: Axes) -> Iterator[Diagnostic]:
    names: dict[Flaw, list[str]] = defaultdict(list)
    for name, flaw in flawed.items():
        if flaw and flaw.code:
            names[flaw].append(name)
    for flaw, own in names.items():
        assert flaw.code is not None
        message = _worded(flaw.subject, flaw, axes).replace("{names}", listed(own))
        reason, remedy = (_worded(each, flaw, axes) for each in (flaw.reason, flaw.remedy))
        yield Diagnostic(flaw.code.id, flaw.code.severity, message, flaw.site, (reason,), remedy)


def _verdict(name: str, flaw: Flaw | None, axes: Axes) -> ParameterVerdict:
    if flaw is None:
        return ParameterVerdict(name, Standing.VERIFIED)
    if flaw.code is not None:
        return ParameterVerdict(name, Standing.WRONG, code=flaw.code.id)
    reason, remedy = (_worded(each, flaw, axes) for each in (flaw.reason, flaw.remedy))
    code = flaw.hidden_by.id if flaw.hidden_by else None
    return ParameterVerdict(name, Standing.UNKNOWN, Doubt(reason, remedy, flaw.site), code)


def _worded(text: str, flaw: Flaw, axes: Axes) -> str:
    text = text.replace("{axes}", axes.name(flaw.axes))
    return re.sub(f"(ranks?) of {WHOLE_JOB}", r"\1", text)
