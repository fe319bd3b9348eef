"""`memory.pickle`, in the format of `torch.cuda.memory._snapshot()`. It holds only plain data."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Sequence
from typing import Any, Final

from ..records import Allocation, Stack
from ..views import View

VERSION: Final = 1
_PROTOCOL: Final = 4
_FIRST_ADDRESS: Final = 1 << 20


def as_snapshot(views: Sequence[View]) -> bytes:
    """Each view is one device. Addresses are made up, and none is used twice."""
    devices = [_device(view, number) for number, view in enumerate(views)]
    snapshot = {
        "device_traces": [trace for trace, _ in devices],
        "segments": [segment for _, segments in devices for segment in segments],
        "spmd_types": {"version": VERSION, "devices": [view.label for view in views]},
    }
    return pickle.dumps(snapshot, _PROTOCOL)


def _device(view: View, number: int) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    @functools.cache
    def frames(stack: Stack) -> list[dict[str, Any]]:
        return [{"filename": each.file, "line": each.line, "name": each.function} for each in stack]

    trace = []
    live: dict[Allocation, dict[str, Any]] = {}
    address = _FIRST_ADDRESS
    for before, allocation, is_free in view.changes:
        when = {"time_us": round(view.moment(before) * 1e6)}
        if is_free:
            entry = live.pop(allocation) | when
            trace += [entry | {"action": action} for action in ("free_requested", "free_completed")]
            continue
        live[allocation] = when | {
            "action": "alloc",
            "addr": address,
            "size": allocation.nbytes,
            "stream": 0,
            "frames": frames(allocation.call.stack),
            "category": allocation.use.value,
        }
        trace.append(live[allocation])
        address += allocation.nbytes
    return trace, [_segment(entry, number) for entry in live.values()]


def _segment(entry: dict[str, Any], device: int) -> dict[str, Any]:
    size = entry["size"]
    shared = {"address": entry["addr"], "requested_size": size, "frames": entry["frames"]}
    return {
        **shared,
        **dict.fromkeys(("total_size", "allocated_size", "active_size"), size),
        "device": device,
        "stream": 0,
        "segment_type": "large",
        "segment_pool_id": (0, 0),
        "blocks": [{**shared, "size": size, "state": "active_allocated"}],
    }
