"""Recordings made ready to show: ranks that behave alike folded, and events placed in time."""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Final, TypeVar

from .._launch.failures import format_ranks
from .hardware import Hardware
from .records import Change, Recording, StepPhase, TimelineEvent

_T = TypeVar("_T")
_MEMORY_ALIKE: Final = 0.01
# The first step differs, since it makes the optimizer's state.
_TYPICAL_STEP: Final = 2


@dataclass(frozen=True)
class Job:
    """One run of a script, or one block."""

    title: str
    world_size: int
    recordings: Mapping[int, Recording]
    hardware: Hardware | None
    """None if times are measured."""
    name: str | None = None
    is_uniform: bool = False
    """Whether the script cannot tell its ranks apart, so that one stands for all."""


class View:
    """What some ranks did. Times are in seconds from the first event, on the first of them."""

    def __init__(self, job: Job, rank: int) -> None:
        self.job, self.ranks = job, [rank]
        self.recording = job.recordings[rank]
        self.events, self.changes = self.recording.events, self.recording.changes
        self.totals = list(itertools.accumulate(map(signed_size, self.changes)))
        """The bytes in use after each change."""
        self.peak = max(self.totals, default=0)
        self.allocated = sum(each.allocation.nbytes for each in self.changes if not each.is_free)

    @property
    def label(self) -> str:
        ranks = format_ranks(range(self.job.world_size) if self.job.is_uniform else self.ranks)
        return f"{self.job.name}: {ranks}" if self.job.name else ranks

    @functools.cached_property
    def times(self) -> list[tuple[float, float]]:
        """The start and end of each event. Those of one lane do not overlap."""
        if hardware := self.job.hardware:
            ends = itertools.accumulate(map(hardware.seconds, self.events), initial=0.0)
            return list(itertools.pairwise(ends))
        free: dict[str | None, float] = {}
        times = []
        for event in self.events:
            lane, origin = lane_of(event), self.events[0].start
            start = max(event.start - origin, free.get(lane, 0.0))
            free[lane] = max(event.end - origin, start)
            times.append((start, free[lane]))
        return times

    @functools.cached_property
    def _moments(self) -> list[float]:
        """When each event was issued, and when the last had ended."""
        if self.job.hardware:
            issued = [start for start, _ in self.times]
        else:
            issued = [event.start - self.events[0].start for event in self.events]
        last = max((end for _, end in self.times), default=0.0)
        return list(itertools.accumulate([*issued, last], max))

    def moment(self, index: int) -> float:
        return self._moments[index]

    @functools.cached_property
    def axes(self) -> dict[str, int]:
        """The size of each axis that has collectives."""
        groups = {event.group.axis: event.group.size for event in self.events if event.group}
        return {axis: groups[axis] for axis in (*self.recording.mesh, *groups) if axis in groups}

    @property
    def typical_step(self) -> int | None:
        return min(self.recording.steps, _TYPICAL_STEP) or None

    @functools.cached_property
    def shown(self) -> range:
        """The events of the typical step, or all but setup's if no step was completed."""
        steps = [event.step for event in self.events]
        if step := self.typical_step:
            return range(bisect.bisect_left(steps, step), bisect.bisect_right(steps, step))
        return range(bisect.bisect_left(steps, 1) if any(steps) else 0, len(steps))

    def spans(
        self, indices: range, key: Callable[[TimelineEvent], _T]
    ) -> Iterator[tuple[_T, float, float]]:
        """Each run of events with the same key, its start and its end."""
        for value, run in itertools.groupby(indices, lambda at: key(self.events[at])):
            first, *rest = run
            yield value, self.moment(first), self.moment(first + len(rest) + 1)

    @functools.cached_property
    def behaviour(self) -> object:
        """Leaves out small kernels, such as those with which one rank logs the loss."""
        work = [
            (e.name, e.phase, e.nbytes, e.flops, lane_of(e))
            for e in self.events
            if e.group or e.flops
        ]
        modules = [
            (m.name, m.kind, m.inputs, m.outputs, m.parameters) for m in self.recording.modules
        ]
        return work, modules

    def is_like(self, other: View) -> bool:
        # Not the peaks: on real ranks, a backend's thread lets go of a buffer sooner or later.
        is_close = abs(self.allocated - other.allocated) <= _MEMORY_ALIKE * self.allocated
        return is_close and self.behaviour == other.behaviour


def signed_size(change: Change) -> int:
    return -change.allocation.nbytes if change.is_free else change.allocation.nbytes


def lane_of(event: TimelineEvent) -> str | None:
    """The axis of a collective; None for compute."""
    return None if event.group is None else event.group.axis


def block_of(event: TimelineEvent) -> tuple[str, StepPhase]:
    """The outermost numbered module that the event is in, such as `layers.3`."""
    if event.call.module is None:
        return "", event.phase
    lineage = event.call.module.lineage()
    numbered = (module for module in lineage if module.name.isdecimal())
    return next(numbered, lineage[:2][-1]).path, event.phase


def fold_ranks(jobs: Sequence[Job]) -> list[View]:
    views: list[View] = []
    for job in jobs:
        for rank in sorted(job.recordings):
            view = View(job, rank)
            alike = next((each for each in views if each.job is job and each.is_like(view)), None)
            if alike is None:
                views.append(view)
            else:
                alike.ranks.append(rank)
    return views
