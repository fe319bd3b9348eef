"""Autograd's part of the trace: Functions, backward passes, and gradients that reach weights."""

from __future__ import annotations

import contextlib
import inspect
import itertools
from collections.abc import Sequence
from typing import Any, Final

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from ..._core.diagnostics.locations import Site
from ..._torch.arguments import tensors_in
from ..._torch.engine import wrap_run_backward
from ..._torch.frames import own_code_location
from ..._torch.patching import Original, Patches
from ..._torch.private import AccumulateGrad
from ..._verify.recording.writer import is_real_valued, local_part
from .. import trace
from ..trace import Effect, Group, Op, Span
from .mode import TracingMode
from .weights import Weights
from .writer import TraceWriter

_CALL: Final = "_spmd_traced_call"
_ENGINE_PARAMETERS: Final = ("tensors", "grad_tensors", "keep_graph", "create_graph", "inputs")


class Functions:
    def __init__(self, writer: TraceWriter, weights: Weights, mode: TracingMode) -> None:
        self._writer, self._weights, self._mode = writer, weights, mode
        self._calls = itertools.count()
        self._backward_passes = 0

    def patch(self, patches: Patches) -> None:
        wrap_run_backward(patches, self._run_backward)
        patches.wrap(BackwardCFunction, "apply")(self._run_function_backward)
        patches.wrap(BackwardCFunction, "apply_boxed", optional=True)(self._run_function_backward)

    def _spans(self, values: Any) -> list[Span]:
        real = (each for each in tensors_in(values) if is_real_valued(each))
        return [self._writer.span(each) for each in real]

    def _fill_blanks(self, inputs: Sequence[Span], outputs: Any) -> None:
        """What no op has filled was filled by a kernel that we do not see."""
        for each in map(local_part, tensors_in(outputs)):
            if (notes := self._writer.notes(each)).is_blank:
                notes.is_blank = False
                self._writer.add(Op(1, Effect.OTHER, inputs, (self._writer.span(each),)))

    def start(
        self,
        name: str,
        args: Sequence[Any],
        *,
        is_dtensors: bool = False,
        recounts: tuple[Group, int] | None = None,
    ) -> int | None:
        """The call's number, if a gradient can flow through it."""
        writer = self._writer
        if not (writer.is_on and torch.is_grad_enabled()):
            return None
        with writer.aside():
            flowing = [x if isinstance(x, Tensor) and x.requires_grad else None for x in args]
            tensors = [each for each in flowing if each is not None]
            if tensors and not any(local_part(each).is_meta for each in tensors):
                self._weights.note_reads(tensors)
                self._mode.note_hidden_writes(list(map(local_part, tensors)))
                inputs = [None if each is None else writer.span(each) for each in flowing]
                call, site = next(self._calls), own_code_location()
                writer.add(trace.FunctionStart(call, name, inputs, is_dtensors, site, recounts))
                return call
        return None

    def finish(self, call: int | None, args: Sequence[Any], result: Any) -> None:
        if call is None or not self._writer.is_on:
            return
        with self._writer.aside():
            inputs = self._spans(args)
            self._fill_blanks(inputs, result)
            self._writer.add(trace.FunctionEnd(call, self._spans(result)))
            for node in (each.grad_fn for each in tensors_in(result)):
                if isinstance(node, BackwardCFunction):
                    vars(node).setdefault(_CALL, (call, inputs))

    def _run_function_backward(self, original: Original, ctx: Any, *grads: Any) -> Any:
        writer = self._writer
        if _CALL not in vars(ctx) or not writer.is_on:
            return original(ctx, *grads)
        (call, inputs), passes, given = vars(ctx)[_CALL], self._backward_passes, []
        with writer.aside():
            given = self._spans(grads)
            writer.add(trace.BackwardStart(call, given))
        with self._mode.inside_function():
            result = original(ctx, *grads)
        with writer.aside():
            self._fill_blanks([*given, *inputs], result)
            shared = {each.storage for each in given}
            returned = tuple(
                writer.set_apart(x) if type(x) is Tensor and writer.span(x).storage in shared else x
                for x in (result if isinstance(result, tuple) else (result,))
            )
            result = returned if isinstance(result, tuple) else returned[0]
            spans = [writer.span(x) if isinstance(x, Tensor) else None for x in returned]
            code = getattr(inspect.unwrap(ctx._forward_cls.backward), "__code__", None)
            is_own = not ctx._forward_cls.__module__.startswith(("torch.", "spmd_types."))
            site = Site(code).location() if code and is_own else None
            writer.add(trace.BackwardEnd(call, spans, self._backward_passes != passes, site))
        return result

    def _run_backward(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(_ENGINE_PARAMETERS, args, strict=False)) | kwargs
        writer, accumulates = self._writer, bool(given.get("accumulate_grad"))
        if not writer.is_on or (given["create_graph"] and not accumulates):
            return original(*args, **kwargs)
        self._backward_passes += 1
        with contextlib.ExitStack() as hooks:
            with writer.aside():
                self._seed(given, hooks if accumulates else None)
            result = original(*args, **kwargs)
        with writer.aside():
            for leaf, gradient in () if accumulates else zip(given["inputs"], result, strict=True):
                self._arrive(leaf, (gradient,))
        return result

    def _seed(self, given: dict[str, Any], hooks: contextlib.ExitStack | None) -> None:
        writer, nodes = self._writer, []
        writer.has_trained = True
        for root, seed in zip(given["tensors"], given["grad_tensors"], strict=True):
            nodes.append(root.grad_fn if isinstance(root, Tensor) else root.node)
            if isinstance(root, Tensor) and seed is not None and not local_part(root).is_meta:
                writer.add(trace.Seed(writer.span(root), writer.span(seed), own_code_location()))
        seen = set(nodes)
        for node in filter(None, nodes) if hooks is not None else ():
            following = {each for each, _ in node.next_functions} - seen
            seen |= following
            nodes += following
            if type(node) is AccumulateGrad and hooks is not None:
                self._watch(node, hooks)

    def _watch(self, node: Any, hooks: contextlib.ExitStack) -> None:
        def arrive(gradients: Sequence[Tensor | None]) -> None:
            with self._writer.aside():
                self._arrive(node.variable, gradients)

        hooks.callback(node.register_prehook(arrive).remove)

    def _arrive(self, leaf: Any, gradients: Sequence[Tensor | None]) -> None:
        weight = self._weights.known(leaf)
        if weight is not None and gradients[0] is not None:
            self._weights.name_again(leaf, weight)
            self._writer.add(trace.Arrival(weight, self._writer.span(gradients[0])))
