"""Methods and properties of tensors that are not operations on values."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._core.axis_types import I, R
from ..._core.diagnostics.errors import Conflict
from ..._core.tensor_type import UNKNOWN, Content, TensorType
from ..._ops import lookup
from ..._runtime import memory
from ..._runtime.scope import Phase, Scope
from ..._runtime.tags import EPOCH, ORIGIN, TYPE, OriginKind, is_dtensor, origin_of, own_type
from ..._torch.frames import called_from
from ..._torch.private import DisableTorchFunction
from ..autograd import gradients
from ..autograd.hooks import ActivationHook
from ..errors import refuse
from ..memory.owners import note_overwritten
from ..memory.segments import whole_type
from ..memory.untracked import changes_gradient
from ..memory.write_rules import record, written_type
from ..numbers.reads import unequal_axes
from ..operands import notify_watches, on_mesh, read, undispatched
from ..routes import handles, never_check
from ..session import session_of
from ..verdict.updates import note_write
from .check import Operation, as_ordinary_op, operate

_Tensor: Any = Tensor
_SLICE = lookup(Tensor.__getitem__)._replace(name="__setitem__")
_COPY = lookup(Tensor.copy_)._replace(name="__setitem__")
_FILL = lookup(Tensor.fill_)._replace(name="__setitem__")

# Backward is checked at the engine.
never_check(Tensor.backward, torch.autograd.backward, torch.autograd.grad)
never_check(Tensor.register_post_accumulate_grad_hook, Tensor.__reduce_ex__, Tensor.__setstate__)


@handles(_Tensor.grad.__get__, _Tensor._grad.__get__)
def _get_grad(scope: Scope, func: Any, args: Any, kwargs: Any) -> Any:
    grad = func(args[0])
    if grad is not None and not is_dtensor(grad):
        with DisableTorchFunction():
            _type_gradient(scope, args[0], grad)
    return grad


def _type_gradient(scope: Scope, tensor: Tensor, grad: Tensor) -> None:
    typ = None
    if tensor.is_leaf:
        typ = gradients.current_gradient(tensor)
    elif own_type(grad) is not None and not memory.written_unseen(grad):
        return
    elif session_of(scope).check_backward:  # It was retained.
        typ = gradients.gradient_type(scope, read(tensor))
        gradients.stamp_gradient(grad, typ)
    if typ is None:
        gradients.stamp_gradient(grad, UNKNOWN)
        if not scope.follows:
            session_of(scope).unverified(
                "a gradient comes from an untyped tensor, or from out of sight"
            )


@handles(_Tensor.grad.__get__, _Tensor._grad.__get__, paused=True)
def _get_grad_unchecked(scope: Scope, func: Any, args: Any, kwargs: Any) -> Any:
    gradients.settle(args[0])
    return func(*args)


@handles(_Tensor.grad.__set__, _Tensor._grad.__set__)
@handles(_Tensor.grad.__set__, _Tensor._grad.__set__, paused=True)
def _set_grad(scope: Scope, func: Any, args: Any, kwargs: Any) -> Any:
    tensor, grad = args
    gradients.settle(tensor)
    func(tensor, grad)
    if own_type(grad) is not None and (found := memory.memory_of(grad, create=True)):
        if (typ := read(grad)) is not None and typ is not memory.type_of(grad):
            memory.stamp(grad, typ)
        found.holds_gradient = True
        memory.note_version(grad)


@handles(_Tensor.data.__get__)
def _get_data(scope: Scope, func: Any, args: Any, kwargs: Any) -> Any:
    tensor = args[0]
    alias, typ = func(tensor), own_type(tensor)
    if typ is None or is_dtensor(tensor):
        return alias
    if memory.is_parameter(tensor):
        memory.keep_pinned(tensor)
        memory.stamp(alias, typ, origin_of(tensor))
    elif typ.is_zero and memory.parts_of(tensor) is None:
        memory.stamp(alias, read(tensor) or typ)
    else:
        alias.__dict__.update({k: v for k in (TYPE, ORIGIN, EPOCH) if (v := vars(tensor).get(k))})
    return alias


@handles(_Tensor.data.__set__)
def _set_data(scope: Scope, func: Any, args: Any, kwargs: Any) -> Any:
    tensor, data = args
    before, after = own_type(tensor), read(data)
    if is_dtensor(tensor) or not isinstance(data, Tensor):
        return func(*args)
    if not called_from("torch.", within_module=True):  # `Module.to` and FSDP1 only move it.
        note_write(scope, tensor, before, after)
    if before is not None and memory.is_parameter(tensor):
        try:
            value = on_mesh(scope.replace(phase=Phase.BACKWARD), after)
            note_overwritten(tensor, value, [data])
            after = written_type(scope, tensor, before, value, replaces=True, rebinds=True)
        except Conflict as conflict:
            refuse(scope, conflict, "assigning .data", [tensor, data], others=[data])
            after = before
    func(tensor, data)
    has_history = memory.graph_of(tensor) and not memory.is_parameter(tensor)
    if has_history and after and changes_gradient(before, after) is not None:
        with torch.no_grad():  # Autograd goes on with the history of the old values.
            record(tensor, after, None)
    elif after is not None or before is not None:
        memory.stamp(tensor, after or UNKNOWN)
        if memory.is_parameter(tensor):
            memory.stamp(tensor, (after or UNKNOWN).firm())
            memory.pin(tensor, (after or UNKNOWN).firm())
    return None


@handles(Tensor.requires_grad_, _Tensor.requires_grad.__set__)
def _require_grad(scope: Scope, func: Any, args: Any, kwargs: Any) -> Any:
    """A leaf that takes a gradient is read by its own type, so bring that up to date."""
    tensor = args[0]
    wanted = args[1] if len(args) > 1 else kwargs.get("requires_grad", True)
    is_stale = wanted and not tensor.requires_grad and memory.parts_of(tensor) is not None
    typ = whole_type(scope, "requires_grad_", tensor) if is_stale else None
    result = func(*args, **kwargs)
    if typ is not None:
        memory.stamp(tensor, typ)
    return result


def parameter_type(data: Tensor) -> TensorType | None:
    """The type that `nn.Parameter(data)` starts with."""
    typ, origin = read(data), origin_of(data)
    if typ is None:
        return None
    typ = typ.firm()
    if origin is not None and origin.kind is OriginKind.STATED:
        return typ
    # That initial values are equal on all ranks says nothing of how the parameter is used.
    return typ.replace(loose={*typ.loose, *(a for a, kind in typ.axes.items() if kind in (R, I))})


@handles(Tensor.__deepcopy__)
def _deepcopy(scope: Scope, func: Any, args: Any, kwargs: Any) -> Any:
    typ, copied = read(args[0]), func(*args, **kwargs)
    if typ is not None:
        memory.stamp(copied, typ)
    return copied


@handles(Tensor.register_hook)
def _register_hook(scope: Scope, func: Any, args: Any, kwargs: Any) -> Any:
    tensor, hook = args
    if tensor.is_leaf or is_dtensor(tensor) or scope.phase is Phase.FORWARD:
        return func(tensor, hook)
    return func(tensor, ActivationHook(hook, scope, read(tensor)))


@handles(Tensor.data_ptr, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__)
def _expose(scope: Scope, func: Any, args: Any, kwargs: Any) -> Any:
    """Whoever has the address of zeros may fill them."""
    tensor, typ = args[0], memory.type_of(args[0])
    if typ is not None and typ.is_zero:
        memory.record_write(tensor, typ.replace(content=Content.OPAQUE))
    elif memory.tracked and func is not Tensor.data_ptr:
        notify_watches([tensor], [])
    if func is not Tensor.data_ptr and memory.holds_gradient(tensor) and unequal_axes([typ]):
        session_of(scope).reads.has_exported = True
    return func(*args, **kwargs)


def _is_basic(index: Any) -> bool:
    if isinstance(index, tuple):
        return all(map(_is_basic, index))
    if isinstance(index, slice):
        return all(type(end) in (int, type(None)) for end in (index.start, index.stop, index.step))
    return type(index) is int or index is None or index is Ellipsis


@handles(Tensor.__setitem__)
def _set_item(scope: Scope, func: Any, args: Any, kwargs: Any) -> Any:
    """With basic indices it overwrites a view, and the rest of the tensor keeps its type."""
    target, index, value = args
    if not _is_basic(index) or is_dtensor(target) or is_dtensor(value):
        return as_ordinary_op(scope, func, args, kwargs)
    if memory.is_parameter(target):
        memory.keep_pinned(target)
    with undispatched():
        view = operate(scope, _SLICE, Tensor.__getitem__, (target, index), {})
    invocation, write = (
        (_COPY, Tensor.copy_) if isinstance(value, Tensor) else (_FILL, Tensor.fill_)
    )
    operation = Operation(scope, invocation, write, (view, value), {})
    operation.check_writes()
    func(target, index, getattr(value, "value", value) if operation.has_scalars else value)
    operation.finish(None)
    if memory.tracked and target.requires_grad:
        notify_watches([value], [target])
    return None
