"""Every place where the checker patches PyTorch, apart from the integrations' own."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction, _SingleLevelFunction
from torch.optim import optimizer as optimizer_module
from torch.utils.hooks import BackwardHook

from .._core.diagnostics.errors import error_for
from .._runtime import memory
from .._runtime.control import is_type_checking
from .._runtime.scope import current_scope
from .._runtime.tags import hide_tags, is_dtensor, origin_of, own_type, state_to_save
from .._runtime.tracebacks import api_boundary
from .._torch.engine import wrap_run_backward
from .._torch.frames import frame_at
from .._torch.patching import Undo, while_checking
from .._torch.private import DisableTorchFunction, function_modes_enabled, in_transform
from .autograd import optimizers
from .autograd.backward import IMPLICIT, run_backward
from .autograd.bound_apply import expect_forward
from .autograd.function_backward import restore_saved, run_function_backward
from .autograd.function_rules import apply_function, is_checked
from .autograd.hooks import check_module_hooks
from .mode import MODE, pop_mode, push_mode
from .ops.tensor_methods import parameter_type

_Original = Callable[..., Any]


def _apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
    return apply_function(cls, super(_SingleLevelFunction, cls).apply, args, kwargs)


# `Function.apply` ends in `super().apply`, so this also sees an `f = Fn.apply` bound earlier.
while_checking.define(_SingleLevelFunction, "apply", lambda _: classmethod(_apply))
while_checking.wrap(BackwardCFunction, "apply")(run_function_backward)
while_checking.wrap(BackwardCFunction, "apply_boxed", optional=True)(run_function_backward)


def _builtin_apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
    run = _BUILTIN_APPLY.__get__(None, cls)
    if in_transform():  # They come back here once they are done.
        return run(*args, **kwargs)
    if kwargs and cls.setup_context is not _SingleLevelFunction.setup_context:
        args, kwargs = inspect.signature(cls.forward).bind(*args, **kwargs).args, {}
    return apply_function(cls, run, args, kwargs)


_BUILTIN_APPLY = vars(torch.autograd.Function)["apply"]
_IS_BUILTIN = not isinstance(_BUILTIN_APPLY, classmethod)
if _IS_BUILTIN:
    while_checking.replace(torch.autograd.Function, "apply", lambda _: classmethod(_builtin_apply))


def _note_ctx(ctx: Any) -> None:
    scope, cls = current_scope(), ctx._forward_cls
    call = scope.call
    if call is not None and call.ctx is None and cls is call.cls:
        call.ctx = ctx
    elif (
        _IS_BUILTIN
        and scope.memo is not None
        and not frame_at(1).f_globals.get("__name__", "").startswith("spmd_types.")
        and is_checked(scope, cls)
    ):
        expect_forward(scope, ctx)


while_checking.replace(BackwardCFunction, "__init__", lambda _: _note_ctx)


@while_checking.wrap(BackwardCFunction, "save_for_backward")
def _save(original: _Original, ctx: Any, *tensors: Any) -> None:
    original(ctx, *tensors)
    call = current_scope().call
    if call is not None and call.ctx is ctx:
        call.saved = tensors


def _saved_tensors(descriptor: Any) -> property:
    def unpack(ctx: Any) -> Any:
        tensors = descriptor.__get__(ctx)
        restore_saved(ctx, tensors)
        return tensors

    return property(unpack)


while_checking.replace(BackwardCFunction, "saved_tensors", _saved_tensors)


def _straight_to_the_mode(original: _Original) -> _Original:
    """For an op written in Python, PyTorch first sorts out subclasses, which the mode ignores."""

    def handle(func: Any, relevant: Any, /, *args: Any, **kwargs: Any) -> Any:
        if function_modes_enabled() and pop_mode():
            try:
                result = MODE.__torch_function__(func, (), args, kwargs)
            finally:
                push_mode()
            if result is not NotImplemented:
                return result
        return original(func, relevant, *args, **kwargs)

    return handle


for _module in (torch.functional, torch.nn.functional):
    while_checking.replace(_module, "handle_torch_function", _straight_to_the_mode)


wrap_run_backward(while_checking, api_boundary(run_backward))


@while_checking.wrap(torch.autograd, "_make_grads")
def _make_seeds(original: _Original, outputs: Any, grads: Any, *args: Any, **kwargs: Any) -> Any:
    seeds = original(outputs, grads, *args, **kwargs)
    for given, seed in zip(grads, seeds, strict=False):
        if given is None and seed is not None:
            seed.__dict__[IMPLICIT] = True
    return seeds


@while_checking.wrap(BackwardHook, "setup_input_hook")
def _module_inputs(original: _Original, self: Any, args: Any) -> Any:
    self._spmd_types = check_module_hooks(self)
    if self._spmd_types is not None:
        self._spmd_types.inputs = self._spmd_types.gradient_types(args)
    return original(self, args)


@while_checking.wrap(BackwardHook, "setup_output_hook")
def _module_outputs(original: _Original, self: Any, args: Any) -> Any:
    if getattr(self, "_spmd_types", None) is not None:
        self._spmd_types.outputs = self._spmd_types.gradient_types(args)
    return original(self, args)


def _typed_constructor(original: _Original) -> Any:
    def construct(cls: Any, data: Any = None, requires_grad: bool = True) -> Any:
        parameter = original(cls, data, requires_grad)
        hide_tags(parameter)
        if own_type(data) is not None and is_type_checking() and not is_dtensor(data):
            with DisableTorchFunction():
                if (typ := parameter_type(data)) is not None:
                    memory.stamp(parameter, typ, origin_of(data))
        return parameter

    return staticmethod(construct)


while_checking.replace(torch.nn.Parameter, "__new__", _typed_constructor)


@while_checking.wrap(torch.nn.Parameter, "__deepcopy__")
def _copy_parameter(original: _Original, parameter: Any, memo: Any) -> Any:
    copied, typ = original(parameter, memo), own_type(parameter)
    if typ is not None and current_scope().session is not None:
        memory.stamp(copied, typ, origin_of(parameter))
    return copied


@while_checking.wrap(torch._utils, "_get_obj_state")
def _state_of_tensor(original: _Original, tensor: Any) -> Any:
    return state_to_save(original(tensor))


@while_checking.wrap(torch.nn.Module, "_load_from_state_dict")
def _load_state(original: _Original, module: Any, *args: Any, **kwargs: Any) -> Any:
    """With `assign=True`, loading replaces the module's tensors by ones from a file."""
    before = module._parameters | module._buffers
    session = current_scope().session
    if session is not None:
        session.raised = None
    result = original(module, *args, **kwargs)
    if session is not None:
        if session.raised is not None:  # PyTorch has caught it, to blame the tensor's shape.
            raise error_for(session.raised)
        for name, new in (module._parameters | module._buffers).items():
            old = before.get(name)
            if new is old or new is None or is_dtensor(new) or (typ := own_type(old)) is None:
                continue
            if (found := own_type(new)) is None or not found.certain().axes:
                memory.stamp(new, typ, origin_of(old))
    return result


@while_checking.wrap(torch.optim.Optimizer, "add_param_group")
def _add_parameters(original: _Original, optimizer: Any, *args: Any, **kwargs: Any) -> None:
    original(optimizer, *args, **kwargs)
    optimizers.note_optimizer(optimizer)


@while_checking.add
def _hook_optimizers() -> Undo:
    before = optimizer_module.register_optimizer_step_pre_hook(optimizers.before_step)
    after = optimizer_module.register_optimizer_step_post_hook(optimizers.after_step)
    return lambda: (before.remove(), after.remove())  # type: ignore[func-returns-value]
