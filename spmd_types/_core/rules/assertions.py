"""How a declaration refines the type that a tensor already has."""

from __future__ import annotations

import functools

from ..axis_types import P, V
from ..diagnostics.codes import Code
from ..diagnostics.errors import Conflict, verbatim
from ..mesh import require_orthogonal
from ..mesh_axis import MeshAxis, axis_label
from ..tensor_type import UNKNOWN, Content, Spec, TensorType
from .transitions import redistribution


@functools.lru_cache(maxsize=4096)
def refine(current: TensorType, declared: TensorType) -> TensorType:
    """The type after `assert_type`. Raises a `Conflict` about operand 0."""
    # Each rank may have made its literal from numbers of its own, as when it collates a batch.
    free = {axis for axis in current.literal if declared.axes.get(axis) is V}
    current = UNKNOWN if current.content is Content.OPAQUE else current.firm()
    require_orthogonal({*current.axes, *declared.axes})
    for axis, wanted in declared.axes.items():
        found = current.axes.get(axis, wanted)
        if found is not wanted and (found, wanted) != (V, P) and axis not in current.loose | free:
            call = f'{redistribution(found, wanted)}(x, "{{axis}}", src={found!r}, dst={wanted!r})'
            raise Conflict(
                Code.ASSERTION_FAILED,
                f"{{0}} is {current.label(axis)} on `{{axis}}`, "
                f"but is asserted to be {declared.label(axis)}",
                axis,
                [0],
                help=f"if the assertion is right, a call is missing before it: {call}",
            )
    kept = current.with_axes(declared.axes).replace(mixed=current.mixed)
    return kept.replace(spec=_refine_spec(kept, declared))


def _refine_spec(current: TensorType, declared: TensorType) -> Spec | None:
    if current.spec is None or declared.spec is None or len(current.spec) != len(declared.spec):
        return current.spec if declared.spec is None else declared.spec
    for dim, (old, new) in enumerate(zip(current.spec, declared.spec, strict=True)):
        elsewhere = [axis for axis in new if current.sharded.get(axis, dim) != dim]
        if elsewhere:
            axis = elsewhere[0]
            raise Conflict(
                Code.ASSERTION_FAILED,
                f"{{0}} is {current.label(axis)} on `{{axis}}`, but is asserted to be S({dim})",
                axis,
                [0],
            )
        if old and new and old != new:
            raise Conflict(
                Code.ASSERTION_FAILED,
                f"dim {dim} of {{0}} is split by {_order(old)}, "
                f"but is asserted to be split by {_order(new)}",
                new[0],
                [0],
                help="a PartitionSpec entry lists every axis on its dim, outermost first",
            )
    return tuple(old or new for old, new in zip(current.spec, declared.spec, strict=True))


def _order(entry: tuple[MeshAxis, ...]) -> str:
    return verbatim(" then ".join(f"`{axis_label(axis)}`" for axis in entry))
