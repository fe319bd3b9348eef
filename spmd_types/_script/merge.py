"""One report from what each rank of a script found."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from .._core.diagnostics.codes import CODES, Code, Layer
from .._core.diagnostics.diagnostic import Diagnostic
from .._core.diagnostics.findings import Summary, Unverified
from .._launch.failures import format_ranks, lost_a_peer
from .job import Results


@dataclass(frozen=True)
class RunSummary(Summary):
    """Each count is the highest that one rank saw."""

    ranks: int
    collectives_matched: int
    values_compared: int

    def __str__(self) -> str:
        ranks = f"{self.ranks} rank{'s' * (self.ranks != 1)}"
        return (
            f"{ranks}: {self.collectives_matched} collectives matched, "
            f"{self.values_compared} values compared, {super().__str__()}"
        )


def merged_diagnostics(results: Results, world_size: int) -> list[Diagnostic]:
    found: dict[object, tuple[Diagnostic, list[int]]] = {}
    for rank, result in sorted(results.items()):
        for each in result.run.diagnostics:
            key = each.code, each.axis, each.location
            found.setdefault(key, (each, []))[1].append(rank)
    # A rank that raised is missing from the next collective, which is no news.
    has_raised = any(not results[rank].has_died for rank in _first_failures(results))
    merged = []
    for each, ranks in found.values():
        if each.code == Code.RANK_MISSING.id and has_raised:
            continue
        if len(ranks) < world_size and CODES[each.code].layer is not Layer.RANKS:
            each = dataclasses.replace(each, notes=(*each.notes, f"on {format_ranks(ranks)}"))
        merged.append(each)
    return merged


def merged_failures(results: Results) -> list[str]:
    """Each different failure, without those that it led to."""
    ranks_with: dict[str, list[int]] = {}
    for rank in _first_failures(results):
        ranks_with.setdefault(results[rank].run.failure or "", []).append(rank)
    return [
        text
        if results[ranks[0]].has_died
        else f"the script failed on {format_ranks(ranks)}:\n{text}"
        for text, ranks in ranks_with.items()
    ]


def _first_failures(results: Results) -> list[int]:
    failed = {rank: text for rank, each in sorted(results.items()) if (text := each.run.failure)}
    causes = [rank for rank, text in failed.items() if not lost_a_peer(text)]
    is_explained = any(not each.run.finished and not each.run.failure for each in results.values())
    return causes if causes or is_explained else list(failed)


def merged_summary(results: Results, world_size: int) -> RunSummary:
    summaries = [result.run.summary for _, result in sorted(results.items())]
    regions: dict[object, Unverified] = {}
    for summary in summaries:
        for region in summary.unverified:
            key = region.reason, region.location
            regions[key] = max(regions.get(key, region), region, key=lambda each: each.count)
    counts = [(result.recordings or {}).get("audit", (0, 0)) for result in results.values()]
    return RunSummary(
        max(summary.ops_checked for summary in summaries),
        max(summary.ops_unverified for summary in summaries),
        tuple(regions.values()),
        world_size,
        max(collectives for collectives, _ in counts),
        max(values for _, values in counts),
    )
