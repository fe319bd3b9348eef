"""What one rank records. Ranks are compared when the run is over, so nothing is sent."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Final, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.distributed import ProcessGroup
from torch.utils.hooks import RemovableHandle, unserializable_hook
from torch.utils.weak import WeakIdKeyDictionary

from ..._checker.autograd.function_call import FunctionCall
from ..._checker.autograd.function_rules import Rule
from ..._checker.events import Collective
from ..._checker.operands import undispatched
from ..._core.axis_types import I
from ..._core.diagnostics.locations import user_location
from ..._core.distributed_calls import REDUCING
from ..._core.rules.moves import Move
from ..._core.tensor_type import UNKNOWN
from ..._runtime import memory
from ..._runtime.collectives.autograd import Step
from ..._runtime.scope import Scope, current_scope
from ..._torch.arguments import tensors_in
from ..._torch.c10d import reduction_of
from ..._torch.patching import while_checking
from ..._torch.private import DisableTorchFunction, in_backward
from ..groups import axis_or_none
from ..names import call_of, calling_function, content_hash, named_arguments, qualified
from ..observer import Place, State, losses_among, observer_in, stated_axes
from ..profile import IN_BACKWARD, IN_FORWARD, RESULT
from ..variables import parameters_in_variables
from .sampler import MOST_PASSES, Sampler
from .traces import Callee, Moment, SampleKey, Sent, Trace, summed_key

MOST_UPDATES: Final = 256
_RECORD: Final = "_spmd_recorded_call"


class _RecordedCall(NamedTuple):
    callee: Callee
    moment: Moment
    inputs: Sequence[SampleKey | None] = ()
    """One for each argument that takes a gradient."""
    outputs: Sequence[SampleKey | None] = ()
    arguments: Sequence[tuple[SampleKey, Tensor]] = ()
    """Only while its forward runs."""


class _InsideFunction(threading.local):
    call: tuple[str, _RecordedCall] | None = None


class ProfileRecorder(Sampler):
    def __init__(self, exact: bool) -> None:
        super().__init__(exact)
        self._state: dict[SampleKey, Tensor] = {}
        self._updates = self._updates_seen = 0
        self._parameters: Any = WeakIdKeyDictionary()
        self._handles: list[RemovableHandle] = []
        self._inside = _InsideFunction()
        self._misnamed: list[SampleKey] = []

    def result(self) -> Trace:
        self._trace.facts = self._dims.facts()
        for key in self._misnamed:
            self._trace.samples.pop(key, None)
            self._trace.samples.pop(key.gradient, None)
        return self._trace

    def _key(self, section: str, place: Place) -> SampleKey:
        key = SampleKey(section, place.owner, place.pattern, (place.copy, place.name))
        if place.stage is not None:
            self._trace.stages[key] = place.stage
        return key

    def _note_axes(self, scope: Scope) -> None:
        if self._passes < MOST_PASSES:
            self._trace.axes.update(self.groups.axes(scope))

    def on_model(self, scope: Scope, root: nn.Module) -> None:
        self._note_axes(scope)
        if self._passes >= MOST_PASSES or in_backward():
            return
        for section, place, tensor in self.state_of(root):
            self._follow(self._key(section, place), tensor)

    def on_gathered(self, scope: Scope, state: Iterable[State]) -> None:
        """They are gone again before backward, so they are taken now."""
        for section, place, tensor in state:
            key = self._key(section, place)
            if moment := self._moment(key):
                self._trace.stated[key] = stated_axes(tensor)
                self._take(key, moment, tensor)
                if tensor.is_leaf:
                    self._watch_parameter(key, tensor)
                elif tensor.requires_grad:
                    self._handles.append(self._watch_gradient(tensor, key, moment))

    def _follow(self, key: SampleKey, tensor: Tensor) -> None:
        known = self._parameters.get(tensor)
        if known is not None and known.section == "variables" != key.section:
            # A pipeline makes a backward pass, to learn its shapes, before its module is seen.
            del self._state[known], self._parameters[tensor]
            self._misnamed.append(known)
        self._state[key] = tensor
        self._watch_parameter(key, tensor)

    def _watch_parameter(self, key: SampleKey, tensor: Tensor) -> None:
        if tensor.requires_grad and tensor.is_leaf and tensor not in self._parameters:
            self._parameters[tensor] = key
            self._handles.append(self._watch_gradient(tensor, key, None))

    def _take_state(self) -> None:
        """Not before the forward, which may yet broadcast it or gather a sharded update."""
        self._updates_seen = self._updates
        for key, tensor in self._state.items():
            self._trace.stated[key] = stated_axes(tensor)
            self._take(key, (self._passes,), tensor)

    def _watch_gradient(
        self, tensor: Tensor, key: SampleKey, moment: Moment | None
    ) -> RemovableHandle:
        def take(grad: Tensor | None) -> None:
            self._take(key.gradient, moment or self._moment(key.gradient), grad)

        with DisableTorchFunction():
            handle: RemovableHandle = tensor.register_hook(unserializable_hook(take))
            hooks: Any = tensor._backward_hooks
        # The program's own hooks may reduce the gradient, so this one goes first.
        for other in [each for each in hooks if each != handle.id]:
            hooks[other] = hooks.pop(other)
        return handle

    def on_input(self, scope: Scope, place: Place, tensor: Tensor) -> Tensor:
        key = self._key("inputs", place)
        if moment := self._moment(key):
            self._take(key, moment, tensor)
            if tensor.requires_grad and torch.is_grad_enabled():
                self._handles.append(self._watch_gradient(tensor, key, moment))
        return tensor

    def before_backward(self, roots: Sequence[Any]) -> None:
        scope = current_scope()
        self._note_axes(scope)
        for loss in losses_among(roots):
            key = SampleKey("losses", calling_function(), "")
            self._take(key, self._moment(key), loss)
            # What the loss is remains to be learnt.
            self.excuse_loss(scope, loss, list(self._trace.axes.values()))
        if self._passes < MOST_PASSES and not in_backward():
            for function, name, pattern, tensor in parameters_in_variables():
                if tensor not in self._parameters:
                    self._follow(SampleKey("variables", function, pattern, (0, name)), tensor)
        is_news = self._updates_seen < self._updates <= MOST_UPDATES
        if (self._passes < MOST_PASSES or is_news) and not in_backward():
            self._take_state()
        self._trace.update = self._trace.update or user_location()

    def after_backward(self, roots: Sequence[Any]) -> None:
        super().after_backward(roots)
        if not in_backward():
            self._passes += 1
            self._counts.clear()

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._updates += 1
        self._trace.update = user_location()

    def on_function(self, cls: type, args: Sequence[Any], result: Any) -> None:
        for output in tensors_in(result):
            kinds = (memory.type_of(output) or UNKNOWN).certain().axes
            self._trace.converted.update(axis for axis, kind in kinds.items() if kind is I)

    def before_move(self, move: Move, x: Tensor) -> None:
        self._trace.converted.add(move.axis)

    def before_collective(self, collective: Collective) -> None:
        axis = axis_or_none(collective.group)
        if axis is None or self._passes >= MOST_PASSES:
            return
        adds = collective.kind in REDUCING
        adds = adds and reduction_of(collective.arguments).name in ("sum", "avg", "premul_sum")
        if self._inside.call is not None:
            phase, call = self._inside.call
            sent = Sent(phase, collective.kind, axis, adds)
            self._trace.calls[call.callee][phase, call.moment].add(sent)
            if adds and collective.inputs:
                key = summed_key(call.callee, sent)
                self._take(key, self._moment(key), *collective.inputs)
                for key, argument in call.arguments:
                    with DisableTorchFunction(), undispatched():
                        if self._dims.holds_only(collective.inputs, argument):
                            self._trace.summed.add((key, axis))
        elif (function := current_scope().call) is not None:
            # The results of PyTorch's differentiable collectives are R.
            if not function.cls.__module__.startswith("torch.distributed.nn"):
                self._trace.converted.add(axis)
        elif adds:
            for x in collective.inputs:
                keys = [key for p, key in self._parameters.items() if _is_gradient_of(x, p)]
                self._trace.reduced.update((key, axis) for key in keys or [None] * (x.numel() > 1))

    def rule_for_undeclared(self, otherwise: Rule) -> Rule:
        return functools.partial(self._forward, otherwise)

    def _forward(self, rule: Rule, function: FunctionCall) -> Any:
        self._note_axes(function.scope)
        arguments = named_arguments(function.cls, function.args, function.kwargs)
        groups = tuple(
            (name, axis)
            for name, value in arguments
            if isinstance(value, ProcessGroup) and (axis := axis_or_none(value))
        )
        cls = function.cls
        callee = Callee(qualified(cls), content_hash(cls), call_of(arguments), groups)
        moment = self._moment(callee)
        if moment is None:
            return rule(function)
        inputs, tensors = [], []
        for at, (name, value) in enumerate(arguments):
            key = SampleKey("functions", callee, name, at) if isinstance(value, Tensor) else None
            self._take(key, moment, value)
            inputs.append(key if key and value.requires_grad else None)
            tensors += [(key, value)] if key and self._follows_dims else []
        running = _RecordedCall(callee, moment, arguments=tensors)
        result = self._run(IN_FORWARD, running, rule, function)
        results = result if isinstance(result, tuple) else (result,)
        outputs = [
            SampleKey("functions", callee, RESULT, at if result is results else None)
            if isinstance(value, Tensor)
            else None
            for at, value in enumerate(results)
        ]
        for key, value in zip(outputs, results, strict=True):
            self._take(key, moment, value)
        if function.ctx is not None:
            vars(function.ctx)[_RECORD] = _RecordedCall(callee, moment, inputs, outputs)
        return result

    def backward(self, run: Callable[..., Any], ctx: Any, grads: Sequence[Any]) -> Any:
        call: _RecordedCall | None = vars(ctx).get(_RECORD)
        if call is None:
            callee = Callee(qualified(ctx._forward_cls))
            moment = self._moment(callee)
            # Reentrant checkpointing runs a whole pass inside its backward.
            if moment is None or "checkpoint" in callee.name.lower():
                return run(ctx, *grads)
            call = _RecordedCall(callee, moment)
        received = grads[0] if len(grads) == 1 and isinstance(grads[0], list) else grads
        for at, key in enumerate(call.outputs):
            self._take(key and key.gradient, call.moment, received[at])
        result = self._run(IN_BACKWARD, call, run, ctx, *grads)
        returned = result if isinstance(result, (tuple, list)) else (result,)
        for key, grad in zip(call.inputs, returned, strict=False):
            self._take(key and key.gradient, call.moment, grad)
        return result

    def _run(self, phase: str, call: _RecordedCall, run: Callable[..., Any], *args: Any) -> Any:
        self._trace.calls.setdefault(call.callee, {}).setdefault((phase, call.moment), set())
        outer, self._inside.call = self._inside.call, (phase, call)
        try:
            return run(*args)
        finally:
            self._inside.call = outer

    def on_exit(self, error: BaseException | None) -> None:
        if error is None and not self._updates_seen:
            self._take_state()
        for handle in self._handles:
            handle.remove()
        self._state.clear()


def _is_gradient_of(x: Tensor, parameter: Tensor) -> bool:
    grad = parameter.grad
    return grad is not None and memory.same_storage(x, grad)


def _backward(original: Callable[..., Any], ctx: Any, *grads: Any) -> Any:
    recorder = observer_in(current_scope(), ProfileRecorder)
    if recorder is None or issubclass(ctx._forward_cls, Step):
        return original(ctx, *grads)
    return recorder.backward(original, ctx, grads)


while_checking.wrap(BackwardCFunction, "apply")(_backward)
while_checking.wrap(BackwardCFunction, "apply_boxed", optional=True)(_backward)
