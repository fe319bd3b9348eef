"""Megatron's optimizers. They work on flat buffers, so a step is checked by its plan.

Copies stay equal if their gradients are equal, the norm is summed wherever gradients differ, the
update is elementwise, and the parts that ranks have updated alone are gathered.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Final

from ..._core.axis_types import R, V
from ..._core.diagnostics.codes import Code
from ..._core.diagnostics.errors import Conflict
from ..._core.mesh_axis import MeshAxis
from ..._core.tensor_type import UNKNOWN, Content, TensorType
from .. import sdk
from ..sdk import Original, Scope
from .gradients import AxesOfCollectives, forget_unseen_writes, keeping_types
from .meshes import pipeline_group
from .package import megatron

_DistributedOptimizer: Final = megatron.find_class(
    "optimizer.distrib_optimizer:DistributedOptimizer"
)
_ELEMENTWISE: Final = ("Adam", "AdamW", "SGD", "FusedAdam", "FusedSGD")


def _members(optimizer: Any) -> Iterator[Any]:
    if hasattr(optimizer, "chained_optimizers"):
        for inner in optimizer.chained_optimizers:
            yield from _members(inner)
    elif not getattr(optimizer, "is_stub_optimizer", False):
        yield optimizer


def _updated_by(optimizer: Any) -> list[Any]:
    """The model's parameters."""
    if isinstance(optimizer, _DistributedOptimizer):
        groups = [buffer.params for buffer in optimizer.buffers]
    elif hasattr(optimizer, "float16_groups"):
        groups = [*optimizer.float16_groups, *optimizer.fp32_from_fp32_groups]
    else:
        groups = [group["params"] for group in optimizer.param_groups]
    return [parameter for group in groups for parameter in group]


@sdk.api_boundary
def _step(original: Original, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
    scope = sdk.current_scope()
    if sdk.is_checking(scope):
        with sdk.unchecked(scope):
            forget_unseen_writes()
            if stages := pipeline_group():
                sdk.note_stages(scope, stages)
            for member in _members(optimizer):
                if (kind := type(member.optimizer).__name__) not in _ELEMENTWISE:
                    sdk.unverified(f"the update of Megatron's optimizer {kind} is not followed")
                for parameter in _updated_by(member):
                    _check_main_grad(scope, member, parameter)
    return _update(original, optimizer, *args, **kwargs)


def _update(original: Original, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
    scope, issued = sdk.current_scope(), AxesOfCollectives()
    if not sdk.is_checking(scope):
        return keeping_types(original, optimizer, *args, **kwargs)
    with sdk.own_accounting(scope), sdk.observing(scope, issued):
        result = keeping_types(original, optimizer, *args, **kwargs)
    has_stepped = result[0] if isinstance(result, tuple) else result  # Unless there was overflow.
    if has_stepped and original.__name__ != "prepare_grads":
        with sdk.unchecked(scope):
            for member in _members(optimizer):
                if isinstance(member, _DistributedOptimizer):
                    _require_gather(scope, member, issued.gathered)
    return result


def _check_main_grad(scope: Scope, optimizer: Any, parameter: Any) -> None:
    grad = getattr(parameter, "main_grad", parameter.grad)
    if grad is None:
        return
    found = sdk.type_of(grad) if grad is not parameter.grad else sdk.current_gradient(parameter)
    typ = sdk.own_type(parameter)
    if typ is None or found is None or found.content is Content.OPAQUE:
        sdk.unverified("a gradient comes from an untyped tensor, or from out of sight")
        sdk.check_update(scope, parameter, UNKNOWN, grad, UNKNOWN)
        return
    parts: list[MeshAxis] = []
    if isinstance(optimizer, _DistributedOptimizer):  # Each rank updates a part.
        parts = [a for a, kind in typ.axes.items() if kind is R and found.axes.get(a) is V]
    whole = found.with_axes(dict.fromkeys(parts, R))
    sdk.check_update(scope, parameter, sdk.relied_on(scope, typ), grad, whole)
    if optimizer.config.clip_grad > 0 or getattr(optimizer, "grad_scaler", None):
        has_instances = parts and optimizer.ddp_config.num_distributed_optimizer_instances > 1
        _require_norm_over(scope, optimizer, parameter, whole if has_instances else found)


def _require_norm_over(scope: Scope, optimizer: Any, parameter: Any, grad: TensorType) -> None:
    group = sdk.axis_of_group(optimizer.get_grad_stats_parallel_group())
    for axis, kind in grad.axes.items():
        if kind is V and not (grad.is_zero or axis <= group):
            conflict = Conflict(
                Code.PARAMETER_OVERWRITTEN,
                "the gradient of {0} differs across `{axis}`, but `{op}` does not sum its norm "
                "over `{axis}`",
                axis,
                [0],
                why="each rank would clip by a factor of its own",
                help="give the optimizer a grad_stats_parallel_group that spans `{axis}`",
            )
            sdk.refuse(scope, conflict, type(optimizer).__name__, [parameter])


def _require_gather(scope: Scope, optimizer: Any, gathered: set[MeshAxis]) -> None:
    axis = sdk.axis_of_group(optimizer.data_parallel_group)
    if axis.size() == 1 or any(axis <= each for each in gathered):
        return
    if optimizer.ddp_config.overlap_param_gather:
        sdk.unverified("Megatron's optimizer leaves the gather of its update to the next forward")
        return
    conflict = Conflict(
        Code.PARAMETER_OVERWRITTEN,
        "`{op}` updates each rank's part of {0}, but does not gather the parts over `{axis}`",
        axis,
        [0],
        help="call start_param_sync() on the model after the step",
    )
    for parameter in _updated_by(optimizer)[:1]:
        sdk.refuse(scope, conflict, type(optimizer).__name__, [parameter])


for _name in ("FP32Optimizer", "MixedPrecisionOptimizer", "ChainedOptimizer"):
    megatron.patch(f"optimizer.optimizer:{_name}", "step", "prepare_grads")(_step)
    megatron.patch(f"optimizer.optimizer:{_name}", "step_with_ready_grads")(_update)
    megatron.updates(f"optimizer.optimizer:{_name}", "step")
megatron.patch(
    "optimizer.optimizer", "get_grad_norm_fp32", "clip_grad_by_total_norm_fp32", "count_zeros_fp32"
)(keeping_types)
megatron.trust("optimizer.optimizer:MegatronOptimizer", "get_main_grads_for_grad_norm")
