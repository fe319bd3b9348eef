"""Functions called through an `f = Fn.apply` that was bound before checking began.

From torch 2.14 that is a builtin, which no patch reaches. Its first step is to make the node, and
that is our cue to take the call over from inside `forward`.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._runtime.scope import Scope
from ..._torch.patching import while_checking
from ..session import session_of
from .function_call import FunctionCall
from .function_rules import apply_checked


class _Expected(threading.local):
    ctx: Any = None
    scope: Scope
    grad_enabled: bool


_expected = _Expected()


def expect_forward(scope: Scope, ctx: Any) -> None:
    cls = ctx._forward_cls
    _expected.ctx, _expected.scope, _expected.grad_enabled = ctx, scope, torch.is_grad_enabled()
    if not hasattr(cls.forward, "_spmd_takes_over"):
        while_checking.define_once(cls, "forward", staticmethod(_taking_over(cls.forward)))


def _taking_over(forward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(forward)
    def checked_forward(*args: Any, **kwargs: Any) -> Any:
        ctx, _expected.ctx = _expected.ctx, None
        if ctx is None:
            return forward(*args, **kwargs)
        scope = vars(_expected).pop("scope")
        leading = args[:1] if args and args[0] is ctx else ()

        def run(*inputs: Any, **named: Any) -> Any:
            with torch.no_grad():
                result = forward(*leading, *inputs, **named)
            kept = [x for x in inputs if not any(x is dirty for dirty in ctx.dirty_tensors or ())]
            if type(result) is tuple:
                return tuple(_distinct(item, kept) for item in result)
            return _distinct(result, kept)

        with torch.set_grad_enabled(_expected.grad_enabled):
            call = FunctionCall(ctx._forward_cls, scope, run, args[len(leading) :], kwargs)
            call.ctx, call.is_inside = ctx, True
            apply: Callable[[], Any] = functools.partial(apply_checked, call)
            inputs = (*call.args, *kwargs.values())
            for observer in session_of(scope).listeners("around_forward"):
                apply = functools.partial(observer.around_forward, ctx, inputs, apply)
            return apply()

    checked_forward._spmd_takes_over = True  # type: ignore[attr-defined]
    return checked_forward


def _distinct(output: Any, inputs: list[Any]) -> Any:
    """Autograd returns a view of an input that is handed back. Make it now, so it can be typed."""
    if isinstance(output, Tensor) and any(output is x for x in inputs):
        with torch.no_grad():
            return output.view_as(output)
    return output
