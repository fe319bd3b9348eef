"""Tensor and module hooks are given typed gradients, and must give back ones that fit."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ..._core.diagnostics.codes import Code
from ..._core.diagnostics.errors import refusal
from ..._core.diagnostics.locations import Site
from ..._core.mesh_axis import axis_label
from ..._core.tensor_type import UNKNOWN, TensorType
from ..._runtime import memory
from ..._runtime.control import is_checking
from ..._runtime.functions.registry import is_local_hook
from ..._runtime.naming import module_name
from ..._runtime.scope import Phase, Scope, current_scope, enter, fail
from ..._runtime.tags import Origin, is_dtensor
from ..._torch.private import DisableTorchFunction
from ..operands import fresh_alias, read
from ..session import session_of
from ..verdict import doubts
from .gradients import gradient_type, misfits

Hook = Callable[..., Any]


def in_backward_of(
    forward: Scope, now: Scope, phase: Phase = Phase.BACKWARD, local: bool | None = None
) -> Scope:
    """The scope for code that `forward` left to be run by the backward pass in `now`."""
    local = forward.local if local is None else local
    return forward.replace(
        session=now.session, backward=now.backward, call=None, phase=phase, local=local
    )


def definition_of(function: Any) -> Site | None:
    code = getattr(inspect.unwrap(getattr(function, "func", function)), "__code__", None)
    return None if code is None else Site(code)


def doubt_gradient(scope: Scope, name: str, function: Any, receiver: Any = None) -> None:
    site = definition_of(function)
    doubt = doubts.unknown_backward(name)._replace(location=site.location() if site else None)
    session_of(scope).ledger.doubt_in_backward(doubt, receiver)


def typed_gradient(grad: Any, typ: TensorType | None) -> Any:
    if not isinstance(grad, Tensor):
        return grad
    return fresh_alias(grad, typ or UNKNOWN, Origin("received as a gradient"))


def handed_back(result: Any, given: Sequence[Any], received: Sequence[Any]) -> Any:
    """`result`, with the gradients that were received in place of their typed aliases.

    Autograd would take an alias for a tensor that nothing else holds, and adopt it as a `.grad`.
    """
    if type(result) in (tuple, list):
        return type(result)(handed_back(item, given, received) for item in result)
    for alias, grad in zip(given, received, strict=False):
        if result is alias and type(grad) is Tensor:
            with DisableTorchFunction():
                is_intact = memory.same_storage(alias, grad) and (
                    memory.region_of(alias) == memory.region_of(grad)
                )
            return grad if is_intact else result
    return result


def _verify(scope: Scope, hook: Hook, expected: TensorType | None, grad: Any) -> None:
    if not isinstance(grad, Tensor) or expected is None or is_dtensor(grad):
        return
    assert scope.session is not None
    wrong, site = misfits(scope, expected, grad), definition_of(hook)
    if wrong is None:
        scope.session.unverified("a hook gives a gradient of unknown type", site)
        doubt_gradient(scope, getattr(hook, "__name__", type(hook).__name__), hook)
    for misfit in (wrong or ())[:1]:
        name = getattr(hook, "__name__", type(hook).__name__)
        error = refusal(
            Code.BAD_HOOK,
            f"the hook `{name}` turns a gradient that must be {misfit.expected!r} on "
            f"`{axis_label(misfit.axis)}` into {misfit.found!r}",
            notes=[misfit.why],
            help="only a hook on a leaf may change a gradient's type; to reduce an activation's "
            "gradient, pass the activation through convert(x, axis, src=I, dst=R)",
            axis=misfit.axis,
            location=site and site.location(),
        )
        fail(scope, error)


class ActivationHook:
    """Stands for a hook on a tensor that is not a leaf."""

    def __init__(self, hook: Hook, scope: Scope, typ: TensorType | None) -> None:
        self.hook, self.scope = hook, scope.replace(call=None, backward=None)
        self.expected = gradient_type(scope, typ)

    def __call__(self, grad: Any) -> Any:
        now = current_scope()
        if now.backward is None:
            return self.hook(grad)
        scope = in_backward_of(self.scope, now)
        with enter(scope):
            given = typed_gradient(grad, self.expected)
            result = self.hook(given)
            _verify(scope, self.hook, self.expected, given if result is None else result)
        return handed_back(result, [given], [grad])


class ModuleHooks:
    """The types around one call of a module that has full backward hooks."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope.replace(call=None, backward=None)
        self.inputs: Sequence[TensorType | None] = ()
        self.outputs: Sequence[TensorType | None] = ()

    def gradient_types(self, values: Any) -> list[TensorType | None]:
        values = values if isinstance(values, tuple) else (values,)
        with DisableTorchFunction():
            return [
                gradient_type(self.scope, read(v)) if isinstance(v, Tensor) else None
                for v in values
            ]

    def checked(self, hook: Hook, is_pre_hook: bool) -> Hook:
        def checked_hook(module: Any, *gradients: Sequence[Any]) -> Any:
            now = current_scope()
            if now.backward is None:
                return hook(module, *gradients)
            expected = [self.outputs] if is_pre_hook else [self.inputs, self.outputs]
            scope = in_backward_of(self.scope, now)
            with enter(scope):
                given = [
                    tuple(map(typed_gradient, grads, types))
                    for grads, types in zip(gradients, expected, strict=True)
                ]
                result = hook(module, *given)
                for grad, typ in zip(result or given[0], expected[0], strict=False):
                    _verify(scope, hook, typ, grad)
            return handed_back(result, given[0], gradients[0])

        return checked_hook


def check_module_hooks(backward_hook: Any) -> ModuleHooks | None:
    """Take over the user's hooks in one of PyTorch's `BackwardHook` objects."""
    scope = current_scope()
    if not is_checking(scope):
        return None
    hooks = [*backward_hook.user_hooks, *backward_hook.user_pre_hooks]
    # PyTorch wraps hooks that are given their module.
    undeclared = [hook for hook in hooks if not is_local_hook(getattr(hook, "hook", hook))]
    if undeclared and scope.strict and not scope.follows:
        name = getattr(undeclared[0], "__name__", type(undeclared[0]).__name__)
        error = refusal(
            Code.UNDECLARED_HOOK,
            f"`{module_name(backward_hook.module)}` has the backward hook `{name}`, "
            "which is not declared",
            help="if it leaves the types of gradients alone, decorate it with "
            "@register_local_backward_hook",
        )
        fail(scope, error)
    types = ModuleHooks(scope)
    backward_hook.user_hooks = [types.checked(h, False) for h in backward_hook.user_hooks]
    backward_hook.user_pre_hooks = [types.checked(h, True) for h in backward_hook.user_pre_hooks]
    return types
