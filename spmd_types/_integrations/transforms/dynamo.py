"""`torch.compile`: on a thread that is checking, compiled code runs eagerly and is checked.

The higher-order ops are the exception. Even in eager mode they need Dynamo, to find the tensors
that their bodies capture.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, Final

from torch.utils import _pytree as pytree

from .. import sdk
from ..sdk import Original, Scope
from . import control_flow, flex_attention  # noqa: F401
from .higher_order import op_rules, run_checked, run_outside_checking


def _thread_stance(_: object) -> property:
    """`set_stance` would stop every thread from compiling."""

    def read(self: Any) -> Any:
        return vars(self)["stance"] if sdk.current_scope().session is None else "force_eager"

    return property(read, lambda self, stance: vars(self).update(stance=stance))


sdk.pytorch.replace("_dynamo.eval_frame:DynamoStance", "stance", _thread_stance)


def _map_arguments(function: Any, body: Any, xs: Any, extra: Any) -> tuple[Any, ...]:
    captured = inspect.getclosurevars(function).nonlocals

    def flat_body(*flat: Any) -> Any:
        items = pytree.tree_unflatten(flat[: len(xs)], captured["xs_spec"])
        return body(items, *pytree.tree_unflatten(flat[len(xs) :], captured["args_spec"]))

    return flat_body, xs, extra


_ENTRIES: Final[dict[str, tuple[str, Callable[..., tuple[Any, ...]]]]] = {
    "_cond_op_wrapper": ("cond", lambda _, *args: args),
    "_while_loop_op_wrapper": ("while_loop", lambda _, *args: args),
    "run_flattened_map": ("map_impl", _map_arguments),
    "run_flattened_scan": ("scan", lambda _, *args: (*args, ())),
    "run_flattened_associative_scan": ("associative_scan", lambda _, *args: (*args, ())),
    "_flex_attention_hop_wrapper": ("flex_attention", lambda _, *args: args),
}
"""The functions that PyTorch compiles in order to run an op, and how each calls its op."""

_OptimizeContext: Final = sdk.pytorch.find_class("_dynamo.eval_frame:OptimizeContext")
_OWNERS: Final = ("torch._higher_order_ops.", "torch.nn.attention.")


@sdk.pytorch.patch("_dynamo.eval_frame:_TorchDynamoContext", "__call__")
def _compile(original: Original, context: Any, function: Any) -> Any:
    scope = sdk.current_scope()
    if scope.session is None or not (
        inspect.isfunction(function) and str(function.__module__).startswith(_OWNERS)
    ):
        return original(context, function)
    compiled = original(context, function)
    name, arguments = _ENTRIES.get(function.__name__, ("", None))
    if arguments is None or not isinstance(context, _OptimizeContext):
        return compiled

    def run(*args: Any) -> Any:
        if not sdk.is_typing(scope):
            return run_outside_checking(scope, lambda: compiled(*args))
        return run_checked(scope, name, arguments(function, *args), lambda: compiled(*args))

    return run


@sdk.pytorch.handles(*(f":ops.higher_order.{name}" for name in op_rules))
def _called_directly(scope: Scope, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """As an exported graph does, in which captured tensors have become arguments."""
    return run_checked(scope, op.name(), args, lambda: op(*args, **kwargs))
