"""One type for a value that comes from any of several branches or iterations."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from ..._checker.errors import refuse
from ..._checker.operands import on_mesh, read
from ..._checker.ops.plan import infer
from ..._core.axis_types import P, V
from ..._core.diagnostics.codes import Code
from ..._core.diagnostics.errors import Conflict
from ..._core.rules.local import Operand
from ..._core.rules.sharding import DimMap, Whole, propagate, require_specs
from ..._core.tensor_type import UNKNOWN, TensorType
from ..._runtime.scope import Scope
from ..._torch.functorch import requires_grad


def operands_of(scope: Scope, tensors: Sequence[Tensor], differentiable: bool) -> list[Operand]:
    """Raises a `Conflict`."""
    operands = []
    for at, tensor in enumerate(tensors):
        try:
            typ = on_mesh(scope, read(tensor))
        except Conflict as conflict:
            conflict.culprits = (at,)
            raise
        operands.append(Operand(typ, differentiable and requires_grad(tensor)))
    return operands


def sharded_results(
    scope: Scope, typ: TensorType, operands: Sequence[Operand], dims: DimMap
) -> list[TensorType]:
    """The global rules, for results that are `typ` by the local ones. Raises a `Conflict`."""
    types = [operand.type for operand in operands]
    axes = [axis for axis, kind in typ.axes.items() if kind is V and scope.is_global(axis)]
    try:
        require_specs(types, axes)
    except Conflict as conflict:
        if not scope.follows and not (types[conflict.culprits[0]] or UNKNOWN).open:
            raise
        return [typ.replace(open=True)] * len(dims.outputs)
    axes = [axis for axis in axes if any(t and axis in t.sharded for t in types)]
    return [typ.replace(spec=found.spec) for found in propagate(dims, types, axes)]


def joined_type(
    scope: Scope,
    op: str,
    choices: Sequence[Tensor],
    predicates: Sequence[Tensor] = (),
    *,
    differentiable: bool,
) -> TensorType:
    """The type of whichever of `choices` the `predicates` pick."""
    tensors, dims = [*choices, *predicates], tuple(range(choices[0].ndim))
    whole = Whole("each rank would decide from its own piece")
    try:
        operands = operands_of(scope, tensors, differentiable)
        typ = infer(scope, operands, [frozenset(range(len(choices)))])
        labels = [*([dims] * len(choices)), *((whole,) * p.ndim for p in predicates)]
        return sharded_results(scope, typ, operands, DimMap(labels, [dims]))[0]
    except Conflict as conflict:
        refuse(scope, _reworded(conflict), op, tensors)
        return UNKNOWN


def _reworded(conflict: Conflict) -> Conflict:
    if conflict.code is not Code.PARTIAL_AFFINE:
        return conflict
    return Conflict(
        conflict.code,
        f"`{{op}}` needs one type for {{0}}, which is a pending sum ({P!r}) on `{{axis}}`, "
        "and {1}, which is a whole value",
        conflict.axis,
        conflict.culprits,
        why="summing over the ranks would be right for one, and count the other once for each rank",
        help='sum the first, or make the second a pending sum: convert(x, "{axis}", src=R, dst=P)',
    )
