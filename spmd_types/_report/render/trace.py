"""`trace.json`, in the Chrome trace format that Perfetto opens."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterator, Sequence
from typing import Any, Final

from ..._core.diagnostics.locations import short_path
from ..records import Stack
from ..views import View, block_of, lane_of

VERSION: Final = 1
_PHASES, _MODULES, _COMPUTE = 1, 2, 3


def as_trace(views: Sequence[View]) -> bytes:
    events = [event for pid, view in enumerate(views, 1) for event in _process(view, pid)]
    hardware = next((view.job.hardware for view in views if view.job.hardware), None)
    about = {
        "spmd-types-trace": VERSION,
        "times": "estimated" if hardware else "measured",
        "hardware": hardware and vars(hardware),
    }
    trace = {"traceEvents": events, "displayTimeUnit": "ms", "otherData": about}
    return json.dumps(trace, separators=(",", ":")).encode()


def _process(view: View, pid: int) -> Iterator[dict[str, Any]]:
    def span(tid: int, name: str, kind: str, start: float, end: float) -> dict[str, Any]:
        # Whole nanoseconds, so that rounding cannot make neighbours overlap.
        first, last = round(start * 1e9), round(end * 1e9)
        times = {"ts": first / 1e3, "dur": (last - first) / 1e3}
        return {"ph": "X", "pid": pid, "tid": tid, "name": name, "cat": kind, **times}

    def about(tid: int, name: str, /, **args: Any) -> dict[str, Any]:
        return {"ph": "M", "pid": pid, "tid": tid, "name": name, "args": args}

    @functools.cache
    def frames(stack: Stack) -> str:
        return "\n".join(f"{short_path(f.file)}:{f.line} in {f.function}" for f in stack)

    threads = {lane: tid for tid, lane in enumerate([None, *view.axes], _COMPUTE)}
    yield about(0, "process_name", name=view.label + " (estimated times)" * bool(view.job.hardware))
    for tid, name in enumerate(["phase", "module", "compute", *view.axes], _PHASES):
        yield about(tid, "thread_name", name=name)
        yield about(tid, "thread_sort_index", sort_index=tid)
    everything = range(len(view.events))
    for (phase, step), *times in view.spans(everything, lambda event: (event.phase, event.step)):
        yield span(_PHASES, phase.value, phase.value, *times) | {"args": {"step": step}}
    for (block, phase), *times in view.spans(everything, block_of):
        if block:
            yield span(_MODULES, block, phase.value, *times)
    for event, (start, end) in zip(view.events, view.times, strict=True):
        call = event.call
        args = {
            "step": event.step,
            "bytes": event.nbytes,
            "flops": event.flops or None,
            "tensor": event.layout or None,
            "types": call.types or None,
            "module": call.module and call.module.path,
            "frames": frames(call.stack) or None,
        }
        given = {name: value for name, value in args.items() if value is not None}
        yield span(threads[lane_of(event)], event.name, event.phase.value, start, end) | {
            "args": given
        }
    for index, total in _levels(view).items():
        at = round(view.moment(index) * 1e6, 3)
        yield {"ph": "C", "pid": pid, "name": "memory", "ts": at, "args": {"bytes": total}}


def _levels(view: View) -> dict[int, int]:
    """The bytes in use as each event starts, where that has changed. The peak is never lost."""
    levels = {c.before: total for c, total in zip(view.changes, view.totals, strict=True)}
    if view.changes:
        levels[view.changes[view.totals.index(view.peak)].before] = view.peak
    return levels
