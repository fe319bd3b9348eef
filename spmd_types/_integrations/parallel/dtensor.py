"""The two ways between a DTensor and its local tensor."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.distributed.tensor._api import DTensor
from torch.distributed.tensor.placement_types import Shard as ShardPlacement

from ..._checker.autograd.function_call import FunctionCall
from ..._checker.autograd.function_rules import rule_for
from ..._checker.mode import mode_is_live, unchecked
from ..._checker.operands import fresh_alias, relied_on
from ..._core.axis_types import V, to_local_type
from ..._core.mesh_axis import MeshAxis
from ..._core.tensor_type import TensorType
from ..._runtime import memory
from ..._runtime.annotations.dtensor import dtensor_placement_to_spmd_type
from ..._runtime.annotations.tensors import declare
from ..._runtime.control import is_checking
from ..._runtime.mesh.axes import axis_of_group
from ..._runtime.scope import Scope, current_scope
from ..._runtime.tags import Origin, is_dtensor
from ..._torch.patching import while_checking


def local_type(dtensor: Any, grad_placements: Sequence[Any] | None = None) -> TensorType:
    """The type of the local tensor. It is unknown where a placement has no type."""
    mesh, axes, is_open = dtensor.device_mesh, {}, False
    spec: list[tuple[Any, ...]] = [()] * dtensor.ndim
    for dim, placement in enumerate(dtensor.placements):
        axis = axis_of_group(mesh.get_group(dim))
        if axis.size() == 1:
            continue
        try:
            typ = dtensor_placement_to_spmd_type(
                placement, grad_placements[dim] if grad_placements else None
            )
            axes[axis] = to_local_type(typ)
        except ValueError:
            is_open = True
            if not placement.is_partial():  # A strided shard.
                axes[axis] = V
        if type(placement) is ShardPlacement:
            spec[placement.dim] += (axis,)
    return TensorType.of(axes, tuple(spec) if any(spec) else None, open=is_open)


def _other_axes(axes: Iterable[MeshAxis], dtensor: Any) -> list[MeshAxis]:
    mesh = dtensor.device_mesh
    own = [axis_of_group(mesh.get_group(dim)) for dim in range(mesh.ndim)]
    return [axis for axis in axes if all(map(axis.isorthogonal, own))]


def beyond_mesh(typ: TensorType, dtensor: Any) -> TensorType:
    """The part of `typ` on which the DTensor's placements say nothing."""
    return typ.without_axes(typ.axes.keys() - _other_axes(typ.axes, dtensor))


def _handed_out(scope: Scope, dtensor: Any, grad_placements: Sequence[Any] | None) -> TensorType:
    """`local_type`, and beyond the DTensor's mesh what is known of its local tensor."""
    typ = local_type(dtensor, grad_placements)
    rest = beyond_mesh(relied_on(scope, memory.type_of(dtensor._local_tensor)), dtensor)
    if memory.is_parameter(dtensor) or memory.holds_gradient(dtensor._local_tensor):
        specs = [spec for spec in (rest.spec, typ.spec) if spec and len(spec) == dtensor.ndim]
        spec = tuple(sum(entries, ()) for entries in zip(*specs, strict=True)) or None
        typ = typ.replace(axes={**typ.axes, **rest.axes}, spec=spec)
    unsaid = [axis for axis in _other_axes(scope.mesh_axes, dtensor) if axis not in typ.axes]
    return typ.without_axes(unsaid) if unsaid else typ


@rule_for("torch.distributed.tensor._api._ToTorchTensor")
def _to_local(call: FunctionCall) -> Any:
    dtensor, grad_placements = call.args[:2]
    with unchecked(call.scope, observed=True):
        local = call.run(*call.args)
        if is_dtensor(dtensor):
            typ = _handed_out(call.scope, dtensor, grad_placements)
            memory.stamp(local, typ, Origin("taken from a DTensor"))
    return local


@rule_for("torch.distributed.tensor._api._FromTorchTensor")
def _from_local(call: FunctionCall) -> Any:
    with unchecked(call.scope, observed=True):
        dtensor = call.run(*call.args)
        grad_placements = call.args[6] if len(call.args) > 6 else None
        typ = local_type(dtensor, grad_placements).replace(open=False)
    declare(call.args[0], typ)
    return dtensor


@while_checking.wrap(DTensor, "to_local")
def _to_local_without_grad(original: Callable[..., Any], dtensor: Any, **kwargs: Any) -> Any:
    """Without autograd it hands out the DTensor's own local tensor, which must stay untyped."""
    local, scope = original(dtensor, **kwargs), current_scope()
    if torch.is_grad_enabled() or scope.memo is None or not (is_checking(scope) and mode_is_live()):
        return local
    with unchecked(scope):
        typ = _handed_out(scope, dtensor, kwargs.get("grad_placements"))
        alias = fresh_alias(local.detach(), typ, Origin("taken from a DTensor"))
    if getattr(local, "_is_param", False):
        alias._is_param = True
    return alias
