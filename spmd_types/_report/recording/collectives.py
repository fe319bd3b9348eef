"""Collectives as the dispatcher sees them: their groups, their sizes, and when they end."""

from __future__ import annotations

import functools
import time
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..._core.distributed_calls import Kind
from ..._core.mesh_axis import axis_name
from ..._runtime.scope import current_scope
from ..._torch.c10d import parse_call, spelling_of
from ..._torch.streams import wait_for
from ..records import Allocation, Group, TimelineEvent
from .costs import size_of


class Transfer(NamedTuple):
    kind: str
    group: Group
    buffers: Sequence[Tensor]
    """The whole tensor: the result of a gather, or the input of a scatter."""


@functools.cache
def is_collective(func: Any) -> bool:
    spelling = spelling_of(func)
    return spelling is not None and spelling.row.moves_tensors


class Collectives:
    def __init__(self) -> None:
        self._groups: weakref.WeakKeyDictionary[Any, dict[object, Group]]
        self._groups = weakref.WeakKeyDictionary()
        self._running: dict[TimelineEvent, set[torch.device]] = {}
        self._filling: dict[Allocation, list[TimelineEvent]] = {}
        self._of_this_call: list[TimelineEvent] = []
        self._of_handles: dict[int, list[TimelineEvent]] = {}

    def read(self, func: Any, args: Any, kwargs: Any, outputs: list[Tensor]) -> Transfer | None:
        """None if nothing leaves this rank."""
        call = parse_call(func, args, kwargs)
        if call is None or call.group.size() == 1:
            return None
        larger = max(call.inputs, call.outputs or outputs, key=size_of)
        buffers = call.inputs if call.kind is Kind.ALL_TO_ALL else larger
        return Transfer(call.kind.value, self._group(call.group), buffers)

    def _group(self, group: Any) -> Group:
        known, mesh = self._groups.setdefault(group, {}), current_scope().mesh
        if mesh not in known:
            try:
                ranks = dist.get_process_group_ranks(group)
            except KeyError:  # It was made without `torch.distributed`.
                return Group(f"{group.size()} ranks", range(group.size()))
            unnamed = "world" if len(ranks) == dist.get_world_size() else f"{len(ranks)} ranks"
            known[mesh] = Group(axis_name(ranks) or unnamed, tuple(sorted(ranks)))
        return known[mesh]

    def issued(
        self, event: TimelineEvent, buffers: Iterable[Allocation | None], devices: set[torch.device]
    ) -> None:
        """It runs until the program has waited for it, or uses one of its buffers."""
        self._running[event] = devices
        self._of_this_call.append(event)
        for buffer in filter(None, buffers):
            self._filling.setdefault(buffer, []).append(event)

    def call_starts(self) -> None:
        self._of_this_call = []

    def call_ends(self, result: Any) -> None:
        if result is None or isinstance(result, int):
            self._end(self._of_this_call)
        else:
            self._of_handles[id(result)] = self._of_this_call
        self._of_this_call = []

    def waited_for(self, handle: Any) -> None:
        self._end(self._of_handles.pop(id(handle), ()))

    def used(self, buffers: Iterable[Allocation | None]) -> None:
        for buffer in buffers:
            self._end(self._filling.pop(buffer, ()) if buffer else ())

    def _end(self, events: Iterable[TimelineEvent]) -> None:
        for event in events:
            if (devices := self._running.pop(event, None)) is not None:
                for device in devices:  # NCCL's `wait()` holds up the stream, and not the host.
                    wait_for(device)
                event.end = time.perf_counter()
