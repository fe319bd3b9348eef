"""The optimizer's step and the gradient scaler. Their ops are checked too; this says it better."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Final

import torch
from torch import Tensor

from ..._core.axis_types import I, P, R, V
from ..._core.diagnostics.codes import Code
from ..._core.diagnostics.errors import Conflict
from ..._core.mesh_axis import MeshAxis, parts_among
from ..._core.rules.local import mixed_gradient
from ..._core.tensor_type import UNKNOWN, TensorType
from ..._runtime import memory
from ..._runtime.control import is_checking
from ..._runtime.scope import Scope, current_scope
from ..._runtime.tags import Transient, is_dtensor, own_type
from ..._runtime.tracebacks import api_boundary
from ..._torch.frames import own_code_location
from ..errors import refuse
from ..mode import unchecked
from ..numbers.uses import check_step
from ..operands import read, relied_on
from ..routes import handles
from ..session import session_of
from ..verdict import doubts
from ..verdict.ledger import refusal_of
from ..verdict.trails import local_part, trail_of
from ..verdict.updates import (
    NO_AXES,
    Axes,
    account,
    account_idle,
    account_unknown,
    certain_axes,
    held_by,
    placed_axes,
)
from .gradients import aligned, current_gradient, gradient_of, stamp_gradient

_HELD_BACK: Final = "_spmd_held_back"
_PYTORCHS_OPTIMIZERS: Final = ("torch.optim", "torch.distributed.optim")


class _HeldBack(Transient):
    __slots__ = ("axis",)

    def __init__(self, axis: Callable[[], MeshAxis | None]) -> None:
        self.axis = axis


def hold_back(parameter: Tensor, axis: Callable[[], MeshAxis | None]) -> None:
    """Note that a wrapper keeps this parameter's gradients out of `.grad` until it reduces them.

    At each step, `axis()` is the axis over which such a gradient has yet to be reduced.
    """
    setattr(parameter, _HELD_BACK, _HeldBack(axis))


def note_optimizer(optimizer: torch.optim.Optimizer) -> None:
    """It has just been made. Its parameters are unknown unless it makes a step."""
    scope = current_scope()
    if scope.session is not None and session_of(scope).keeps_verdict:
        session_of(scope).ledger.unstepped[id(optimizer)] = optimizer, own_code_location()


def _takes_gradients_as_they_are(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> bool:
    """A closure, a hook or a subclass may yet compute or reduce them."""
    return (
        type(optimizer).__module__.startswith("torch.optim")
        and not any(map(callable, (*args[1:], *kwargs.values())))
        and not optimizer._optimizer_step_pre_hooks
    )


@api_boundary
def before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    scope = current_scope()
    if scope.session is None:
        return
    session = session_of(scope)
    session.notify(scope, "before_step", optimizer)
    session.ledger.unstepped.pop(id(optimizer), None)
    if session.ledger.is_delegated:
        return
    checking = is_checking(scope)
    with unchecked(scope):
        doubt = check_step(scope, optimizer) if checking else None
        for parameter in held_by(scope, optimizer):
            trail_of(parameter).written_on = None
            if doubt is not None:
                account_unknown(scope, parameter, doubt)
            if not checking:
                account_unknown(scope, parameter, doubts.UNSEEN_UPDATE)
            elif _takes_gradients_as_they_are(optimizer, args, kwargs):
                _check_gradient(scope, parameter)


def after_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    scope = current_scope()
    if scope.session is None:
        return
    session = session_of(scope)
    is_due = not _takes_gradients_as_they_are(optimizer, args, kwargs)
    if is_due and is_checking(scope) and not session.ledger.is_delegated:
        is_pytorchs = type(optimizer).__module__.startswith(_PYTORCHS_OPTIMIZERS)
        with unchecked(scope):
            for parameter in held_by(scope, optimizer):
                _account_afterwards(scope, parameter, is_pytorchs)
    session.notify(scope, "after_step", optimizer)


def _account_afterwards(scope: Scope, parameter: Tensor, is_pytorchs: bool) -> None:
    """The step's own ops have been checked, and any error in them reported."""
    trail, own = trail_of(parameter), _typed_axes(parameter)
    if trail.is_spent and trail.is_reached:  # It wraps an optimizer that has been judged.
        return
    grad, found = _gradient_and_type(parameter)
    if grad is not None and (is_pytorchs or is_dtensor(parameter)):
        typ = relied_on(scope, own_type(local_part(parameter)))
        conflict = found and _first_objection(typ, aligned(relied_on(scope, found), typ))
        given = NO_AXES if conflict else _gradient_axes(parameter, found)
        account(scope, parameter, own, given, code=refusal_of(grad))
    elif trail.written_on is not None:
        account(scope, parameter, own, trail.written_on, code=refusal_of(grad))
    elif grad is not None:
        account_unknown(scope, parameter, doubts.OPAQUE_UPDATE)
    else:
        account_idle(scope, parameter, doubts.NO_GRADIENT)


def _gradient_and_type(parameter: Tensor) -> tuple[Tensor | None, TensorType | None]:
    """Of DTensors, only the axes beyond their mesh are ours to check."""
    grad: Any = gradient_of(parameter)
    if is_dtensor(parameter) and is_dtensor(grad):
        local = grad._local_tensor
        return local, read(local) if memory.holds_gradient(local) else None
    return grad, current_gradient(parameter)


def _typed_axes(parameter: Tensor) -> Axes:
    return placed_axes(parameter) | certain_axes(own_type(local_part(parameter)))


def _gradient_axes(parameter: Tensor, found: TensorType | None) -> Axes:
    if found is not None and found.is_zero:
        return _typed_axes(parameter)
    return placed_axes(parameter) | certain_axes(found)


def _check_gradient(scope: Scope, parameter: Tensor) -> None:
    held = getattr(parameter, _HELD_BACK, None)
    if isinstance(held, _HeldBack) and (waiting := held.axis()) and waiting.size() > 1:
        _refuse_update(scope, _held_back(waiting), parameter)
        return
    grad, found = _gradient_and_type(parameter)
    if grad is None:
        account_idle(scope, parameter, doubts.NO_GRADIENT)
    elif found and not is_dtensor(parameter) and (axis := _merged_shards(scope, parameter, found)):
        _refuse_update(scope, _same_update(axis), parameter, grad)
    else:
        typ = relied_on(scope, own_type(local_part(parameter)))
        if found is not None:  # An owner's update is judged when the parameter is next used.
            owned = [a for a, kind in typ.axes.items() if kind in (R, I) and found.known(a) is V]
            has_owners = session_of(scope).traffic.has_owners
            found = found.with_axes(dict.fromkeys(filter(has_owners, owned), R))
        check_update(scope, parameter, typ, grad, found or UNKNOWN)


def check_update(
    scope: Scope, parameter: Tensor, typ: TensorType, grad: Tensor, found: TensorType
) -> None:
    """Refuse to update a parameter of type `typ` with a gradient of type `found`, or account."""
    relied = found if found.is_zero else aligned(relied_on(scope, found), typ)
    if conflict := _first_objection(typ, relied):
        _refuse_update(scope, conflict, parameter, grad)
    else:
        own, given = _typed_axes(parameter), _gradient_axes(parameter, found)
        account(scope, parameter, own, given, code=refusal_of(grad))


def _first_objection(typ: TensorType, gradient: TensorType) -> Conflict | None:
    """A new one each time, since reporting it fills it in."""
    return None if _has_no_objection(typ, gradient) else _find_objection(typ, gradient)


@functools.lru_cache(maxsize=4096)
def _has_no_objection(typ: TensorType, gradient: TensorType) -> bool:
    return _find_objection(typ, gradient) is None


def _find_objection(typ: TensorType, gradient: TensorType) -> Conflict | None:
    # A sum that stopped half way leaves the gradient on parts of an axis.
    kinds = {a: k for axis, k in typ.axes.items() for a in parts_among(axis, gradient.axes)}
    conflicts = (_objection(axis, kind, gradient) for axis, kind in kinds.items())
    return None if gradient.is_zero else next(filter(None, conflicts), None)


def _refuse_update(scope: Scope, conflict: Conflict, parameter: Tensor, *grad: Tensor) -> None:
    account(scope, parameter, NO_AXES, NO_AXES, code=conflict.code.id)
    refuse(scope, conflict, "optimizer.step", [parameter, *grad], others=grad, is_traced=True)
    for each in grad:
        stamp_gradient(each, UNKNOWN)


def _merged_shards(scope: Scope, parameter: Tensor, gradient: TensorType) -> MeshAxis | None:
    """An axis that shards the parameter, but on which its gradient was made the same.

    A plain V may be a copy that is tied or takes local steps, unless tokens are sent to it.
    """
    typ, has_experts = own_type(parameter), session_of(scope).traffic.has_experts
    if typ is None or gradient.is_zero:
        return None
    experts = [a for a, kind in typ.certain().axes.items() if kind is V and has_experts(a)]
    equal = (axis for axis in (*typ.sharded, *experts) if gradient.known(axis) is R)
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
            help="call dist.all_reduce(p.grad, group={group}) before the step,\nor declare "
            'the weight I on `{axis}` and pass it through convert(weight, "{axis}", src=I, dst=R)',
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
