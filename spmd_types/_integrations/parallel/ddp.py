"""`DistributedDataParallel`. Its reducer is out of sight, so we state what that does."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Final

import torch
import torch.distributed as dist
from torch import Tensor

from ..._core.axis_types import R
from ..._core.diagnostics.errors import Conflict
from ..._core.mesh_axis import MeshAxis
from ..._core.tensor_type import UNKNOWN, TensorType
from ..._torch import frames
from ..._torch.arguments import tensors_in
from ..._torch.private import (
    DisableTorchFunction,
    GradBucket,
    in_backward,
    register_comm_hook,
)
from .. import sdk
from ..replicas import reduced, require_replicated, unequal_axes
from ..sdk import Original, Scope

_DDP: Final = "nn.parallel.distributed:DistributedDataParallel"

_armed: Final[weakref.WeakKeyDictionary[Any, Any]] = weakref.WeakKeyDictionary()
"""For each wrapper that has run: if its next backward will reduce, the run that said so."""

sdk.pytorch.rule_for("nn.parallel.distributed", "_DDPSink")(sdk.as_identity)
sdk.pytorch.trust(_DDP, "_clear_grad_buffer")


@sdk.pytorch.patch(_DDP, "__init__", "__setstate__")
def _wrap(original: Original, ddp: Any, /, *args: Any, **kwargs: Any) -> None:
    """Until the first forward, the program may still declare other types."""
    sdk.run_unchecked(original, ddp, *args, **kwargs)
    scope = sdk.current_scope()
    if sdk.is_checking(scope):
        with sdk.unchecked(scope):
            axis = sdk.axis_of_group(ddp.process_group)
            axes = [part for part in scope.mesh_axes if part <= axis]
            for tensor in (*_parameters_of(ddp), *_buffers_of(ddp)):
                sdk.assume(tensor, axes, R, "replicated by DDP", loose=True)


@sdk.pytorch.rule_for("nn.modules._functions", "SyncBatchNorm")
def _as_batch_norm(call: sdk.FunctionCall) -> Any:
    """It leaves the gradients of its weights to DDP, and its statistics equal on all ranks."""
    scope, output = call.scope, call.run_unchecked()
    inputs = tensors_in(call.args[:3])
    with sdk.unchecked(scope):
        try:
            operands = sdk.operands_of(scope, inputs, differentiable=True)
            typ = sdk.infer(scope, operands, ()).replace(spec=(sdk.read(inputs[0]) or UNKNOWN).spec)
        except Conflict as conflict:
            sdk.refuse(scope, conflict, "SyncBatchNorm", inputs)
            typ = UNKNOWN
    sdk.stamp(output, typ)
    return output


@sdk.pytorch.patch(_DDP, "_pre_forward")
def _before_forward(original: Original, ddp: Any, /, *inputs: Any, **kwargs: Any) -> Any:
    scope = sdk.current_scope()
    if scope.session is None:
        return original(ddp, *inputs, **kwargs)
    if _armed.get(ddp) is not scope.session.findings:  # A backward may have run between blocks.
        _armed[ddp] = None
    if sdk.is_checking(scope):
        with sdk.unchecked(scope):
            _declare_state(scope, ddp, (inputs, kwargs))
    _let_run_on_fake_group(ddp)
    with sdk.unchecked(scope, observed=True):
        moved = original(ddp, *inputs, **kwargs)
        sdk.carry_types((inputs, kwargs), moved)
    return moved


def _parameters_of(ddp: Any) -> list[Tensor]:
    return [*ddp._module_parameters, *ddp._delay_all_reduce_params]


def _buffers_of(ddp: Any) -> list[Tensor]:
    return [x for name, x in ddp.module.named_buffers() if name not in ddp.parameters_to_ignore]


def _declare_state(scope: Scope, ddp: Any, inputs: Any) -> None:
    axis = sdk.axis_of_group(ddp.process_group)
    parameters = _parameters_of(ddp)
    axes = sdk.claim_axes(scope, axis, (parameters, inputs))
    for parameter in parameters:
        require_replicated(scope, parameter, axis, "DistributedDataParallel")
        sdk.assume(parameter, axes, R, "replicated by DDP")
        sdk.note_wrapped(parameter, axis)
    for buffer in _buffers_of(ddp):
        sdk.assume(buffer, axes, R, "replicated by DDP", loose=True)


@sdk.pytorch.patch(_DDP, "_default_broadcast_coalesced")
def _broadcast_buffers(original: Original, ddp: Any, bufs: Any = None, **kwargs: Any) -> None:
    buffers, axis = bufs or ddp.modules_buffers, sdk.axis_of_group(ddp.process_group)
    types = [sdk.type_of(buffer) for buffer in buffers]
    original(ddp, bufs, **kwargs)
    if sdk.current_scope().session is None:
        return
    with DisableTorchFunction():
        for buffer, typ in zip(buffers, types, strict=True):
            if typ is not None:
                equal = dict.fromkeys(unequal_axes(typ, axis), R)
                typ = typ.replace(axes={**typ.axes, **equal}, loose={*typ.loose, *equal})
                sdk.record_write(buffer, typ)


def _let_run_on_fake_group(ddp: Any) -> None:
    """The reducer's own all-reduce reads a result that the fake backend does not give."""

    def average(group: Any, bucket: Any) -> Any:
        buffer = bucket.buffer()
        dist.all_reduce(buffer, dist.ReduceOp.AVG, group=group)
        done: Any = torch.futures.Future()
        done.set_result(buffer)
        return done

    group = ddp.process_group
    if dist.get_backend(group) == "fake" and getattr(ddp, "_comm_hooks", None) == []:
        ddp._comm_hooks.append((average, group))
        with contextlib.suppress(RuntimeError):  # It has a built-in hook.
            register_comm_hook(ddp.reducer, group, average)


@sdk.pytorch.patch("distributed:Reducer", "prepare_for_backward")
def _arm(original: Original, reducer: Any, *args: Any) -> None:
    original(reducer, *args)
    session = sdk.current_scope().session
    for ddp in list(_armed):
        if session is not None and getattr(ddp, "reducer", None) is reducer:
            _armed[ddp] = session.findings


@sdk.pytorch.patch("distributed:GradBucket", "buffer", "gradients")
def _hand_to_hook(original: Original, bucket: Any) -> Any:
    """Comm hooks may compress in ways that no type allows, so their arithmetic is not checked."""
    result = original(bucket)
    if sdk.current_scope().session is not None:
        for tensor in tensors_in(result):
            sdk.stamp(tensor, UNKNOWN)
    return result


def _bucket_of_running_hook() -> Any:
    """DDP requires a comm hook to call its second parameter `bucket`."""
    for frame in frames.stack():
        code = frame.f_code
        if "bucket" in code.co_varnames[: code.co_argcount]:
            bucket = frame.f_locals.get("bucket")
            if isinstance(bucket, GradBucket):
                return bucket
    return None


class _ReducerPass(sdk.Observer):
    """What one wrapper does to its gradients in one backward pass."""

    def __init__(self, ddp: Any) -> None:
        self.ddp, self.has_hook = ddp, bool(getattr(ddp, "_comm_hooks", None))
        self.parameters = [p for p in _parameters_of(ddp) if p.requires_grad]
        self.taken: dict[int, TensorType | None] = {}
        """The type of each gradient as the reducer took it, by the address of its parameter."""
        self.hook_axes: dict[int, set[MeshAxis]] = {}

    def take(self, parameter: Tensor) -> None:
        with DisableTorchFunction():
            self.taken[id(parameter)] = sdk.current_gradient(parameter)

    def before_collective(self, collective: sdk.Collective) -> None:
        bucket = _bucket_of_running_hook()
        for parameter in bucket.parameters() if bucket else ():
            self.hook_axes.setdefault(id(parameter), set()).add(sdk.axis_of_group(collective.group))

    def finish(self) -> None:
        try:
            self.ddp.reducer._check_reducer_finalized()
        except RuntimeError:  # It still waits for the gradient of some parameter.
            return
        _armed[self.ddp] = None
        axis = sdk.axis_of_group(self.ddp.process_group)
        delayed = set(map(id, self.ddp._delay_all_reduce_params))
        origin = sdk.Origin("left by a comm hook" if self.has_hook else "averaged by DDP")
        for parameter in self.parameters:
            grad = parameter.grad
            if grad is not None:
                # The reducer also fills the gradients that only other ranks computed.
                unused = (sdk.type_of(grad) or UNKNOWN).firm().certain()
                typ = self.taken.get(id(parameter), unused) or UNKNOWN
                by_hook = self.has_hook and id(parameter) not in delayed
                axes = self.hook_axes.get(id(parameter), ()) if by_hook else [axis]
                sdk.stamp_gradient(grad, reduced(typ, axes), origin)


@contextlib.contextmanager
def _reducing(scope: Scope) -> Iterator[None]:
    reductions = [_ReducerPass(ddp) for ddp, run in list(_armed.items()) if run is not None]
    with contextlib.ExitStack() as stack:
        with sdk.unchecked(scope):
            for reduction in reductions:
                for parameter in reduction.parameters:
                    handle = parameter.register_post_accumulate_grad_hook(reduction.take)
                    stack.callback(handle.remove)
        for reduction in reductions:
            if reduction.has_hook:
                stack.enter_context(sdk.observing(sdk.current_scope(), reduction))
        yield
    with sdk.unchecked(scope):
        for reduction in reductions:
            if reduction.taken:
                reduction.finish()


class _DDPObserver(sdk.Observer):
    def around_backward(self, roots: Sequence[Any], run: Callable[[], Any]) -> Any:
        if not _armed or in_backward():
            return run()
        with _reducing(sdk.current_scope()):
            return run()


sdk.pytorch.observe(_DDPObserver())
