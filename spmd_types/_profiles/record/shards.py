"""Which dim of a varying tensor an axis shards. Without evidence, or with two answers, none.

Dims are followed through the first two backward passes, so evidence about one tensor holds for all
that line up with it. In order of weight, the evidence is:

- a declared type, or a DTensor's placement;
- slices that follow each other from rank to rank, as in `whole.chunk(n, 1)[rank]`;
- a collective that joins or divides the dim;
- an op that sums over the dim, with a collective that completes the sum;
- a dim of one element beside a longer one that is sharded, as a lone key head is;
- that dim 0 of a model's input is the only one that its ops could take in pieces.
"""

from __future__ import annotations

import enum
import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Final, NamedTuple

from ..._core.mesh_axis import MeshAxis
from .dim_facts import Cut
from .traces import Comparison, Moment, SampleKey, Seen, Trace


class Evidence(enum.IntEnum):
    """Each outweighs those before it."""

    NONE = 0
    BATCH = 1
    """The model treats the first dim of its input as a batch, and could treat no other so."""
    STRETCHED = 2
    """The dim has one element, and stands beside a longer dim that is sharded."""
    SUMMED = 3
    """An op sums over the dim, and a collective completes that sum."""
    DIRECT = 4
    """A type says so, or the slice that made the tensor, or a collective that joins it."""


class Finding(NamedTuple):
    dim: int | None = None
    evidence: Evidence = Evidence.NONE


_NOTHING: Final = Finding()


def without_shared_dims(found: Mapping[str, Finding]) -> dict[str, int]:
    """A profile cannot say how axes nest, so a dim goes to the one with the best evidence."""
    return {
        name: dim
        for name, (dim, evidence) in found.items()
        if dim is not None
        if sum(other.dim == dim and other.evidence >= evidence for other in found.values()) == 1
    }


class _RankEvidence:
    """What one rank knows of its dims, on one axis."""

    def __init__(self, trace: Trace, ranks: Comparison) -> None:
        self.facts, self._dims = trace.facts, trace.dims
        self.place, self.size = ranks.places[id(trace)], ranks.axis.size()
        placed = {key for key, axis in trace.placed if ranks.axis <= axis}
        equal = (key for key in trace.dims if key not in placed and ranks.seen(key) is Seen.EQUAL)
        self.equal = self._of(equal)
        """A dim that lines up with one of an equal tensor is not sharded."""
        self.direct = {dim for axis, dim in self.facts.sharded if ranks.axis <= axis}
        weights = self._of(key for key in trace.dims if key.section in ("parameters", "variables"))
        given = (key for key in trace.dims if key.section == "inputs" and key.name.startswith("("))
        others = self.equal | self.facts.whole | weights
        self.batches = {
            dims[0]
            for key in given
            for dims in self.dims(key).values()
            if dims and [dim for dim in dims if dim not in others] == dims[:1]
        }
        sums = (dims - self.equal for axis, dims in self.facts.summed if ranks.axis <= axis)
        self.summed = {min(dims) for dims in sums if len(dims) == 1} - (self.facts.whole - weights)
        sharded = self.direct | self.summed
        self.stretched = {dim for dim, other in self.facts.stretched if other in sharded} & weights

    def _of(self, keys: Iterable[SampleKey]) -> set[int]:
        return {self.facts.same[d] for key in keys for ds in self._dims[key].values() for d in ds}

    def dims(self, key: SampleKey) -> dict[Moment, list[int]]:
        found = self._dims.get(key, {}).items()
        return {moment: [self.facts.same[dim] for dim in dims] for moment, dims in found}


class ShardEvidence:
    def __init__(self, ranks: Comparison) -> None:
        self._ranks = ranks

    @functools.cached_property
    def _lines(self) -> list[list[_RankEvidence]]:
        lines = (line for line in self._ranks.lines.values() if len(line) > 1)
        return [[_RankEvidence(trace, self._ranks) for trace in line] for line in lines]

    @functools.cached_property
    def _placed(self) -> set[SampleKey]:
        axis: MeshAxis = self._ranks.axis
        return {key for trace in self._ranks.traces for key, on in trace.placed if axis <= on}

    def is_placed(self, key: SampleKey) -> bool:
        return key in self._placed

    def agreed(self, keys: Iterable[SampleKey]) -> Finding:
        """What holds for each of `keys`, each time that it was seen."""
        found = []
        for key in keys:
            if not (self._ranks.seen(key) is Seen.DIFFERENT or self.is_placed(key)):
                return _NOTHING
            for line in self._lines:
                series = [rank.dims(key) for rank in line]
                for moment in set(series[0]).intersection(*series[1:]):
                    found.append(_find(line, [each[moment] for each in series]))
        is_agreed = len({each.dim for each in found}) == 1
        return min(found, key=lambda each: each.evidence) if is_agreed else _NOTHING


def _find(line: Sequence[_RankEvidence], dims: Sequence[list[int]]) -> Finding:
    """`dims` has the tensor's dims on each rank of `line`."""
    if len(set(map(len, dims))) > 1:
        return _NOTHING
    found: dict[Evidence, list[int]] = {}
    for at, numbers in enumerate(zip(*dims, strict=True)):
        ranks = list(zip(line, numbers, strict=True))
        if any(dim in rank.equal for rank, dim in ranks):
            continue
        cuts = [rank.facts.cuts.get(dim, set()) for rank, dim in ranks]
        # Only the root of a scatter sees how its pieces were cut.
        if any(dim in rank.direct for rank, dim in ranks) or _follow_each_other(line, cuts):
            found.setdefault(Evidence.DIRECT, []).append(at)
        elif all(dim in rank.summed for rank, dim in ranks):
            found.setdefault(Evidence.SUMMED, []).append(at)
        elif all(dim in rank.stretched for rank, dim in ranks):
            found.setdefault(Evidence.STRETCHED, []).append(at)
        elif all(dim in rank.batches for rank, dim in ranks):
            found.setdefault(Evidence.BATCH, []).append(at)
    evidence = max(found, default=Evidence.NONE)
    candidates = found.get(evidence, [])
    return Finding(candidates[0], evidence) if len(candidates) == 1 else _NOTHING


def _follow_each_other(line: Sequence[_RankEvidence], cuts: Sequence[set[Cut]]) -> bool:
    """Whether each rank took the slice after that of the rank before it, and no other did."""
    common = set.intersection(*cuts)
    ends = cuts[0] - common
    for (before, rank), own in zip(itertools.pairwise(line), cuts[1:], strict=True):
        gap = rank.place - before.place
        ends = {x for x in own - common if any(_is_later(end, x, gap, rank.size) for end in ends)}
    return bool(ends)


def _is_later(cut: Cut, later: Cut, gap: int, ranks: int) -> bool:
    """By `gap` ranks, as in `x.chunk(ranks)[rank]` or in `x[rank::ranks]`."""
    distance = {1: cut.length * gap, ranks: gap}.get(cut.step)
    return later.step == cut.step and later.start - cut.start == distance
