"""Every operation is one autograd step, whose backward is another operation."""

from __future__ import annotations

from typing import Any

import torch
from torch.autograd import forward_ad

from ..._torch.private import FunctionBase, in_transform
from .call import ResolvedCall
from .kernels import execute


def differentiable(x: torch.Tensor, call: ResolvedCall) -> torch.Tensor:
    """Run `call` unchecked. The result is a new tensor object, unless the call is in place."""
    compiling = torch.compiler.is_compiling()
    transformed = not compiling and _is_transformed()
    if call.inplace and (compiling or transformed):
        return x.copy_(differentiable(x, call._replace(inplace=False)))
    if transformed:
        result: torch.Tensor = TransformableStep.apply(x, _PytreeLeaf(call))  # type: ignore[no-untyped-call]
    elif x.requires_grad and torch.is_grad_enabled():
        result = Step.apply(x, call) if compiling else _apply_step(x, call)  # type: ignore[no-untyped-call]
    else:
        result = _forward(x, call)
    return result


def _is_transformed() -> bool:
    return in_transform() or forward_ad._current_level >= 0


def _forward(x: torch.Tensor, call: ResolvedCall) -> torch.Tensor:
    result = execute(x, call)
    if result is x and torch.compiler.is_compiling():
        return x.view_as(x)
    # Autograd forbids writing to a view that a Function returns; a detached alias is not one.
    # Nor is it an intermediate of the graph, for which Dynamo 2.11 would drop the gradient.
    return result if call.inplace else result.detach()


def _backward(grad: torch.Tensor, call: ResolvedCall) -> torch.Tensor:
    if torch.is_grad_enabled() or (not torch.compiler.is_compiling() and _is_transformed()):
        return differentiable(grad, call)
    return execute(grad, call)


class Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, call: ResolvedCall) -> torch.Tensor:
        ctx.call, ctx.input_dtype = call, x.dtype
        ctx.input_is_leaf = torch.compiler.is_compiling() or x.is_leaf
        if call.inplace:
            ctx.mark_dirty(x)
        return _forward(x, call)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _backward(grad, ctx.call.backward(ctx.input_dtype, ctx.input_is_leaf)), None


# The checker watches the nodes of other Functions being made. It has no need to watch these.
Step._backward_cls.__init__ = FunctionBase.__init__  # type: ignore[misc]
# `Function.apply` spends a third of the call on `torch.func`, which has been ruled out by then.
_apply_step = vars(FunctionBase)["apply"].__get__(None, Step)


class _PytreeLeaf:
    """Keeps `torch.func` from taking a `ResolvedCall` apart."""

    def __init__(self, call: ResolvedCall) -> None:
        self.call = call


class TransformableStep(Step):
    """`Step` for `torch.func` and forward mode. It is slower to call, and Dynamo refuses it."""

    @staticmethod
    def forward(x: torch.Tensor, leaf: _PytreeLeaf) -> torch.Tensor:  # type: ignore[override]
        return _forward(x, leaf.call)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        x, leaf = inputs
        ctx.call, ctx.input_dtype, ctx.input_is_leaf = leaf.call, x.dtype, True

    @staticmethod
    def jvp(ctx: Any, tangent: torch.Tensor, _: None) -> torch.Tensor:
        return differentiable(tangent, ctx.call)

    @staticmethod
    def vmap(
        info: Any, in_dims: Any, x: torch.Tensor, leaf: _PytreeLeaf
    ) -> tuple[torch.Tensor, int]:
        # With the batch last, the call's dims mean what they did.
        result = differentiable(x.movedim(in_dims[0], -1), leaf.call)
        return result, result.ndim - 1
