"""Megatron's DDP, which keeps gradients in `main_grad`, a view of a flat buffer.

One buffer holds gradients of several types, on two meshes, and is cut at points that ignore them.
So each `main_grad` is given the type that Megatron's bookkeeping leaves it with.
"""

from __future__ import annotations

import contextlib
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Final

from torch import Tensor

from ..._core.axis_types import P, R, V
from ..._core.distributed_calls import Kind
from ..._core.mesh_axis import MeshAxis, flatten_axes
from ..._core.rules.local import mixed_gradient
from ..._core.rules.moves import summed_twice
from ..._core.tensor_type import UNKNOWN, Content, TensorType
from ..._torch.private import in_backward
from .. import sdk
from ..replicas import require_replicated
from ..sdk import Original, Scope
from .package import megatron

_DDP: Final = "distributed.distributed_data_parallel:DistributedDataParallel"
_BUFFER: Final = "distributed.param_and_grad_buffer:_ParamAndGradBuffer"
_BUCKET_GROUP: Final = "distributed.param_and_grad_buffer:_ParamAndGradBucketGroup"
_DDP_MODULE: Final = "megatron.core.distributed.distributed_data_parallel"
_ZERO: Final = TensorType.of({}, content=Content.ZERO)
_OUT_OF_SIGHT: Final = UNKNOWN.replace(content=Content.OPAQUE)

_wrappers: Final[weakref.WeakSet[Any]] = weakref.WeakSet()
_buffers: Final[weakref.WeakSet[Any]] = weakref.WeakSet()
"""The wrappers that have run since checking began, and the buffers that have been typed."""

megatron.trust(_DDP, "__init__", "broadcast_params", "start_param_sync")
megatron.trust(_BUCKET_GROUP, "start_param_sync", "finish_param_sync")


def _stamp_all(buffer: Any, typ: TensorType) -> None:
    for parameter in buffer.params:
        sdk.stamp_gradient(parameter.main_grad, typ)


@megatron.after_checking
def _forget_gradients() -> None:
    """Unchecked code may reduce them, and a collective leaves no trace of its write."""
    for buffer in _buffers:
        _stamp_all(buffer, _OUT_OF_SIGHT)
    _buffers.clear()
    _wrappers.clear()


def forget_unseen_writes() -> None:
    for buffer in _buffers:
        if sdk.written_unseen(buffer.grad_data):
            _stamp_all(buffer, _OUT_OF_SIGHT)


@megatron.patch(_DDP, "forward")
def _forward(original: Original, ddp: Any, /, *args: Any, **kwargs: Any) -> Any:
    scope = sdk.current_scope()
    if scope.session is not None:
        sdk.claim_axes(scope, sdk.axis_of_group(ddp.dp_cp_group), ())
        _wrappers.add(ddp)
        _buffers.update([*ddp.buffers, *ddp.expert_parallel_buffers])
    return original(ddp, *args, **kwargs)


@megatron.patch(_BUFFER, "reset")
def _zero(original: Original, buffer: Any) -> None:
    sdk.run_unchecked(original, buffer)
    if sdk.current_scope().session is not None:
        _buffers.add(buffer)
        sdk.run_unchecked(_stamp_all, buffer, _ZERO)


@megatron.patch(_BUFFER, "scale_gradients")
@megatron.patch(
    "distributed.finalize_model_grads",
    "_allreduce_embedding_grad",
    "_allreduce_conditional_embedding_grads",
)
def keeping_types(original: Original, *args: Any, **kwargs: Any) -> Any:
    """Scaling changes no type, and nor does a sum over pipeline stages, which are on no mesh."""
    scope = sdk.current_scope()
    if scope.session is None:
        return original(*args, **kwargs)
    with sdk.unchecked(scope, observed=True):
        forget_unseen_writes()
        result = original(*args, **kwargs)
        for buffer in _buffers:
            sdk.note_version(buffer.grad_data)
    return result


def _accumulating(hook: Original, parameter: Any) -> Original:
    def accumulate(*unused: Any) -> None:
        with sdk.unchecked(sdk.current_scope(), observed=True):
            share, main_grad = sdk.current_gradient(parameter), parameter.main_grad
            if parameter.grad is not None:
                typ = sdk.accumulated(sdk.type_of(main_grad), share) if share else _OUT_OF_SIGHT
                sdk.stamp_gradient(main_grad, typ, sdk.Origin("left by backward"))
            hook(*unused)
            sdk.note_version(main_grad)

    return accumulate


@contextlib.contextmanager
def _following_hooks(scope: Scope) -> Iterator[None]:
    """DDP has a hook on each parameter's node, which moves `.grad` to `main_grad`."""
    with contextlib.ExitStack() as stack:
        with sdk.unchecked(scope):
            forget_unseen_writes()
            for node in [node for ddp in _wrappers for node in ddp.grad_accs]:
                with node.register_hook(lambda *_: None) as handle:
                    hooks = handle.hooks_dict_ref()
                for key, hook in list(hooks.items()):
                    if getattr(hook, "__module__", None) == _DDP_MODULE:
                        hooks[key] = _accumulating(hook, node.variable)
                        stack.callback(hooks.__setitem__, key, hook)
        yield


class _MainGradObserver(sdk.Observer):
    def around_backward(self, roots: Sequence[Any], run: Callable[[], Any]) -> Any:
        if in_backward():
            return run()
        with _following_hooks(sdk.current_scope()):
            return run()


megatron.observe(_MainGradObserver())


class AxesOfCollectives(sdk.Observer):
    def __init__(self) -> None:
        self.axes: set[MeshAxis] = set()
        self.gathered: set[MeshAxis] = set()

    def before_collective(self, collective: sdk.Collective) -> None:
        axis = sdk.axis_of_group(collective.group)
        self.axes.add(axis)
        self.gathered.update([axis] * (collective.kind == Kind.ALL_GATHER))


@megatron.patch(_BUCKET_GROUP, "start_grad_sync")
@sdk.api_boundary
def _reduce(original: Original, group: Any, force_all_reduce: bool = False) -> None:
    scope, issued = sdk.current_scope(), AxesOfCollectives()
    arguments = {"force_all_reduce": True} if force_all_reduce else {}
    if scope.session is None:
        original(group, **arguments)
        return
    with sdk.unchecked(scope):
        held = [(b, p, sdk.type_of(p.main_grad)) for b in group.buckets for p in b.params_list]
    with sdk.observing(scope.when_paused(), issued), sdk.live_mode():
        original(group, **arguments)
    axis, config = flatten_axes(issued.axes), group.ddp_config
    scattered = config.use_distributed_optimizer and not force_all_reduce
    origin = sdk.Origin("reduced by Megatron's DDP", None, axis)
    with sdk.unchecked(scope):
        for bucket, parameter, typ in held:
            typ = typ or _OUT_OF_SIGHT
            parts = [part for part in typ.axes if part <= axis]
            divisor = 1 if config.average_in_collective else axis.size()
            require_replicated(scope, parameter, axis, "Megatron's DistributedDataParallel")
            if not math.isclose(bucket.gradient_scaling_factor * divisor, 1):
                _require_pending(scope, parameter, typ, parts)
            # Of a scattered sum, each rank has only its own part.
            after = typ.with_axes(dict.fromkeys(parts, V if scattered else R))
            sdk.stamp_gradient(parameter.main_grad, after, origin if parts else None)


def _require_pending(
    scope: Scope, parameter: Tensor, typ: TensorType, axes: Sequence[MeshAxis]
) -> None:
    """An average may be taken twice, but a sum may not."""
    for axis in axes:
        if axis in typ.mixed or typ.known(axis) is R:
            conflict = mixed_gradient(0, axis) if typ.axes[axis] is P else summed_twice(R, axis)
            sdk.refuse(scope, conflict, "finish_grad_sync", [parameter.main_grad])  # type: ignore[attr-defined]
            return
