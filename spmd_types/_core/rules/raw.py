"""What a call of `torch.distributed` does to a tensor's type."""

from __future__ import annotations

import functools
from typing import NamedTuple

from ..axis_types import I, P, R, V
from ..diagnostics.codes import Code
from ..diagnostics.errors import Conflict
from ..distributed_calls import REPLICATING, Kind
from ..mesh import Mesh, move_to_mesh
from ..mesh_axis import MeshAxis, remainder
from ..tensor_type import UNKNOWN, Content, TensorType
from .local import missing_type, mixed_gradient
from .moves import locate_axis, summed_twice


class RawCall(NamedTuple):
    kind: Kind
    axis: MeshAxis
    reduction: str | None = None
    takes_gradient: bool = False
    """Whether it has a backward, which for all of them is the backward of a result that is R."""
    is_divided_later: bool = False
    """Whether the program has been seen to divide such sums by the number of ranks."""


@functools.lru_cache(maxsize=4096)
def raw_result(typ: TensorType, call: RawCall, mesh: Mesh | None, *, strict: bool) -> TensorType:
    """The type of the output, for an input of type `typ`. Raises a `Conflict` about operand 0."""
    if typ.content is Content.OPAQUE or (typ.is_zero and call.kind is Kind.BROADCAST):
        typ = UNKNOWN  # On a rank that receives, the buffer says nothing of what arrives.
    if call.axis.size() == 1:
        return typ
    typ, parts = _locate(typ, call.axis, mesh)
    for part in parts:
        if part in typ.axes:
            _check_input(typ, call, part)
        elif strict and not (typ.open or typ.is_zero or call.kind is Kind.BROADCAST):
            raise missing_type(0, part)
    known = [part for part in parts if part in typ.axes or mesh is None or part in mesh.axes]
    # Other ranks need not hold zeros.
    typ = typ.firm().replace(literal=typ.axes) if typ.is_zero else typ
    result = typ.with_axes(dict.fromkeys(known, R if call.kind in REPLICATING else V))
    result = result.replace(mixed=typ.mixed) if call.reduction == "sum" else result
    return _merged(result, mesh) if parts[0] not in (mesh.axes if mesh else parts) else result


def _merged(typ: TensorType, mesh: Mesh | None) -> TensorType:
    """`typ` on the mesh again, if the parts of an axis that was split have come to agree."""
    try:
        return move_to_mesh(typ, mesh.axes, lambda _: False) if mesh else typ
    except Conflict:
        return typ


def _locate(
    typ: TensorType, axis: MeshAxis, mesh: Mesh | None
) -> tuple[TensorType, tuple[MeshAxis, ...]]:
    try:
        return locate_axis(typ, axis, mesh, lambda _: False)
    except Conflict:
        # A group may span more than the types speak of, as the world does over pipeline stages.
        inside = tuple(other for other in typ.axes if other <= axis)
        if inside and all(other in inside or axis.isorthogonal(other) for other in typ.axes):
            return typ, inside
        # Or it may span less, as the ranks of one node do.
        for whole in typ.axes:
            if (rest := remainder(whole, axis)) and whole not in typ.sharded:
                finer = [*(other for other in typ.axes if other is not whole), rest, axis]
                return move_to_mesh(typ, finer, lambda _: False), (axis,)
        raise


def _check_input(typ: TensorType, call: RawCall, axis: MeshAxis) -> None:
    found, reduction = typ.axes[axis], call.reduction
    if found is I and call.takes_gradient:
        raise gradient_not_summed(axis)
    if typ.is_zero or (reduction in ("avg", "premul_sum") and (found is P or not typ.mixed)):
        return
    is_average = call.is_divided_later and (call.kind, reduction) == (Kind.ALL_REDUCE, "sum")
    if axis in typ.mixed and not (is_average and found is P):
        raise mixed_gradient(0, axis)
    if reduction == "sum":
        if found in (R, I) and axis not in typ.literal:
            raise summed_twice(found, axis)
    elif found is P:
        taken = f"the {reduction.upper()} of" if reduction else "the values of"
        raise Conflict(
            Code.WRONG_SOURCE,
            f"`{{op}}` takes {taken} {{0}}, which is a pending sum (P) on `{{axis}}`",
            axis,
            [0],
            why="each rank holds only a share of it, which means nothing by itself",
            help="sum it over `{axis}` first",
        )


def gradient_not_summed(axis: MeshAxis) -> Conflict:
    return Conflict(
        Code.INVARIANT_MIXED,
        "`{op}` takes {0}, which is I on `{axis}` and takes a gradient",
        axis,
        [0],
        why="its backward gives each rank only its own share of that gradient",
        help='pass {0} through convert(x, "{axis}", src=I, dst=R), whose backward sums them',
    )


def _position(axis: MeshAxis, offset: int) -> list[int]:
    return [offset // stride % size for size, stride in axis._factors]


def received(
    buffer: TensorType | None, axis: MeshAxis, mesh: Mesh | None, ranks: tuple[int, int] | None
) -> TensorType:
    """The type of what arrives in a buffer. `ranks` are the offsets of receiver and sender."""
    is_annotated = buffer is not None and buffer.content is Content.DATA and not buffer.literal
    typ = buffer if buffer is not None and is_annotated and buffer.axes else UNKNOWN
    if mesh is not None:
        try:
            typ = move_to_mesh(typ, mesh.axes, lambda _: False)
        except Conflict:
            mesh = None
    axes = mesh.axes if mesh is not None else tuple(typ.axes) or (axis,)
    parts = [part for part in axes if part.size() > 1 and not part.isorthogonal(axis)]
    if ranks is not None and parts != [axis]:
        # Of a group that spans several axes, it crosses only those on which the two differ.
        parts = [part for part in parts if _position(part, ranks[0]) != _position(part, ranks[1])]
    return typ.with_axes(dict.fromkeys(parts, V))
