"""From a profile's words to a tensor's type."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from ..._core.axis_types import AxisType, P, R, V
from ..._core.diagnostics.errors import Conflict
from ..._core.mesh import move_to_mesh
from ..._core.mesh_axis import MeshAxis
from ..._core.tensor_type import EMPTY, UNKNOWN, TensorType
from ..._runtime import memory
from ..._runtime.annotations.tensors import relabel
from ..._runtime.scope import Scope
from ..._runtime.tags import OriginKind, origin_of
from ..observer import PROFILED, stated_axes
from ..profile import EQUAL, Words, only, sharded_dims


def kind_of(words: Words | None, takes_gradient: bool) -> AxisType | None:
    """R and I are alike where no gradient flows. Where one does, neither is guessed."""
    word = only(words)
    if word == EQUAL:
        return None if takes_gradient else R
    return None if word is None else AxisType(word)


class Shards(NamedTuple):
    own_losses: frozenset[MeshAxis] = frozenset()
    """Where each rank has a loss of its own, there is no one global program to hold it to."""

    def dims(self, scope: Scope, types: Mapping[MeshAxis, Words]) -> dict[MeshAxis, int]:
        dims = sharded_dims(types).items()
        return {a: dim for a, dim in dims if not (a in self.own_losses and scope.is_global(a))}


def type_on_mesh(scope: Scope, tensor: Tensor) -> TensorType:
    typ = memory.type_of(tensor) or EMPTY
    try:
        return move_to_mesh(typ, scope.mesh_axes, lambda _: False)
    except Conflict:
        return UNKNOWN


def with_dims(typ: TensorType, dims: Mapping[MeshAxis, int], ndim: int) -> TensorType:
    """`typ`, sharded along those of `dims` that it has and that are still free."""
    spec = list(typ.spec or [()] * ndim)
    for axis, dim in dims.items():
        if axis not in typ.sharded and dim < len(spec) and not spec[dim]:
            spec[dim] = (axis,) * (typ.axes.get(axis) is V)
    return typ.replace(spec=tuple(spec)) if any(spec) else typ


def with_kinds(
    scope: Scope, tensor: Tensor, kinds: Mapping[MeshAxis, AxisType], dims: Mapping[MeshAxis, int]
) -> TensorType:
    typ = type_on_mesh(scope, tensor).firm().with_axes(kinds)
    typ = with_dims(typ, {axis: dim for axis, dim in dims.items() if axis in kinds}, tensor.ndim)
    # Neither the profile nor what follows from it has to say which dim an axis shards.
    is_unsharded = not scope.local and bool({V, P} & set(kinds.values()))
    return typ.replace(open=is_unsharded or (typ.open and len(typ.axes) < len(scope.mesh_axes)))


def give(
    scope: Scope,
    tensor: Tensor,
    kinds: Mapping[MeshAxis, AxisType],
    dims: Mapping[MeshAxis, int] = {},
) -> None:
    if not kinds:
        return
    typ, origin = with_kinds(scope, tensor, kinds, dims), origin_of(tensor)
    if origin and stated_axes(tensor):
        relabel(tensor, memory.type_of(tensor), typ, origin.what, origin.kind)
    else:
        relabel(tensor, memory.type_of(tensor), typ, PROFILED, OriginKind.PROFILED)
