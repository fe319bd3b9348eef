"""One type for a value that comes from any of several branches or iterations."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from ..._core.axis_types import P
from ..._core.diagnostics.codes import Code
from ..._core.diagnostics.errors import Conflict
from ..._core.rules.sharding import DimMap, Whole
from ..._core.tensor_type import UNKNOWN, TensorType
from .. import sdk
from ..sdk import Scope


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
        operands = sdk.operands_of(scope, tensors, differentiable)
        typ = sdk.infer(scope, operands, [frozenset(range(len(choices)))])
        labels = [*([dims] * len(choices)), *((whole,) * p.ndim for p in predicates)]
        return sdk.infer_sharded(scope, typ, operands, DimMap(labels, [dims]))
    except Conflict as conflict:
        sdk.refuse(scope, _reworded(conflict), op, tensors)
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
