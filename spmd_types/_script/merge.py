"""One list of findings from several: from the ranks of a run, or from several runs."""

from __future__ import annotations

import dataclasses
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from .._core.diagnostics.codes import CODES, Code, Layer
from .._core.diagnostics.diagnostic import Diagnostic
from .._core.diagnostics.findings import Summary, Unverified
from .._core.diagnostics.verdict import ParameterVerdict, Verdict, graver, staged_name
from .._launch.failures import format_ranks, lost_a_peer
from .records import RankResult, Results

_Source = TypeVar("_Source")


class Found(NamedTuple):
    diagnostics: Sequence[Diagnostic]
    summary: Summary


def _most_often(regions: Sequence[Unverified]) -> Unverified:
    return max(regions, key=operator.attrgetter("count"))


def merge(
    found_by: Mapping[_Source, Found],
    note: Callable[[Diagnostic, list[_Source]], str | None],
    *,
    total: Callable[[Iterable[int]], int] = max,
    pick: Callable[[Sequence[Unverified]], Unverified] = _most_often,
) -> Found:
    """Each finding once, with a `note` on who found it, and each unverified region once.

    `total` combines the counts of ops, and `pick` chooses among the reports of one region.
    """
    findings: dict[object, tuple[Diagnostic, dict[_Source, None]]] = {}
    regions: dict[object, list[Unverified]] = {}
    for source, found in found_by.items():
        for each in found.diagnostics:
            findings.setdefault((each.code, each.axis, each.location), (each, {}))[1][source] = None
        for region in found.summary.unverified:
            regions.setdefault((region.reason, region.location), []).append(region)
    diagnostics = []
    for each, sources in findings.values():
        text = note(each, list(sources))
        diagnostics.append(dataclasses.replace(each, notes=(*each.notes, text)) if text else each)
    summary = Summary(
        total(found.summary.ops_checked for found in found_by.values()),
        total(found.summary.ops_unverified for found in found_by.values()),
        tuple(map(pick, regions.values())),
    )
    return Found(diagnostics, summary)


def merge_ranks(results: Results, started: int) -> Found:
    """What `started` ranks found. Each count is the highest that one of them saw."""

    def note(each: Diagnostic, ranks: list[int]) -> str | None:
        names_its_ranks = CODES[each.code].layer is Layer.RANKS
        return None if len(ranks) == started or names_its_ranks else f"on {format_ranks(ranks)}"

    found_by = {rank: Found(r.diagnostics, r.summary) for rank, r in sorted(results.items())}
    diagnostics, summary = merge(found_by, note)
    # A rank that raised is missing from the next collective, which is no news.
    if any(not results[rank].has_died for rank in _first_failures(results)):
        diagnostics = [each for each in diagnostics if each.code != Code.RANK_MISSING.id]
    verdict = merge_verdicts([found.summary.parameters for found in found_by.values()], started)
    of_ranks = [found.summary.checked_steps for found in found_by.values()]
    listed = [steps for steps in of_ranks if steps is not None]
    checked = tuple(sorted({step for steps in listed for step in steps})) if listed else None
    summary = dataclasses.replace(summary, parameters=verdict, checked_steps=checked)
    return Found(diagnostics, summary)


def merge_verdicts(of_ranks: Sequence[Verdict], ranks: int) -> Verdict:
    """A parameter has the gravest verdict that any rank of its pipeline stage gave it."""
    merged: dict[tuple[int, str], ParameterVerdict] = {}
    for verdict in sorted(of_ranks, key=operator.attrgetter("stage")):
        for each in verdict.parameters:
            key = verdict.stage, each.name
            merged[key] = graver(merged.get(key), each)
        if doubted := verdict.handed_on:
            for key in [key for key in merged if key[0] < verdict.stage]:
                merged[key] = graver(merged[key], dataclasses.replace(doubted, name=key[1]))
    holders = Counter(name for _, name in merged)
    parameters = (
        each if holders[name] == 1 else dataclasses.replace(each, name=staged_name(name, stage))
        for (stage, name), each in merged.items()
    )
    return Verdict(tuple(parameters), ranks)


def failures(results: Results) -> list[str]:
    """Each different failure, without those that it led to."""
    ranks_with: dict[str, list[int]] = {}
    for rank in _first_failures(results):
        ranks_with.setdefault(results[rank].failure or "", []).append(rank)
    return [
        text
        if results[ranks[0]].has_died
        else f"the script {_fate(results[ranks[0]])} on {format_ranks(ranks)}:\n{text}"
        for text, ranks in ranks_with.items()
    ]


def _fate(result: RankResult) -> str:
    if result.timed_out:
        return "ran out of its --timeout"
    return "was interrupted" if result.was_interrupted else "failed"


def without_those_left_waiting(results: Results) -> Results:
    """A rank that does not update, or not now, waits for one that has made its last step."""
    if not any(each.stopped for each in results.values()):
        return results
    kept = {}
    for rank, each in results.items():
        others = tuple(found for found in each.diagnostics if found.code != Code.RANK_MISSING.id)
        was_waiting = others != each.diagnostics or lost_a_peer(each.failure or "")
        ended = dataclasses.replace(each, diagnostics=others, failure=None, finished=True)
        kept[rank] = ended if was_waiting else each
    return kept


def was_called_off(results: Iterable[RankResult]) -> bool:
    """If so, nothing more should be started."""
    return any(each.was_interrupted or each.timed_out for each in results)


def all_finished(results: Results, started: int) -> bool:
    return len(results) == started and all(each.finished for each in results.values())


def _first_failures(results: Results) -> list[int]:
    failed = {rank: text for rank, each in sorted(results.items()) if (text := each.failure)}
    causes = [rank for rank, text in failed.items() if not lost_a_peer(text)]
    is_explained = any(not each.finished and not each.failure for each in results.values())
    return causes if causes or is_explained else list(failed)
