"""The figures, timeline and memory curve of one view, as the page's script takes them."""

from __future__ import annotations

import bisect
import collections
import functools
import heapq
from collections.abc import Sequence
from typing import Any, Final

from ..._core.diagnostics.locations import short_path
from ..records import Allocation, Stack, StepPhase, TimelineEvent, Use
from ..views import View, block_of, lane_of, signed_size

_PHASES: Final = {phase: number for number, phase in enumerate(StepPhase)}
_USES: Final = {use: number for number, use in enumerate(Use)}
_MOST_SITES: Final = 8


@functools.lru_cache(maxsize=4096)
def _place(stack: Stack) -> str:
    return f"{short_path(stack[0].file)}:{stack[0].line}" if stack else ""


def _duration(view: View, at: int) -> float:
    start, end = view.times[at]
    return end - start


def totals(view: View) -> dict[str, Any]:
    work = [at for at in view.shown if view.events[at].group is None]
    return {
        "seconds": view.moment(view.shown.stop) - view.moment(view.shown.start),
        "computeSeconds": sum(_duration(view, at) for at in work),
        "flops": sum(view.events[at].flops for at in work),
    }


def collectives(view: View) -> list[dict[str, Any]]:
    rows: dict[tuple[str, StepPhase, str], dict[str, Any]] = {}
    for at in view.shown:
        event = view.events[at]
        if event.group is not None:
            key = event.group.axis, event.phase, event.name
            names = {"axis": key[0], "phase": _PHASES[event.phase], "kind": event.name}
            row = rows.setdefault(key, names | {"count": 0, "bytes": 0, "seconds": 0, "places": {}})
            row["count"] += 1
            row["bytes"] += event.nbytes
            row["seconds"] += _duration(view, at)
            row["places"][_place(event.call.stack)] = None
    axes = list(view.axes)
    ordered = sorted(rows.values(), key=lambda row: (axes.index(row["axis"]), row["phase"]))
    return [row | {"places": list(filter(None, row["places"]))} for row in ordered]


def timeline(view: View, most: int) -> dict[str, Any]:
    """With at most `most` events: the longest. Times are microseconds into the step."""
    origin = view.moment(view.shown.start)
    lanes = {lane: number for number, lane in enumerate([None, *view.axes])}
    labels: dict[tuple[object, ...], int] = {}
    modules: dict[str, int] = {}

    def micros(start: float, end: float) -> list[float]:
        return [round((start - origin) * 1e6, 1), round((end - start) * 1e6, 1)]

    def numbers(event: TimelineEvent) -> list[int]:
        call = event.call
        words = event.name, event.layout, call.types, _place(call.stack)
        label = *words, event.nbytes, event.flops, lanes[lane_of(event)], _PHASES[event.phase]
        module = call.module.path if call.module else ""
        return [labels.setdefault(label, len(labels)), modules.setdefault(module, len(modules))]

    def longest(spans: Sequence[tuple[Any, float, float]]) -> list[tuple[Any, float, float]]:
        kept = heapq.nlargest(most // 8, spans, key=lambda span: span[2] - span[1])
        return sorted(kept, key=lambda span: span[1])

    kept = sorted(heapq.nlargest(most, view.shown, key=functools.partial(_duration, view)))
    phases = longest(list(view.spans(view.shown, lambda event: event.phase)))
    blocks = longest([span for span in view.spans(view.shown, block_of) if span[0][0]])
    return {
        "events": [[*micros(*view.times[at]), *numbers(view.events[at])] for at in kept],
        "labels": list(labels),
        "modules": list(modules),
        "phases": [[*micros(start, end), _PHASES[phase]] for phase, start, end in phases],
        "blocks": [[*micros(a, b), _PHASES[phase], name] for (name, phase), a, b in blocks],
        "omitted": len(view.shown) - len(kept),
    }


def memory_curve(view: View, most: int) -> list[list[float]]:
    """At most `most` rows: a time, and the bytes for each use. Thinning keeps the highest."""
    origin, shown = view.moment(view.shown.start), view.shown
    befores = [change.before for change in view.changes]
    first, last = (bisect.bisect_left(befores, index) for index in (shown.start, shown.stop))
    sizes = [0] * len(Use)
    rows: list[list[float]] = []
    for at, change in enumerate(view.changes[:last]):
        sizes[_USES[change.allocation.use]] += signed_size(change)
        if at >= first - 1:
            rows.append([round(max(view.moment(change.before) - origin, 0) * 1e6, 1), *sizes])
    while len(rows) > 1 and rows[1][0] == 0 and sum(rows[1]) < sum(rows[0]):
        del rows[0]  # What the step before left, and this one frees at once.
    if len(rows) <= most:
        return rows
    width = -(-2 * len(rows) // most)
    thinned = []
    for at in range(0, len(rows), width):
        part = rows[at : at + width]
        thinned += [max(part, key=lambda row: sum(row[1:])), part[-1]]
    return thinned


def peak(view: View) -> dict[str, Any]:
    """What is in memory at its fullest, in the whole recording."""
    peaks = [at for at, total in enumerate(view.totals) if total == view.peak]
    at = next((at for at in peaks if view.changes[at].before in view.shown), min(peaks, default=-1))
    live: dict[Allocation, None] = {}
    for change in view.changes[: at + 1]:
        if change.is_free:
            del live[change.allocation]
        else:
            live[change.allocation] = None
    sizes = [0] * len(Use)
    sites: collections.Counter[tuple[str, int]] = collections.Counter()
    for allocation in live:
        sizes[_USES[allocation.use]] += allocation.nbytes
        sites[_place(allocation.call.stack), _USES[allocation.use]] += allocation.nbytes
    index = min(view.changes[at].before if peaks else 0, len(view.events) - 1)
    event = view.events[index] if view.events else None
    return {
        "bytes": view.peak,
        "uses": sizes,
        "sites": [[*site, size] for site, size in sites.most_common(_MOST_SITES)],
        "step": event.step if event else 0,
        "phase": _PHASES[event.phase if event else StepPhase.SETUP],
    }
