"""What a run has done on each axis so far. Some rules allow a thing only with that evidence."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from .._core.distributed_calls import Kind
from .._core.mesh import Mesh
from .._core.mesh_axis import MeshAxis, outermost_first, parts_among
from .._core.tensor_type import TensorType
from .._runtime import memory
from .._runtime.scope import Scope


class Traffic:
    def __init__(self) -> None:
        self._used: set[MeshAxis] = set()
        self._owners: set[MeshAxis] = set()
        self._exchanges: set[MeshAxis] = set()
        self.divisors: set[float] = set()
        """The numbers by which summed gradients have been divided, since the last update."""

    def note(self, kind: str, axis: MeshAxis, sources: Sequence[Tensor]) -> None:
        self._used.add(axis)
        if kind == Kind.ALL_TO_ALL:
            self._exchanges.add(axis)
        elif kind in (Kind.REDUCE, Kind.REDUCE_SCATTER) and any(
            map(memory.holds_gradient, sources)
        ):
            self._owners.add(axis)

    @staticmethod
    def must_hear(kind: str, gradless: bool) -> bool:
        """Whether such a call is evidence, and so must not take the memo's shortcut."""
        return kind == Kind.ALL_TO_ALL or (kind == Kind.REDUCE_SCATTER and gradless)

    def has_owners(self, axis: MeshAxis) -> bool:
        """Whether the sum of some gradient went to only one rank of `axis`, as under ZeRO."""
        return any(axis <= each for each in self._owners)

    def has_experts(self, axis: MeshAxis) -> bool:
        """Whether its ranks have exchanged data with each other, as tokens are."""
        return any(axis <= each for each in self._exchanges)

    def is_averaged(self, axis: MeshAxis) -> bool:
        return axis.size() in self.divisors

    def has_used(self, axis: MeshAxis) -> bool:
        return axis in self._used


def traffic_of(scope: Scope) -> Traffic:
    session: Any = scope.session
    traffic: Traffic = session.traffic
    return traffic


def finer_mesh(scope: Scope, types: Iterable[TensorType | None]) -> Mesh | None:
    """The mesh in which the axes are split as raw collectives have split them in `types`."""
    if scope.mesh is None or scope.session is None:
        return None
    foreign = {axis for typ in types if typ for axis in typ.axes} - set(scope.mesh.axes)
    if not any(map(traffic_of(scope).has_used, foreign)):
        return None
    axes = [part for axis in scope.mesh.axes for part in parts_among(axis, foreign) or (axis,)]
    return dataclasses.replace(scope.mesh, axes=outermost_first(axes))
