"""Checking one ordinary op: read the operands, find or make a plan, run, and stamp."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from ..._core.tensor_type import UNKNOWN
from ..._ops import BoundCall, Invocation
from ..._runtime import memory
from ..._runtime.scalar import without_scalars
from ..._runtime.scope import Scope
from ..._runtime.tags import TYPE, is_dtensor, own_type
from ..._runtime.trace_log import Tracing, log_types
from ..._torch.arguments import tensors_in
from ..memo import remember
from ..memory.untracked import note_reads
from ..operands import notify_watches, stamp_results, undispatched
from ..routes import route_for, routes
from ..verdict.trails import known_trail, leaves_around
from ..verdict.updates import note_write
from .call import OpCall
from .gaps import mark_gaps
from .plan import Plan
from .results import stamp_new, stamp_views
from .writes import Rewrite, Writes


def operate(
    scope: Scope,
    invocation: Invocation,
    func: Any,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    shortcut: Any = None,
) -> Any:
    """Check and make a call. If a stamp is all it takes, the mode will find that at `shortcut`."""
    if invocation.foreach:
        return _operate_on_lists(scope, invocation, func, args, kwargs)
    operation = Operation(scope, invocation, func, args, kwargs)
    if operation.is_foreign:
        operation.note_foreign_write()
        return func(*args, **kwargs)
    if invocation.inplace and invocation.op.view:
        return _reshape_in_place(scope, invocation, func, args, kwargs)
    operation.check_writes()
    result = operation.run()
    operation.finish(result, shortcut)
    return result


def as_ordinary_op(scope: Scope, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """For a handler that finds nothing special in a call."""
    return operate(scope, (routes.get(func) or route_for(func)).invocation, func, args, kwargs)


def _operate_on_lists(
    scope: Scope, invocation: Invocation, func: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """A foreach op is one op for the first items of its lists, one for the second, and so on."""
    first = next(value for value in (*args, *kwargs.values()) if isinstance(value, (list, tuple)))
    operations = [
        Operation(
            scope,
            invocation,
            func,
            [_item(value, at) for value in args],
            {name: _item(value, at) for name, value in kwargs.items()},
        )
        for at in range(len(first))
    ]
    checked = [operation for operation in operations if not operation.is_foreign]
    for operation in checked:
        operation.check_writes()
    if any(operation.has_scalars for operation in checked):
        args, kwargs = without_scalars((args, kwargs))
    result = func(*args, **kwargs)
    is_list = isinstance(result, (list, tuple)) and len(result) == len(operations)
    for at, operation in enumerate(operations):
        if operation.is_foreign:
            operation.note_foreign_write()
        else:
            operation.finish(result[at] if is_list else None)
    return result


def _item(value: Any, at: int) -> Any:
    if isinstance(value, (list, tuple)):
        return value[at] if at < len(value) else None
    return value


def _reshape_in_place(
    scope: Scope, invocation: Invocation, func: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """Such as `t_()`: a view of the tensor as it was, which takes its place."""
    target, own = args[0], own_type(args[0])
    if own is None or own.spec is None:
        return func(*args, **kwargs)
    with undispatched():
        before = target.detach()
    view = OpCall(scope, invocation._replace(inplace=False), func, (before, *args[1:]), kwargs)
    result = func(*args, **kwargs)
    plan = view.plan([target], tuple(own if v is before else own_type(v) for v in view.values))
    setattr(target, TYPE, UNKNOWN if plan.conflict else own.replace(spec=plan.result(0).spec))
    return result


class Operation(OpCall):
    """Call `check_writes`, make the call, and give its result to `finish`."""

    known: Any
    """What the memo has for this very call: a type, a `Rewrite`, or a plan that is not verified."""
    writes: Writes

    def check_writes(self) -> None:
        self.known = self._recall()
        if self.known is None:
            self.writes = Writes(self)

    def note_foreign_write(self) -> None:
        """DTensor sees to the axes of its own mesh."""
        if self.invocation.inplace and self.args and is_dtensor(target := self.args[0]):
            note_write(self.scope, target, None, None)

    def _recall(self) -> Any:
        assert self.scope.memo is not None
        known = self.scope.memo.get(self.key)
        if Tracing.enabled or (memory.tracked and any(map(memory.is_tracked, self.values))):
            return None
        for at in known.targets if type(known) is Rewrite else ():
            target = self.values[at]
            # Another tensor over the same memory may have a type that the write would break.
            if type(target) is Parameter:
                if leaves_around(target):
                    return None
            elif (found := memory.memory_of(target)) and (found.retyped or found.parameters):
                return None
        return known

    def finish(self, result: Any, shortcut: Any = None) -> None:
        """Record the writes, and type the result."""
        session: Any = self.scope.session
        if type(self.known) is Plan:
            self._finish_unverified(self.known, tensors_in(result))
            return
        if self.known is not None:
            session.findings._ops_checked += 1
            if type(self.known) is Rewrite:
                self._finish_rewrite(self.known)
            else:
                stamp_results(result, self.known)
            return
        outputs, name, writes = tensors_in(result), self.invocation.name, self.writes
        reads_tracked = bool(memory.tracked) and not self.only_views(outputs)
        if reads_tracked and torch.is_grad_enabled():
            self._note_reads(outputs)
        writes.record()
        plan = writes.plan
        is_view = self.invocation.op.view and stamp_views(self, outputs)
        if plan is None and not is_view:
            plan = stamp_new(
                self, outputs, shortcut, bool(writes.items), isinstance(result, Tensor)
            )
        elif plan is not None and plan.results:
            for at, output in enumerate(outputs):
                if not any(output is value for value in self.values):
                    output.__dict__.setdefault(TYPE, plan.result(at))
        if reads_tracked or (memory.tracked and any(o.requires_grad for o in outputs)):
            notify_watches(self.values, outputs)
        if rewrite := writes.plain_rewrite():
            remember(self.scope, self.key, rewrite)
        session.count(self.scope, plan)
        if plan is not None and plan.results and torch.is_grad_enabled():
            mark_gaps(self, plan, outputs, [write.target for write in writes.items])
        if Tracing.enabled and outputs:
            log_types(name, self.types, own_type(outputs[0]))
        if session.watches_ops:
            session.notify(self.scope, "on_op", name, self.values, outputs)
            if session.listeners("on_op_call"):
                call = BoundCall(self.invocation.op, self.args, self.kwargs)
                call.outputs = outputs
                session.notify(self.scope, "on_op_call", call)

    def _finish_rewrite(self, rewrite: Rewrite) -> None:
        for target in map(self.values.__getitem__, rewrite.targets):
            if target.requires_grad or known_trail(target):
                note_write(self.scope, target, own_type(target), own_type(target))
            if type(target) is not Parameter:
                memory.note_version(target, create=False)

    def _finish_unverified(self, plan: Plan, outputs: Sequence[Tensor]) -> None:
        given = list(map(id, self.values))
        for output in outputs:
            if id(output) not in given and not is_dtensor(output):
                setattr(output, TYPE, plan.results[0])
        self.scope.session.count(self.scope, plan)  # type: ignore[union-attr]
        if torch.is_grad_enabled():
            mark_gaps(self, plan, outputs, ())

    def _note_reads(self, outputs: Sequence[Tensor]) -> None:
        targets = [write.target for write in self.writes.items]
        read = self.values[1:] if targets and self.invocation.op.overwrites else self.values
        fresh = [t for t in outputs if not any(t is value for value in self.values)]
        # A write through a view is recorded in the history of its base.
        note_reads(read, [*fresh, *(t if t._base is None else t._base for t in targets)])
