"""Megatron's DDP and optimizers, which keep gradients in `main_grad`, a view of a flat buffer.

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

from ..._checker.autograd.gradients import accumulated, current_gradient, stamp_gradient
from ..._checker.autograd.optimizers import check_update
from ..._checker.distributed import check
from ..._checker.errors import refuse
from ..._checker.events import Observer
from ..._checker.loader import observe_every_run
from ..._checker.mode import live_mode, unchecked
from ..._checker.operands import ZERO, relied_on
from ..._checker.session import session_of
from ..._core.axis_types import P, R, V
from ..._core.mesh_axis import MeshAxis, flatten_axes
from ..._core.rules.local import mixed_gradient
from ..._core.rules.moves import summed_twice
from ..._core.tensor_type import UNKNOWN, Content, TensorType
from ..._runtime import memory
from ..._runtime.control import is_checking
from ..._runtime.mesh.axes import axis_of_group
from ..._runtime.scope import Scope, current_scope, enter
from ..._runtime.tags import Origin, own_type
from ..._runtime.tracebacks import api_boundary
from ..._torch.patching import Undo, while_checking
from ..._torch.private import in_backward
from ..sdk import Original, claim_axes, require_replicated, run_unchecked, trust
from .lookup import find

_DDP: Final = find("distributed.distributed_data_parallel:DistributedDataParallel")
_Buffer: Final = find("distributed.param_and_grad_buffer:_ParamAndGradBuffer")
_BucketGroup: Final = find("distributed.param_and_grad_buffer:_ParamAndGradBucketGroup")
_DistributedOptimizer: Final = find("optimizer.distrib_optimizer:DistributedOptimizer")
_OUT_OF_SIGHT: Final = UNKNOWN.replace(content=Content.OPAQUE)

_wrappers: Final[weakref.WeakSet[Any]] = weakref.WeakSet()
_buffers: Final[weakref.WeakSet[Any]] = weakref.WeakSet()
"""The wrappers that have run since checking began, and the buffers that have been typed."""

trust(_DDP, "__init__", "broadcast_params", "start_param_sync")
trust(_BucketGroup, "start_param_sync", "finish_param_sync")


def _stamp_all(buffer: Any, typ: TensorType) -> None:
    for parameter in buffer.params:
        stamp_gradient(parameter.main_grad, typ)


@while_checking.add
def _forget_gradients_afterwards() -> Undo:
    """Unchecked code may reduce them, and a collective leaves no trace of its write."""

    def forget() -> None:
        for buffer in _buffers:
            _stamp_all(buffer, _OUT_OF_SIGHT)
        _buffers.clear()
        _wrappers.clear()

    return forget


def _forget_unseen_writes() -> None:
    for buffer in _buffers:
        if memory.written_unseen(buffer.grad_data):
            _stamp_all(buffer, _OUT_OF_SIGHT)


@while_checking.wrap(_DDP, "forward")
def _forward(original: Original, ddp: Any, /, *args: Any, **kwargs: Any) -> Any:
    scope = current_scope()
    if scope.session is not None:
        claim_axes(scope, axis_of_group(ddp.dp_cp_group), ())
        _wrappers.add(ddp)
        _buffers.update([*ddp.buffers, *ddp.expert_parallel_buffers])
    return original(ddp, *args, **kwargs)


@while_checking.wrap(_Buffer, "reset")
def _zero(original: Original, buffer: Any) -> None:
    run_unchecked(original, buffer)
    if current_scope().session is not None:
        _buffers.add(buffer)
        run_unchecked(_stamp_all, buffer, ZERO)


@while_checking.wrap(_Buffer, "scale_gradients")
@while_checking.wrap(find("distributed.finalize_model_grads"), "_allreduce_embedding_grad")
@while_checking.wrap(
    find("distributed.finalize_model_grads"), "_allreduce_conditional_embedding_grads"
)
def _keeping_types(original: Original, *args: Any, **kwargs: Any) -> Any:
    """Scaling changes no type, and nor does a sum over pipeline stages, which are on no mesh."""
    scope = current_scope()
    if scope.session is None:
        return original(*args, **kwargs)
    with unchecked(scope, observed=True):
        _forget_unseen_writes()
        result = original(*args, **kwargs)
        for buffer in _buffers:
            memory.note_version(buffer.grad_data)
    return result


def _accumulating(hook: Original, parameter: Any) -> Original:
    def accumulate(*unused: Any) -> None:
        with unchecked(current_scope(), observed=True):
            share, main_grad = current_gradient(parameter), parameter.main_grad
            if parameter.grad is not None:
                typ = accumulated(memory.type_of(main_grad), share) if share else _OUT_OF_SIGHT
                stamp_gradient(main_grad, typ, Origin("left by backward"))
            hook(*unused)
            memory.note_version(main_grad)

    return accumulate


@contextlib.contextmanager
def _following_hooks(scope: Scope) -> Iterator[None]:
    """DDP has a hook on each parameter's node, which moves `.grad` to `main_grad`."""
    with contextlib.ExitStack() as stack:
        with unchecked(scope):
            _forget_unseen_writes()
            for node in [node for ddp in _wrappers for node in ddp.grad_accs]:
                with node.register_hook(lambda *_: None) as handle:
                    hooks = handle.hooks_dict_ref()
                for key, hook in list(hooks.items()):
                    if getattr(hook, "__module__", None) == _DDP.__module__:
                        hooks[key] = _accumulating(hook, node.variable)
                        stack.callback(hooks.__setitem__, key, hook)
        yield


class _MainGradObserver(Observer):
    def around_backward(self, roots: Sequence[Any], run: Callable[[], Any]) -> Any:
        if in_backward():
            return run()
        with _following_hooks(current_scope()):
            return run()


observe_every_run(_MainGradObserver())


@while_checking.wrap(_BucketGroup, "start_grad_sync")
@api_boundary
def _reduce(original: Original, group: Any, force_all_reduce: bool = False) -> None:
    scope, issued = current_scope(), list[Any]()
    arguments = {"force_all_reduce": True} if force_all_reduce else {}
    if scope.session is None:
        original(group, **arguments)
        return
    with unchecked(scope):
        held = [(b, p, memory.type_of(p.main_grad)) for b in group.buckets for p in b.params_list]
    check.on_issue.append(issued.append)
    try:
        with enter(scope.when_paused()), live_mode():
            original(group, **arguments)
    finally:
        check.on_issue.remove(issued.append)
    axis, config = flatten_axes(set(map(axis_of_group, issued))), group.ddp_config
    scattered = config.use_distributed_optimizer and not force_all_reduce
    origin = Origin("reduced by Megatron's DDP", None, axis)
    with unchecked(scope):
        for bucket, parameter, typ in held:
            typ = typ or _OUT_OF_SIGHT
            parts = [part for part in typ.axes if part <= axis]
            divisor = 1 if config.average_in_collective else axis.size()
            require_replicated(scope, parameter, axis, "Megatron's DistributedDataParallel")
            if not math.isclose(bucket.gradient_scaling_factor * divisor, 1):
                _require_pending(scope, parameter, typ, parts)
            # Of a scattered sum, each rank has only its own part.
            after = typ.with_axes(dict.fromkeys(parts, V if scattered else R))
            stamp_gradient(parameter.main_grad, after, origin if parts else None)


def _require_pending(
    scope: Scope, parameter: Tensor, typ: TensorType, axes: Sequence[MeshAxis]
) -> None:
    """An average may be taken twice, but a sum may not."""
    for axis in axes:
        if axis in typ.mixed or typ.known(axis) is R:
            conflict = mixed_gradient(0, axis) if typ.axes[axis] is P else summed_twice(R, axis)
            refuse(scope, conflict, "finish_grad_sync", [parameter.main_grad])  # type: ignore[attr-defined]
            return


def _updated_by(optimizer: Any) -> Iterator[tuple[Any, bool]]:
    """The model's parameters, each with whether every rank updates only a part of it."""
    if hasattr(optimizer, "chained_optimizers"):
        for inner in optimizer.chained_optimizers:
            yield from _updated_by(inner)
    elif not getattr(optimizer, "is_stub_optimizer", False):
        if is_sharded := isinstance(optimizer, _DistributedOptimizer):
            groups = [buffer.params for buffer in optimizer.buffers]
        elif hasattr(optimizer, "float16_groups"):
            groups = [*optimizer.float16_groups, *optimizer.fp32_from_fp32_groups]
        else:
            groups = [group["params"] for group in optimizer.param_groups]
        yield from ((parameter, is_sharded) for group in groups for parameter in group)


@api_boundary
def _step(original: Original, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
    scope = current_scope()
    if is_checking(scope):
        with unchecked(scope):
            _forget_unseen_writes()
            for parameter, is_sharded in _updated_by(optimizer):
                _check_main_grad(scope, parameter, is_sharded)
        session_of(scope).unverified(
            "Megatron's optimizer has its gradients checked, but not its clipping or its update"
        )
    return _keeping_types(original, optimizer, *args, **kwargs)


def _check_main_grad(scope: Scope, parameter: Any, is_sharded: bool) -> None:
    grad = getattr(parameter, "main_grad", parameter.grad)
    if grad is None:
        return
    found = memory.type_of(grad) if grad is not parameter.grad else current_gradient(parameter)
    typ = own_type(parameter)
    if typ is None or found is None or found.content is Content.OPAQUE:
        session_of(scope).unverified(
            "a gradient comes from an untyped tensor, or from out of sight"
        )
        return
    if is_sharded:  # It gathers the parts that the ranks have updated.
        parts = [a for a, kind in typ.axes.items() if kind is R and found.axes.get(a) is V]
        found = found.with_axes(dict.fromkeys(parts, R))
    check_update(scope, parameter, relied_on(scope, typ), grad, found)


for _name in ("FP32Optimizer", "MixedPrecisionOptimizer", "ChainedOptimizer"):
    _optimizer = find(f"optimizer.optimizer:{_name}")
    while_checking.wrap(_optimizer, "step")(_step)
    while_checking.wrap(_optimizer, "prepare_grads")(_step)
    while_checking.wrap(_optimizer, "step_with_ready_grads")(_keeping_types)
for _name in ("get_grad_norm_fp32", "clip_grad_by_total_norm_fp32", "count_zeros_fp32"):
    while_checking.wrap(find("optimizer.optimizer"), _name)(_keeping_types)
trust(find("optimizer.optimizer:MegatronOptimizer"), "get_main_grads_for_grad_norm")
