"""One `apply` of an autograd Function: running its forward, and recording what backward needs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core.diagnostics.errors import Conflict, SpmdTypeError
from ..._core.tensor_type import UNKNOWN, TensorType
from ..._runtime import memory
from ..._runtime.scope import Phase, Scope, enter
from ..._runtime.tags import ORIGIN, TYPE, OriginKind, origin_of, own_type
from ..._torch.arguments import tensors_in
from ..._torch.functorch import requires_grad
from ..._torch.private import DisableTorchFunction
from ..memory.untracked import unrecorded_change
from ..operands import notify_watches, read
from .function_backward import hold_backward


class FunctionCall:
    def __init__(
        self, cls: Any, scope: Scope, run: Callable[..., Any], args: Sequence[Any], kwargs: Any
    ) -> None:
        self.cls, self.scope, self.run, self.args, self.kwargs = cls, scope, run, args, kwargs
        self.inputs = tensors_in((args, kwargs) if kwargs else args)
        with DisableTorchFunction():
            self.input_types = [read(tensor) for tensor in self.inputs]
            # Looked for now, because a declaration that refines an input's type hides them.
            self._unrecorded = list(map(unrecorded_change, self.inputs if memory.tracked else ()))
        self._origins = [origin_of(tensor) for tensor in self.inputs]
        self.result: Any = None
        self.ctx: Any = None
        self.is_inside = False
        """Whether `run` is the bare `forward`, whose outputs autograd has yet to adopt."""
        self.saved: Sequence[Any] = ()
        self.objection: tuple[Conflict, str] | None = None
        """The first rule that the body broke, and the op that broke it."""
        self.inner: FunctionCall | None = None
        """The `apply` that a `typecheck_forward` makes."""
        self._rewritten: list[tuple[Tensor, TensorType, TensorType]] = []

    @property
    def is_differentiable(self) -> bool:
        tensors = self.inputs if self.is_inside else tensors_in(self.result)
        return torch.is_grad_enabled() and any(map(requires_grad, tensors))

    def has_input(self, tensor: Any) -> bool:
        return any(tensor is other for other in self.inputs)

    def tolerate(self, objection: Conflict | SpmdTypeError, op: str = "") -> None:
        if self.objection is None and isinstance(objection, Conflict):
            self.objection = objection, op

    def run_forward(self, phase: Phase = Phase.FORWARD, *, local: bool = True) -> Any:
        """Run the real `apply`. Its outputs have the types that following the body gives them."""
        phase = Phase.FORWARD if self.scope.phase is Phase.FORWARD else phase
        with enter(self.scope.replace(phase=phase, local=local, call=self)):
            self.result = self.run(*self.args, **self.kwargs)
        return self.result

    def run_unchecked(self) -> Any:
        with enter(self.scope.when_paused()):
            self.result = self.run(*self.args, **self.kwargs)
        return self.result

    def forget_body(self) -> None:
        """Show a declaration the inputs as they were given, and outputs without types."""
        with DisableTorchFunction():
            for tensor, before in zip(self.inputs, self.input_types, strict=True):
                now = memory.type_of(tensor)
                if before and now and now is not before and not self._is_declared(tensor):
                    self._rewritten.append((tensor, before, now))
                    memory.stamp(tensor, before)
            for output in tensors_in(self.result):
                if not (self.has_input(output) or self._is_declared(output)):
                    typ = own_type(output)
                    if typ is not None:
                        memory.stamp(output, typ)  # So that it reads none of the body's writes.
                    output.__dict__.pop(TYPE, None)
                    output.__dict__.pop(ORIGIN, None)

    def sign(self, *, verified: bool = True, phase: Phase = Phase.BACKWARD) -> None:
        """Have backward checked, now that the outputs have their types.

        `verified` holds the gradients that it returns to the inputs' types.
        """
        with DisableTorchFunction():
            outputs = tensors_in(self.result)
            if self.ctx is not None and self.is_differentiable:
                self._hold_backward(outputs, verified, phase)
            for tensor, before, written in self._rewritten:
                if own_type(tensor) is before and not any(tensor is o for o in outputs):
                    memory.stamp(tensor, written)
            self._note_aliases(outputs)
            for tensor, change in zip(self.inputs, self._unrecorded, strict=False):
                if change is not None:
                    change.on_read(tensor, outputs)
            if memory.tracked:
                notify_watches(self.inputs, outputs)

    def _note_aliases(self, outputs: Sequence[Tensor]) -> None:
        for tensor, before in zip(self.inputs, self.input_types, strict=True):
            for output in outputs:
                is_dirty = output is tensor and memory.is_tracked(output)
                if is_dirty and not memory.is_leaf(output) and (typ := memory.type_of(output)):
                    memory.record_write(output, typ)  # Autograd has now recorded the body's write.
                is_looser = memory.allows_more(before, own_type(output) or UNKNOWN)
                if is_looser and memory.same_storage(tensor, output):
                    memory.note_retyped(output)

    def _hold_backward(self, outputs: Sequence[Tensor], verified: bool, phase: Phase) -> None:
        before = dict(zip(map(id, self.inputs), self.input_types, strict=True))

        def input_type(value: Any) -> TensorType | None:
            if not requires_grad(value):
                return None
            # A declaration may have added to an input's type, unless the input was overwritten.
            is_dirty = any(value is output for output in outputs)
            return before[id(value)] if is_dirty else read(value)

        results = self.result if isinstance(self.result, tuple) else (self.result,)
        hold_backward(
            self.ctx,
            self.scope,
            [input_type(value) for value in self.args] if verified else None,
            [read(value) if isinstance(value, Tensor) else None for value in results],
            [(id(tensor), memory.type_of(tensor)) for tensor in self.saved],
            phase=phase,
        )

    def _is_declared(self, tensor: Tensor) -> bool:
        """Whether the body's last word on `tensor` was an annotation."""
        origin = origin_of(tensor)
        is_new = origin is not None and origin not in self._origins
        return is_new and origin is not None and origin.kind is OriginKind.STATED
