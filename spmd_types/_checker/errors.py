"""Turning a rule's objection into an error in the user's own names."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from .._core.axis_types import P
from .._core.diagnostics.codes import Code
from .._core.diagnostics.errors import Conflict, SpmdTypeError
from .._core.mesh_axis import MeshAxis
from .._runtime import memory
from .._runtime.naming import describe, input_at, module_name, name_of, tabulate
from .._runtime.scalar import Scalar
from .._runtime.scope import Phase, Scope, fail
from .._torch.frames import called_from
from .own_losses import MISUSES_OF_P

_MOST_ARGUMENTS_SHOWN = 12
_ROLES = {"backward": ("the loss", "the seed"), "optimizer.step": ("a parameter", "its gradient")}
_MIXES_WITH_V = (Code.INVARIANT_MIXED, Code.PARTIAL_VARYING)


def refuse(
    scope: Scope,
    conflict: Conflict,
    op: str,
    operands: Sequence[Any],
    call: tuple[Sequence[Any], dict[str, Any]] | None = None,
    others: Sequence[Any] = (),
    *,
    is_traced: bool = False,
) -> None:
    """Report `conflict`. If this returns, the caller must recover.

    `others` are more values worth showing. `is_traced` says that the caller sees to it that the
    parameters which the error reaches are not verified; otherwise none is.
    """
    if scope.phase is Phase.FORWARD:
        scope.function.tolerate(conflict, op)
        return
    error = _error(scope, conflict, op, operands, call, others)
    ledger = getattr(scope.session, "ledger", None)
    if ledger is None or not is_traced:
        fail(scope, error)
        return
    with ledger.pinning(error.diagnostic.code, [operands[at] for at in conflict.culprits]):
        fail(scope, error)


def _error(
    scope: Scope,
    conflict: Conflict,
    op: str,
    operands: Sequence[Any],
    call: tuple[Sequence[Any], dict[str, Any]] | None,
    others: Sequence[Any],
) -> SpmdTypeError:
    names = [""] * len(operands)
    own_names = {at: _own_name(operands[at]) for at in conflict.culprits}
    for at, name in own_names.items():
        role = _ROLES[op][at] if op in _ROLES and not name else None
        names[at] = name or role or _stand_in_name(operands[at], at, len(operands))
    rows = [(names[at], operands[at]) for at in dict.fromkeys(conflict.culprits)]
    rows += [
        (_own_name(value) or _stand_in_name(value, at + 1, 2), value)
        for at, value in enumerate(others)
    ]
    if conflict.code in _MIXES_WITH_V and op == "mul" and called_from("torch.amp.grad_scaler"):
        conflict = _as_varying_scale(conflict)
    elif conflict.code in MISUSES_OF_P:
        conflict = _as_unreduced(conflict, operands, names, own_names)
    elif conflict.code is Code.MISSING_TYPE and isinstance(rows[0][1], Parameter):
        conflict = _as_undeclared_parameter(conflict)
    _advise_on_wrapper(scope, conflict)
    notes = tabulate([row for row in rows if isinstance(row[1], (Tensor, Scalar))])
    if module := module_name():
        notes.append(f"in module `{module}`")
    error = conflict.error(op, names, notes)
    if call is not None:
        error.context = _context(scope, op, *call)
    return error


def _own_name(value: Any) -> str | None:
    if not isinstance(value, Tensor):
        return None
    name = name_of(value, search_heap=memory.holds_gradient(value))
    return f"`{name}`" if name else None


def _stand_in_name(value: Any, at: int, count: int) -> str:
    if not isinstance(value, Tensor):
        return repr(value) if isinstance(value, Scalar) else f"the number {value}"
    return "its input" if count == 1 else input_at(at)


def _as_unreduced(
    conflict: Conflict, operands: Sequence[Any], names: list[str], own_names: dict[int, str | None]
) -> Conflict:
    at, axis = conflict.culprits[0], conflict.axis
    typ = memory.type_of(operands[at])
    if not (axis and typ and typ.axes.get(axis) is P and memory.holds_gradient(operands[at])):
        return conflict
    if not own_names[at]:
        names[at] = f"in {names[at]}"
    return unreduced_gradient(at, axis)


def _advise_on_wrapper(scope: Scope, conflict: Conflict) -> None:
    """Where a wrapper owns the axis, an all-reduce by hand is seldom the cure."""
    axis, wrapped = conflict.axis, scope.session.wrapped_axes if scope.session else ()
    if axis and conflict.advises_all_reduce and any(axis <= a for a in wrapped):
        conflict.help = (
            "DDP or FSDP reduces over `{axis}`, but did not reduce this gradient: put the\n"
            "parameter in the wrapper, call the wrapper and not its module, make the last "
            "pass\noutside no_sync(), and give DDP find_unused_parameters=True if some are unused"
        )


def _as_varying_scale(conflict: Conflict) -> Conflict:
    return Conflict(
        conflict.code,
        "GradScaler multiplies the loss by a scale that may differ across `{axis}`",
        conflict.axis,
        conflict.culprits,
        why="each rank looked for overflows in its own gradients, so only some may skip a step",
        help="sum replicated gradients before unscale_; for sharded ones, use ShardedGradScaler "
        "with a process_group that spans `{axis}`",
    )


def _as_undeclared_parameter(conflict: Conflict) -> Conflict:
    return Conflict(
        conflict.code,
        conflict.message,
        conflict.axis,
        conflict.culprits,
        help='declare it with spmd.annotate(model, {{"*": {{"{axis}": ...}}}}) or assert_type, '
        "once nothing\nwill replace it; "
        'or leave it out of the check with typecheck(strict_mode="permissive")',
    )


def unreduced_gradient(at: int, axis: MeshAxis) -> Conflict:
    return Conflict(
        Code.UNREDUCED_GRADIENT,
        "`{op}` uses the gradient {0} before it is summed over `{axis}`",
        axis,
        [at],
        why="each rank holds only its own share of that gradient",
        help="call dist.all_reduce(p.grad, group={group}) first",
        advises_all_reduce=True,
    )


def _context(scope: Scope, op: str, args: Sequence[Any], kwargs: dict[str, Any]) -> str:
    shown = [*map(_show, args), *(f"{name}={_show(value)}" for name, value in kwargs.items())]
    mesh = "no current mesh" if scope.mesh is None else f"the mesh {scope.mesh}"
    return f"In {op}({', '.join(shown)}), with {mesh}."


def _show(value: Any) -> str:
    if isinstance(value, Tensor):
        return describe(value)
    if isinstance(value, (list, tuple)):
        more = ["..."] if len(value) > _MOST_ARGUMENTS_SHOWN else []
        return "[" + ", ".join([*map(_show, value[:_MOST_ARGUMENTS_SHOWN]), *more]) + "]"
    return repr(value)[:80]
