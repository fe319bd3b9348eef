"""Which axis of a recorded job is a pipeline, and which stage holds a tensor.

An axis is a pipeline if `torch.distributed.pipelining` runs on it, or if all its ranks run backward
and only some start from a loss. On that axis everything is V.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from ..._core.mesh_axis import MeshAxis
from ..groups import coordinate
from ..profile import Stage
from .traces import Comparison, SampleKey, Trace


class Pipeline(NamedTuple):
    """A job that has none has None for both."""

    name: str | None = None
    axis: MeshAxis | None = None

    def parts(self, traces: Mapping[int, Trace]) -> list[dict[int, Trace]]:
        """The sets of ranks that run the same code."""
        parts: dict[int, dict[int, Trace]] = {}
        for rank, trace in sorted(traces.items()):
            parts.setdefault(coordinate(rank, self.axis) if self.axis else 0, {})[rank] = trace
        return list(parts.values())

    def stage_of(self, part: Mapping[int, Trace], key: SampleKey) -> Stage | None:
        """A rank may run several, if `torch.distributed.pipelining` says so."""
        if self.name is None or self.axis is None:
            return None
        for trace in part.values():
            if running := trace.stages.get(key):
                return Stage(self.name, running.number, running.total)
        return Stage(self.name, coordinate(min(part), self.axis), self.axis.size())


def find_pipeline(traces: Mapping[int, Trace], axes: Mapping[str, MeshAxis]) -> Pipeline:
    told = {stage.axis for trace in traces.values() for stage in trace.stages.values()}
    for name, axis in axes.items():
        if axis in told or (not told and _ends_in_one_loss(Comparison(traces, axis, 0.0))):
            return Pipeline(name, axis)
    return Pipeline()


def _ends_in_one_loss(ranks: Comparison) -> bool:
    """As in a pipeline made by hand: every rank runs backward, but only some from a loss."""

    def has_loss(trace: Trace) -> bool:
        return any(key.section == "losses" for key in trace.samples)

    all_train = all(trace.update is not None for trace in ranks.traces)
    return all_train and all(len(set(map(has_loss, line))) > 1 for line in ranks.lines.values())
