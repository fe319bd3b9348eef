"""The collectives and conversions that take a tensor from one layout on a mesh to another."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from ..axis_types import AxisType, I, P, PerMeshAxisSpmdType, Shard, V
from ..mesh_axis import MeshAxis, flatten_axes, outermost_first, parts_among
from ..tensor_type import Spec


class ReshardStep(NamedTuple):
    """One `redistribute` on one axis, which may be the flattening of several."""

    axis: MeshAxis
    src: PerMeshAxisSpmdType
    dst: PerMeshAxisSpmdType


class Placement(NamedTuple):
    """A type for every axis concerned. An axis is V exactly if it is in the spec."""

    types: Mapping[MeshAxis, AxisType]
    spec: Spec


def plan(
    src: Placement, dst: Placement, flattened: Collection[MeshAxis] = ()
) -> tuple[ReshardStep, ...]:
    """The steps from `src` to `dst`. Those that shrink the local tensor come as early as they can.

    Axes that move together do so in one step, if their flattening is among `flattened`.
    """
    steps = list(_Planner(src, dst, flattened).steps())
    # What leaves the shape alone is cheapest, forward and backward, where the tensor is smallest.
    pieces = [1.0]
    for axis, before, after in steps:
        cuts = isinstance(after, Shard) - isinstance(before, Shard)
        pieces.append(pieces[-1] * math.pow(axis.size(), cuts))
    smallest = pieces.index(max(pieces))
    return (*steps[:smallest], *_unsharded_steps(src, dst, flattened), *steps[smallest:])


def _unsharded_steps(
    src: Placement, dst: Placement, flattened: Collection[MeshAxis]
) -> Iterator[ReshardStep]:
    alike: dict[tuple[AxisType, AxisType], list[MeshAxis]] = {}
    for axis in outermost_first(src.types):
        pair = src.types[axis], dst.types[axis]
        if V not in pair and pair[0] is not pair[1]:
            alike.setdefault(pair, []).append(axis)
    widest_first = sorted(outermost_first(flattened), key=lambda axis: -axis.size())
    for pair, axes in alike.items():
        for whole in widest_first:
            if parts := parts_among(whole, axes):
                axes = [axis for axis in axes if axis not in parts]
                yield ReshardStep(whole, *pair)
        yield from (ReshardStep(axis, *pair) for axis in axes)


class _Planner:
    """Each dim is a stack of axes, of which only the innermost can be taken off or put on."""

    def __init__(self, src: Placement, dst: Placement, flattened: Collection[MeshAxis]) -> None:
        self.types, self.entries = dict(src.types), list(src.spec)
        self.dst, self.flattened = dst, flattened

    def steps(self) -> Iterator[ReshardStep]:
        while tuple(self.entries) != self.dst.spec:
            yield self._cut() or self._exchange() or self._join()

    def _wanted(self, dim: int) -> tuple[MeshAxis, ...]:
        """The axes that can go onto `dim` now, in order."""
        return () if self._surplus(dim) else self.dst.spec[dim][len(self.entries[dim]) :]

    def _surplus(self, dim: int) -> tuple[MeshAxis, ...]:
        """The axes that must come off `dim`, outermost first."""
        entry, target = self.entries[dim], self.dst.spec[dim]
        kept = 0
        while kept < min(len(entry), len(target)) and entry[kept] is target[kept]:
            kept += 1
        return entry[kept:]

    def _is_one_group(self, run: Sequence[MeshAxis]) -> bool:
        if len(run) == 1:
            return True
        # A group orders its ranks by number, so the axes must nest in that order too.
        strides = [stride for axis in run for _, stride in axis._factors]
        return strides == sorted(strides, reverse=True) and flatten_axes(run) in self.flattened

    def _cut(self) -> ReshardStep | None:
        # Slicing is free, and leaves less for a reduction to send.
        for reducing in (False, True):
            for dim in range(len(self.entries)):
                wanted = self._wanted(dim)
                for run in (wanted[:count] for count in range(len(wanted), 0, -1)):
                    kind, *others = {self.types[axis] for axis in run}
                    fits = not others and kind is not V and (kind is P) == reducing
                    if fits and self._is_one_group(run):
                        return self._move(run, kind, Shard(dim))
        return None

    def _exchange(self) -> ReshardStep | None:
        for source in range(len(self.entries)):
            for run in _tails(self._surplus(source)):
                for dim in range(len(self.entries)):
                    if self._wanted(dim)[: len(run)] == run and self._is_one_group(run):
                        return self._move(run, Shard(source), Shard(dim))
        return None

    def _join(self) -> ReshardStep:
        choices = []
        for dim in range(len(self.entries)):
            for run in _tails(self._surplus(dim)):
                kind, *others = {self.dst.types[axis] for axis in run}
                if not others and self._is_one_group(run):
                    choices.append((run, dim, kind))
        # Prefer an axis that has to be gathered anyway: it may clear the way for an exchange.
        run, dim, kind = min(choices, key=lambda choice: choice[2] is V)
        # An axis that will be cut again waits as I, so that no gradient is summed on its account.
        return self._move(run, Shard(dim), I if kind is V else kind)

    def _move(
        self, run: tuple[MeshAxis, ...], src: PerMeshAxisSpmdType, dst: PerMeshAxisSpmdType
    ) -> ReshardStep:
        if isinstance(src, Shard):
            self.entries[src.dim] = self.entries[src.dim][: -len(run)]
        if isinstance(dst, Shard):
            self.entries[dst.dim] += run
        self.types.update(dict.fromkeys(run, V if isinstance(dst, Shard) else dst))
        return ReshardStep(flatten_axes(run), src, dst)


def _tails(axes: tuple[MeshAxis, ...]) -> list[tuple[MeshAxis, ...]]:
    """Longest first."""
    return [axes[start:] for start in range(len(axes))]
