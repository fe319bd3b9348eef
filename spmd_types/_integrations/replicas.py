"""What DDP, FSDP and Megatron's DDP share: each keeps replicas equal along its own axes."""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor

from .._core.axis_types import I, P, R
from .._core.diagnostics.codes import Code
from .._core.diagnostics.errors import Conflict
from .._core.mesh_axis import MeshAxis
from .._core.tensor_type import EMPTY, TensorType
from . import sdk


def reduced(gradient: TensorType, axes: Iterable[MeshAxis]) -> TensorType:
    """The type of a gradient once it is averaged over `axes`."""
    axes = list(axes)
    inside = [a for a, kind in gradient.axes.items() if kind is P and any(a <= b for b in axes)]
    return gradient.with_axes(dict.fromkeys(inside, R))


def unequal_axes(typ: TensorType, axis: MeshAxis) -> list[MeshAxis]:
    """The parts of `axis` on which a tensor of this type differs between ranks."""
    return [part for part, kind in typ.axes.items() if kind not in (R, I) and part <= axis]


def require_replicated(scope: sdk.Scope, parameter: Tensor, axis: MeshAxis, wrapper: str) -> None:
    typ = (sdk.own_type(parameter) or EMPTY).firm().certain()
    for part in unequal_axes(typ, axis)[:1]:
        conflict = Conflict(
            Code.PARAMETER_OVERWRITTEN,
            f"`{{op}}` treats {{0}} as the same on all ranks of `{{axis}}`, "
            f"but it is {typ.label(part)} there",
            part,
            [0],
            why="it would average the gradients of different parameters",
            help="give the wrapper a group without `{axis}`, or have it ignore this parameter",
        )
        sdk.refuse(scope, conflict, wrapper, [parameter])
