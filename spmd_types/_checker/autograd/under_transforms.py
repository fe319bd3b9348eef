"""Autograd Functions under `vmap` and `torch.func`.

PyTorch rewraps their tensors level by level, and calls their methods from Functions of its own.
So the call is typed once, from outside, and a subclass puts the types back for each method.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from ..._core.tensor_type import TensorType
from ..._runtime import memory
from ..._runtime.scope import Phase, current_scope, enter
from ..._runtime.tags import own_type
from ..._torch.patching import while_checking
from ..._torch.private import DisableTorchFunction
from ..mode import live_mode, unchecked
from ..operands import read
from .function_backward import contract_of, run_function_backward
from .function_rules import apply_function, is_checked

_Types = Sequence[TensorType | None]


class _TransformedNode:
    """Stands for the nodes that PyTorch makes at each level, and holds their one contract."""

    next_functions = ()

    def __init__(self, cls: Any) -> None:
        self._forward_cls = cls
        self.saved: Sequence[int | None] = ()
        """Where each saved tensor is among the inputs and then the outputs."""


class _TypedCtx:
    """A `ctx` whose saved tensors keep their types."""

    def __init__(self, ctx: Any, node: _TransformedNode, values: Sequence[Any] = ()) -> None:
        vars(self).update(_ctx=ctx, _node=node, _values=values)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ctx, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._ctx, name, value)

    def save_for_backward(self, *tensors: Any) -> None:
        places = {id(value): at for at, value in enumerate(self._values)}
        self._node.saved = [places.get(id(tensor)) for tensor in tensors]
        self._ctx.save_for_backward(*tensors)

    @property
    def saved_tensors(self) -> Any:
        tensors, contract = self._ctx.saved_tensors, contract_of(self._node)
        assert contract is not None
        types = [*(typ for _, typ in contract.saved), *contract.outputs]
        _restore(tensors, [None if at is None else types[at] for at in self._node.saved])
        return tensors


def _restore(values: Sequence[Any], types: _Types) -> None:
    for value, typ in zip(values, types, strict=False):
        if typ is not None and isinstance(value, Tensor) and own_type(value) is None:
            memory.stamp(value, typ)


def _types(values: Sequence[Any]) -> _Types:
    with DisableTorchFunction():
        return [read(value) if isinstance(value, Tensor) else None for value in values]


def _run_followed(run: Callable[..., Any], cls: Any, *args: Any, **kwargs: Any) -> Any:
    scope, node = current_scope(), _TransformedNode(cls)
    if scope.memo is None:
        return run(cls, *args, **kwargs)
    scope.function.ctx, scope.function.saved = node, args
    # Emptied afterwards, since the graph keeps the subclass and the scope holds tensors.
    running, input_types = [scope], _types(pytree.tree_leaves(args))
    output_types: list[TensorType | None] = []

    def forward(*inputs: Any, **named: Any) -> Any:
        _restore(pytree.tree_leaves(inputs), input_types)
        with enter(running[0]), live_mode():
            outputs = cls.forward(*inputs, **named)
        output_types[:] = _types(pytree.tree_leaves(outputs))
        return outputs

    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        outputs = output if isinstance(output, tuple) else (output,)
        cls.setup_context(_TypedCtx(ctx, node, (*inputs, *outputs)), inputs, output)

    def backward(ctx: Any, *grads: Any) -> Any:
        if current_scope().backward is None or contract_of(node) is None:
            return cls.backward(ctx, *grads)
        with live_mode():
            return run_function_backward(
                lambda _, *typed: cls.backward(_TypedCtx(ctx, node), *typed), node, *grads
            )

    methods = {f.__name__: staticmethod(f) for f in (forward, setup_context, backward)}
    forward.__wrapped__ = cls.forward  # type: ignore[attr-defined]
    try:
        with enter(scope.when_paused()), unchecked(scope, observed=True):
            result = run(type(cls.__name__, (cls,), methods), *args, **kwargs)
    finally:
        running.clear()
    _restore(pytree.tree_leaves(result), output_types)
    if not output_types and scope.session is not None and scope.phase is Phase.FORWARD:
        scope.session.unverified(f"`{cls.__name__}.vmap` is not checked")
    return result


@while_checking.wrap(torch.autograd.function, "custom_function_call")
def _apply(original: Callable[..., Any], cls: Any, *args: Any, **kwargs: Any) -> Any:
    scope = current_scope()
    if not is_checked(scope, cls):
        return original(cls, *args, **kwargs)

    def run(*inputs: Any, **named: Any) -> Any:
        call = current_scope().call
        if call is None or call.cls is not cls:
            return original(cls, *inputs, **named)
        return _run_followed(original, cls, *inputs, **named)

    return apply_function(cls, run, args, kwargs)
