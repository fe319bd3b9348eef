"""Autograd Functions: their forward is taped like other code, and their backward is watched."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any, Final

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from ..._core.diagnostics.locations import Site as CodeSite
from ..._core.diagnostics.locations import user_frame
from ..._torch.arguments import tensors_in
from ..._torch.frames import frame_at, own_code_location
from ..._torch.patching import Original, Patches
from ..tape import FunctionBackward, FunctionEnd, FunctionStart
from ..values import Stored
from .gradients import GradientWatch
from .routes import Body, Routes
from .writer import TapeWriter, has_values, is_real_valued, local_part

_CALL: Final = "_spmd_taped_call"


def is_meant_cut(body: Body | None, base: Tensor) -> bool:
    """In a forward, `detach` changes nothing, except in the function that a checkpoint runs."""
    if body is None:
        return True
    if body.runs_callable is None or id(base) in body.tensors:
        return False
    frame = user_frame()
    return frame is not None and frame.f_code is not body.runs_callable


class Functions:
    def __init__(self, writer: TapeWriter, routes: Routes, gradients: GradientWatch) -> None:
        self._writer, self._routes, self._gradients = writer, routes, gradients

    def patch(self, patches: Patches) -> None:
        patches.wrap(BackwardCFunction, "apply")(self._run_backward)
        patches.wrap(BackwardCFunction, "apply_boxed", optional=True)(self._run_backward)
        patches.wrap(torch.no_grad, "__enter__")(self._enter_no_grad)
        patches.wrap(torch.no_grad, "__exit__")(self._exit_no_grad)

    def run(self, cls: Any, args: Sequence[Any], run: Callable[[], Any], node: Any = None) -> Any:
        """`node` is given if the outputs will get it only afterwards."""
        started = self.start(cls, args)
        try:
            result = run()
        except BaseException:
            if started is not None:
                self._routes.leave(started[0])
            raise
        if started is not None:
            self.finish(*started, result, node)
        return result

    def start(self, cls: Any, args: Sequence[Any]) -> tuple[Body, FunctionEnd] | None:
        """`cls` is None for this package's own collectives."""
        writer, routes = self._writer, self._routes
        if not writer.is_active:
            return None
        with writer.aside():
            tensors = [each for each in tensors_in(args) if not local_part(each).is_meta]
            found = {id(each): routes.route_of(each) for each in tensors}
            if all(route is None for route in found.values()):
                return None
            inputs = [None if found.get(id(x)) is None else routes.source(x) for x in args]
            name = getattr(cls, "__name__", "")
            end = FunctionEnd(writer.new_number(), name, inputs, (), {}, own_code_location())
            end.is_library = cls is None or cls.__module__.startswith(("torch.", "spmd_types."))
            values = [local_part(each) for each in tensors]
            digests = (writer.values.keep(x, digest_only=True) for x in values if has_values(x))
            if not end.is_library:
                end.signature = (cls.__qualname__, *digests)
            writer.add(FunctionStart(end.route, inputs))
            body = routes.enter(((x, found[id(x)]) for x in tensors), is_function=True)
            if any(callable(each) and not inspect.isclass(each) for each in args):
                body.runs_callable = getattr(inspect.unwrap(cls.forward), "__code__", cls)
            return body, end
        return None

    def finish(self, body: Body, end: FunctionEnd, result: Any, node: Any = None) -> None:
        writer, routes = self._writer, self._routes
        items = result if isinstance(result, tuple) else (result,)
        outputs = [x if isinstance(x, Tensor) and is_real_valued(x) else None for x in items]
        aliases: dict[int, int] = {}
        with writer.aside():
            for at, output in enumerate(outputs):
                number = -1 if output is None else writer.notes(local_part(output)).number
                body.is_opaque |= number in body.blank
                if output is not None and number in body.input_storages:
                    known = body.tensors.get(id(output)) or body.tensors.get(id(local_part(output)))
                    route = known.route if known else body.input_storages[number]
                    if route is not None and number not in body.written:
                        aliases[at] = route
        routes.leave(body)
        with writer.aside():
            end.outputs = [x if x is None else writer.region(local_part(x)) for x in outputs]
            end.aliases, end.communicates, end.is_opaque = (
                aliases,
                body.communicates,
                body.is_opaque,
            )
            if body.communicates or (body.runs_callable and not body.is_opaque):
                end.signature = None
            elif body.is_opaque and end.signature is None:
                end.signature = (end.name, writer.rank, end.route)
            writer.add(end)
            for at, output in enumerate(outputs):
                if output is None:
                    continue
                if at not in aliases:
                    routes.derived([local_part(output)], unseen=False)
                elif node or output.grad_fn is not None or not output.requires_grad:
                    routes.divert(output, end.route)
                if isinstance(own := node or output.grad_fn, BackwardCFunction):
                    vars(own).setdefault(_CALL, end)

    def _run_backward(self, original: Original, ctx: Any, *grads: Any) -> Any:
        end: FunctionEnd | None = vars(ctx).get(_CALL)
        if end is None or not self._writer.is_active:
            return original(ctx, *grads)
        is_boxed = len(grads) == 1 and isinstance(grads[0], list)
        given = self._keep(grads[0] if is_boxed else grads) if end.signature else []
        before = self._gradients.collectives
        result = original(ctx, *grads)
        communicates = self._gradients.collectives != before
        returned = result if isinstance(result, tuple) else (result,)
        kept = self._keep(returned) if end.signature and not communicates else []
        code = getattr(inspect.unwrap(ctx._forward_cls.backward), "__code__", None)
        site = None if end.is_library or code is None else CodeSite(code).location()
        passes = self._gradients.passes
        self._writer.add(FunctionBackward(end.route, passes, communicates, given, kept, site))
        return result

    def _keep(self, values: Sequence[Any]) -> list[Stored | None]:
        keep = self._writer.values.keep
        with self._writer.aside():
            return [keep(local_part(x)) if isinstance(x, Tensor) else None for x in values]
        return []

    def _enter_no_grad(self, original: Original, block: Any) -> Any:
        body = self._routes.thread.body
        is_inner = body is not None and body.runs_callable is not None
        if body is not None and is_inner and _asker() is not body.runs_callable:
            block._spmd_body = body
            body.cuts += 1
        return original(block)

    def _exit_no_grad(self, original: Original, block: Any, *error: Any) -> Any:
        if (body := vars(block).pop("_spmd_body", None)) is not None:
            body.cuts -= 1
        return original(block, *error)


def _asker() -> Any:
    """The code that has entered `no_grad`, or the function that it decorates."""
    frame = frame_at(3)
    decorated = frame.f_locals.get("func") if frame.f_code.co_name == "decorate_context" else None
    return getattr(inspect.unwrap(decorated), "__code__", None) if decorated else frame.f_code
