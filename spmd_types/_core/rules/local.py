"""The local rules, applied to whole tensor types."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..axis_types import AxisType, I, P, R
from ..diagnostics.codes import Code
from ..diagnostics.errors import Conflict
from ..mesh_axis import MeshAxis, outermost_first
from ..tensor_type import Content, TensorType
from .axis import AxisValue, LinearGroups, combine


class Operand(NamedTuple):
    """A value that an operation's result depends on."""

    type: TensorType | None
    """None for a Python number."""
    takes_gradient: bool = False
    zero_number: bool = False

    @property
    def is_zero(self) -> bool:
        return self.zero_number if self.type is None else self.type.is_zero


def axes_in_play(
    operands: Iterable[Operand], mesh_axes: Iterable[MeshAxis]
) -> tuple[MeshAxis, ...]:
    axes = {axis for operand in operands if operand.type for axis in operand.type.axes}
    return outermost_first(axes.union(mesh_axes))


def infer_local(
    operands: Sequence[Operand],
    linear: LinearGroups,
    mesh_axes: Iterable[MeshAxis],
    *,
    strict: bool,
    shares_vary: bool = False,
) -> TensorType:
    """The type, without a spec, of an operation's result. Raises a `Conflict`."""
    axes = axes_in_play(operands, mesh_axes)
    types = [operand.type for operand in operands if operand.type is not None]
    if len(axes) > 1 and not MeshAxis.isorthogonal(*axes):
        raise Conflict(
            Code.OVERLAPPING_AXES,
            "the operands of `{op}` are typed on axes that overlap",
            culprits=[at for at, operand in enumerate(operands) if operand.type is not None],
            help="set a current mesh, or move them to one mesh with reinterpret_mesh(x, mesh)",
        )
    result: dict[MeshAxis, AxisType] = {}
    for axis in axes:
        values = [_on_axis(operand, axis) for operand in operands]
        try:
            if strict:
                _require_declared(values)
            elif any(value.kind is I and value.takes_gradient for value in values):
                values = _without_guessed_replicas(operands, values, axis)
            kind = combine(values, linear, shares_vary=shares_vary)
            if any(axis in typ.mixed for typ in types):
                _require_rearrangement(operands, linear, axis)
        except Conflict as conflict:
            conflict.axis = axis
            raise
        if kind is not None:
            result[axis] = kind
    uncertain = any(typ.open or typ.content is Content.OPAQUE for typ in types)
    if any(typ.content is Content.OPAQUE for typ in types) and len(result) < len(axes):
        labelled = _opaque_result(operands, linear, axes)
        if labelled is not None:
            return labelled
    zero = any(_is_all_zeros([operands[at] for at in group]) for group in linear)
    return TensorType.of(
        result,
        content=Content.ZERO if zero else Content.DATA,
        open=uncertain and (not axes or len(result) < len(axes)),
        literal=[axis for axis in axes if all(axis in t.literal or t.is_zero for t in types)],
        mixed=[axis for typ in types for axis in typ.mixed],
        loose=() if strict else _guessed(result, types),
    )


def _is_all_zeros(group: Sequence[Operand]) -> bool:
    # `x * 0` keeps the type of `x`, since people write it to hold `x` in the graph.
    return any(o.type is not None for o in group) and all(o.is_zero for o in group)


def _guessed(result: dict[MeshAxis, AxisType], types: Sequence[TensorType]) -> list[MeshAxis]:
    """The axes on which the result is equal across ranks only if an undeclared operand is."""
    return [
        axis
        for axis, kind in result.items()
        if kind in (R, I)
        and any(axis in t.loose or not (axis in t.axes or t.is_zero) for t in types)
    ]


def _on_axis(operand: Operand, axis: MeshAxis) -> AxisValue:
    if operand.type is None:
        return AxisValue(None, zero=operand.zero_number, number=True)
    return AxisValue(
        operand.type.known(axis),
        operand.takes_gradient,
        zero=operand.type.is_zero,
        unknown=operand.type.is_unknown_on(axis),
    )


def _without_guessed_replicas(
    operands: Sequence[Operand], values: Sequence[AxisValue], axis: MeshAxis
) -> list[AxisValue]:
    """What is only guessed to be R, as an undeclared weight of ones is, may just as well be I."""
    return [
        value._replace(kind=None) if value.kind is R and typ and axis in typ.loose else value
        for (typ, _, _), value in zip(operands, values, strict=True)
    ]


def _require_declared(values: Sequence[AxisValue]) -> None:
    for at, value in enumerate(values):
        if value.kind is None and not (value.number or value.unknown or value.zero):
            raise missing_type(at)


def missing_type(operand: int, axis: MeshAxis | None = None) -> Conflict:
    return Conflict(
        Code.MISSING_TYPE,
        "`{op}` takes {0}, which has no type on `{axis}`",
        axis,
        [operand],
        help='declare it with assert_type(x, {{"{axis}": ...}}), or leave such tensors out of '
        'the check with typecheck(strict_mode="permissive")',
    )


def _require_rearrangement(
    operands: Sequence[Operand], linear: LinearGroups, axis: MeshAxis
) -> None:
    """A mixed gradient can still be averaged, so it may be copied and packed, but not used."""
    if len(linear) != 1 or not all(
        typ and (typ.is_zero or typ.axes.get(axis) is P or axis in typ.mixed)
        for typ, _, _ in operands
    ):
        at = next(at for at, o in enumerate(operands) if o.type and axis in o.type.mixed)
        raise mixed_gradient(at, axis)


def mixed_gradient(operand: int, axis: MeshAxis) -> Conflict:
    return Conflict(
        Code.MIXED_GRADIENT,
        "`{op}` takes {0}, in which a new share was added to a gradient already summed "
        "over `{axis}`",
        axis,
        [operand],
        why="it is not the whole gradient, and summing it would count the old part once "
        "for each rank",
        help="reduce only after the last microbatch, zero the gradient between steps, "
        "or average it\neach time: with ReduceOp.AVG, or by dividing the sum in place "
        "by the number of ranks",
    )


def _opaque_result(
    operands: Sequence[Operand], linear: LinearGroups, axes: Sequence[MeshAxis]
) -> TensorType | None:
    """What the reported types give, if they fit together: shown to users, but not relied on."""
    trusted = [o._replace(type=o.type and o.type.firm()) for o in operands]
    try:
        return infer_local(trusted, linear, axes, strict=True).replace(content=Content.OPAQUE)
    except Conflict:
        return None
