"""What one rank saw while recording, and how the ranks compare."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from ..._compare.fingerprints import Reading, distance
from ..._core.diagnostics.locations import Location
from ..._core.mesh_axis import MeshAxis
from ..groups import RunningStage, coordinate
from .dim_facts import DimFacts

Moment: TypeAlias = tuple[int, ...]
"""The same on ranks that do the same thing. It starts with the number of backward passes."""


class Callee(NamedTuple):
    """One way of calling a Function. One that has a declaration already has no hash."""

    name: str
    hash: str = ""
    call: str = ""
    groups: tuple[tuple[str, MeshAxis], ...] = ()
    """The arguments that are process groups."""


class SampleKey(NamedTuple):
    """A tensor that is seen again and again."""

    section: str
    owner: Any
    """A qualified name, or a `Callee`."""
    name: str
    instance: Any = None
    """Tells apart the tensors that share an entry of the profile."""
    is_gradient: bool = False

    @property
    def gradient(self) -> SampleKey:
        return self._replace(is_gradient=True)


class Sample(NamedTuple):
    reading: Reading
    is_constant: bool
    is_zero: bool
    """Or not finite, which says as little."""


class Sent(NamedTuple):
    """A collective inside a Function."""

    phase: str
    kind: str
    axis: MeshAxis
    adds: bool


@dataclass
class Trace:
    axes: dict[str, MeshAxis] = field(default_factory=dict)
    samples: dict[SampleKey, dict[Moment, Sample]] = field(default_factory=dict)
    calls: dict[Callee, dict[tuple[str, Moment], set[Sent]]] = field(default_factory=dict)
    """The collectives of each forward and backward that ran."""
    reduced: set[tuple[SampleKey | None, MeshAxis]] = field(default_factory=set)
    """The parameters whose `.grad` was summed or averaged. None stands for any other buffer."""
    converted: set[MeshAxis] = field(default_factory=set)
    """The axes on which declared code moves values between types."""
    stated: dict[SampleKey, frozenset[MeshAxis]] = field(default_factory=dict)
    update: Location | None = None
    dims: dict[SampleKey, dict[Moment, tuple[int, ...]]] = field(default_factory=dict)
    """Each dim of a tensor, by its number in `facts`."""
    facts: DimFacts = field(default_factory=DimFacts)
    placed: set[tuple[SampleKey, MeshAxis]] = field(default_factory=set)
    """The tensors that are shards by their placements or their types, whatever their values."""
    summed: set[tuple[SampleKey, MeshAxis]] = field(default_factory=set)
    """The Functions' arguments that a forward sums, having at most rearranged them."""
    stages: dict[SampleKey, RunningStage] = field(default_factory=dict)


class Seen(enum.IntEnum):
    """How a tensor compares across ranks. Each outweighs those before it."""

    NOTHING = 0
    CONSTANT = 1
    """One number, repeated, which ranks may well share by chance."""
    EQUAL = 2
    DIFFERENT = 3


class Comparison:
    """The traces of all ranks, along one axis."""

    def __init__(self, traces: Mapping[int, Trace], axis: MeshAxis, tolerance: float) -> None:
        self.axis, self.traces, self._tolerance = axis, list(traces.values()), tolerance
        self.lines: dict[int, list[Trace]] = {}
        """Each group of the axis, in the order of its ranks. `check` replays only some."""
        self.places = {id(trace): coordinate(rank, axis) for rank, trace in traces.items()}
        for rank, trace in sorted(traces.items()):
            offset = sum(rank // stride % size * stride for size, stride in axis._factors)
            self.lines.setdefault(rank - offset, []).append(trace)
        self.keys = dict.fromkeys(key for each in self.traces for key in each.samples).keys()
        self._histories: dict[SampleKey, dict[Moment, Seen]] = {}

    def among(self, traces: Mapping[int, Trace]) -> Comparison:
        is_all = len(traces) == len(self.traces)
        return self if is_all else Comparison(traces, self.axis, self._tolerance)

    def seen(self, *keys: SampleKey) -> Seen:
        return strongest(seen for key in keys for seen in self.history(key).values())

    def history(self, key: SampleKey) -> dict[Moment, Seen]:
        if key not in self._histories:
            found: dict[Moment, Seen] = {}
            for line in self.lines.values():
                series = [trace.samples[key] for trace in line if key in trace.samples]
                earlier = None
                for moment in sorted(set(itertools.chain(*series))):
                    samples = [each[moment] for each in series if moment in each]
                    if len(samples) > 1:
                        seen = self._compare(samples, earlier)
                        found[moment] = max(seen, found.get(moment, seen))
                        earlier = samples[0]
            self._histories[key] = dict(sorted(found.items()))
        return self._histories[key]

    def _compare(self, samples: list[Sample], earlier: Sample | None) -> Seen:
        first = samples[0]
        if any(distance(first.reading, each.reading) > self._tolerance for each in samples[1:]):
            return Seen.DIFFERENT
        if first.is_zero:
            return Seen.NOTHING
        # A scalar is always a constant, but ranks do not compute the same new one by chance.
        is_new = (
            earlier is not None
            and earlier.reading != first.reading
            and earlier.reading.layout == first.reading.layout
            and "float" in first.reading.layout
        )
        return Seen.CONSTANT if first.is_constant and not is_new else Seen.EQUAL

    def sent(self, callee: Callee | None = None) -> set[Sent]:
        """The collectives along this axis inside one Function, or inside any."""
        return {
            sent
            for trace in self.traces
            for each, calls in trace.calls.items()
            if callee in (None, each)
            for sent in itertools.chain(*calls.values())
            if self.is_crossed_by(sent.axis)
        }

    def is_crossed_by(self, axis: MeshAxis) -> bool:
        return not self.axis.isorthogonal(axis)


def strongest(seen: Iterable[Seen]) -> Seen:
    return max(seen, default=Seen.NOTHING)


def summed_key(callee: Callee, sent: Sent) -> SampleKey:
    """For what a Function gives to a collective that adds."""
    return SampleKey("sums", callee, sent.phase, sent)
