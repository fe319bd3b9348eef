"""The optimizer's step and the gradient scaler. Their ops are checked too; this says it better."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Final

import torch
from torch import Tensor

from ..._core.axis_types import I, P, R, V
from ..._core.diagnostics.codes import Code
from ..._core.diagnostics.errors import Conflict
from ..._core.mesh_axis import MeshAxis
from ..._core.rules.local import mixed_gradient
from ..._core.tensor_type import UNKNOWN, TensorType
from ..._runtime import memory
from ..._runtime.control import is_checking
from ..._runtime.scope import Scope, current_scope
from ..._runtime.tags import Transient, is_dtensor, own_type
from ..._runtime.tracebacks import api_boundary
from ..errors import refuse
from ..mode import unchecked
from ..operands import read, relied_on
from ..routes import handles
from ..session import session_of
from .gradients import aligned, current_gradient, gradient_of, stamp_gradient

_HELD_BACK: Final = "_spmd_held_back"


class _HeldBack(Transient):
    __slots__ = ("axis",)

    def __init__(self, axis: Callable[[], MeshAxis | None]) -> None:
        self.axis = axis


def hold_back(parameter: Tensor, axis: Callable[[], MeshAxis | None]) -> None:
    """Note that a wrapper keeps this parameter's gradients out of `.grad` until it reduces them.

    At each step, `axis()` is the axis over which such a gradient has yet to be reduced.
    """
    setattr(parameter, _HELD_BACK, _HeldBack(axis))


@api_boundary
def before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    scope = current_scope()
    if scope.session is None:
        return
    session_of(scope).notify(scope, "before_step", optimizer)
    # A closure, a hook or a subclass may yet compute or reduce the gradients.
    takes_them_as_they_are = (
        type(optimizer).__module__.startswith("torch.optim")
        and not any(map(callable, (*args[1:], *kwargs.values())))
        and not optimizer._optimizer_step_pre_hooks
    )
    if takes_them_as_they_are and is_checking(scope):
        with unchecked(scope):
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    _check_gradient(scope, parameter)


def after_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    scope = current_scope()
    if scope.session is not None:
        session_of(scope).notify(scope, "after_step", optimizer)


def _check_gradient(scope: Scope, parameter: Tensor) -> None:
    held = getattr(parameter, _HELD_BACK, None)
    if isinstance(held, _HeldBack) and (waiting := held.axis()) and waiting.size() > 1:
        refuse(scope, _held_back(waiting), "optimizer.step", [parameter])
        return
    holder: Any = parameter
    grad: Any = gradient_of(parameter)
    if is_dtensor(parameter) and is_dtensor(grad):
        # Only the axes beyond their mesh are ours to check.
        holder, grad = holder._local_tensor, grad._local_tensor
        found = read(grad) if memory.holds_gradient(grad) else None
    else:
        found = current_gradient(parameter)
        if found is not None and (axis := _merged_shards(own_type(parameter), found)):
            refuse(scope, _same_update(axis), "optimizer.step", [parameter, grad], others=[grad])
            stamp_gradient(grad, UNKNOWN)
            return
    if found is not None and grad is not None:
        check_update(scope, parameter, relied_on(scope, own_type(holder)), grad, found)


def check_update(
    scope: Scope, parameter: Tensor, typ: TensorType, grad: Tensor, found: TensorType
) -> None:
    """Refuse to update a parameter of type `typ` with a gradient of type `found`."""
    if found.is_zero:
        return
    found = aligned(relied_on(scope, found), typ)
    for axis, kind in typ.axes.items():
        if conflict := _objection(axis, kind, found):
            refuse(scope, conflict, "optimizer.step", [parameter, grad], others=[grad])
            stamp_gradient(grad, UNKNOWN)
            return


def _merged_shards(typ: TensorType | None, gradient: TensorType) -> MeshAxis | None:
    """An axis that shards the parameter, but on which its gradient was made the same."""
    if typ is None or gradient.is_zero:
        return None
    equal = (axis for axis in typ.sharded if gradient.known(axis) is R)
    return next((a for a in equal if a not in gradient.literal | gradient.loose), None)


def _same_update(axis: MeshAxis) -> Conflict:
    return Conflict(
        Code.PARAMETER_OVERWRITTEN,
        "the optimizer would update {0}, which `{axis}` shards, with a gradient that is the "
        "same on every rank of `{axis}`",
        axis,
        [0],
        why="the gradients of different shards were combined",
        help="reduce a gradient only over the axes on which its parameter is R",
    )


def _held_back(axis: MeshAxis) -> Conflict:
    return Conflict(
        Code.UNREDUCED_GRADIENT,
        "the optimizer would update {0} while FSDP holds a gradient for it that is not "
        "reduced over `{axis}`",
        axis,
        [0],
        why="the step would leave that gradient out",
        help="turn set_requires_gradient_sync and set_requires_all_reduce back on before the "
        "last backward",
    )


def _objection(axis: MeshAxis, kind: Any, gradient: TensorType) -> Conflict | None:
    drift = (
        "the ranks of `{axis}` would apply different updates, and their copies would drift apart"
    )
    if axis in gradient.mixed:
        return mixed_gradient(1, axis)
    if gradient.known(axis) is P and kind is not P:
        return Conflict(
            Code.UNREDUCED_GRADIENT,
            "the optimizer would update {0} with a gradient that is not summed over `{axis}`",
            axis,
            [0],
            why=drift,
            help="call dist.all_reduce(p.grad, group={axis}) before the step, or declare the "
            'weight I on `{axis}`\nand pass it through convert(weight, "{axis}", src=I, dst=R)',
            advises_all_reduce=True,
        )
    if gradient.known(axis) is V and kind in (R, I):
        return Conflict(
            Code.PARAMETER_OVERWRITTEN,
            f"the optimizer would update {{0}}, which is {kind!r} on `{{axis}}`, "
            "with a gradient that varies there",
            axis,
            [0],
            why=drift,
            help="if it was clipped, first sum the sharded gradients' squared norms over `{axis}`",
        )
    return None


@handles(torch._amp_foreach_non_finite_check_and_unscale_)
def _unscale(scope: Scope, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Scaling is linear, but whether a rank finds an overflow depends on what it holds."""
    given = dict(zip(("self", "found_inf", "inv_scale"), args, strict=False)) | kwargs
    grads = [grad for grad in given["self"] if not is_dtensor(grad)]
    flag, types = given["found_inf"], [relied_on(scope, read(grad)) for grad in grads]
    before = (read(flag) or UNKNOWN).firm()
    result = func(*args, **kwargs)
    varying = {
        axis: V
        for typ in types
        for axis, kind in aligned(typ, before).axes.items()
        if kind in (V, P) and axis in before.axes and not typ.is_zero
    }
    memory.record_write(flag, before.with_axes(varying).replace(open=before.open or bool(varying)))
    for grad in grads:
        if memory.memory_of(grad) is not None:
            memory.note_version(grad)
    return result
