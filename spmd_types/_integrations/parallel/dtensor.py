"""The two ways between a DTensor and its local tensor."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Final

import torch

from ..._core.axis_types import I, P, R, V, to_local_type
from ..._core.mesh_axis import MeshAxis
from ..._core.tensor_type import UNKNOWN, TensorType
from .. import sdk
from ..sdk import Scope

_Shard: Final = sdk.pytorch.find_class("distributed.tensor.placement_types:Shard")


def local_type(dtensor: Any, grad_placements: Sequence[Any] | None = None) -> TensorType:
    """The type of the local tensor. It is unknown where a placement has no type."""
    mesh, axes, is_open = dtensor.device_mesh, {}, False
    spec: list[tuple[Any, ...]] = [()] * dtensor.ndim
    for dim, placement in enumerate(dtensor.placements):
        axis = sdk.axes_of_mesh(mesh)[dim]
        if axis.size() == 1:
            continue
        try:
            typ = sdk.dtensor_placement_to_spmd_type(
                placement, grad_placements[dim] if grad_placements else None
            )
            axes[axis] = to_local_type(typ)
        except ValueError:
            is_open = True
            if not placement.is_partial():  # A strided shard.
                axes[axis] = V
        if type(placement) is _Shard:
            spec[placement.dim] += (axis,)
    return TensorType.of(axes, tuple(spec) if any(spec) else None, open=is_open)


def _other_axes(axes: Iterable[MeshAxis], dtensor: Any) -> list[MeshAxis]:
    own = sdk.axes_of_mesh(dtensor.device_mesh)
    return [axis for axis in axes if all(map(axis.isorthogonal, own))]


def beyond_mesh(typ: TensorType, dtensor: Any) -> TensorType:
    """The part of `typ` on which the DTensor's placements say nothing."""
    return _beside(typ, sdk.axes_of_mesh(dtensor.device_mesh))


@functools.lru_cache(maxsize=4096)
def _beside(typ: TensorType, axes: tuple[MeshAxis, ...]) -> TensorType:
    return typ.without_axes(axis for axis in typ.axes if not all(map(axis.isorthogonal, axes)))


def _handed_out(scope: Scope, dtensor: Any, grad_placements: Sequence[Any] | None) -> TensorType:
    """`local_type`, and beyond the DTensor's mesh what is known of its local tensor."""
    typ = local_type(dtensor, grad_placements)
    rest = beyond_mesh(sdk.relied_on(scope, sdk.type_of(dtensor._local_tensor)), dtensor)
    if sdk.is_parameter(dtensor) or sdk.holds_gradient(dtensor._local_tensor):
        specs = [spec for spec in (rest.spec, typ.spec) if spec and len(spec) == dtensor.ndim]
        spec = tuple(sum(entries, ()) for entries in zip(*specs, strict=True)) or None
        typ = typ.replace(axes={**typ.axes, **rest.axes}, spec=spec)
    if sdk.holds_gradient(dtensor._local_tensor):
        held = sdk.relied_on(scope, sdk.read(dtensor._local_tensor))
        typ = typ.with_axes({a: P for a, k in held.axes.items() if (typ.axes.get(a), k) == (I, P)})
    unsaid = [axis for axis in _other_axes(scope.mesh_axes, dtensor) if axis not in typ.axes]
    return typ.without_axes(unsaid) if unsaid else typ


def _allow_loss_of_own_rows(scope: Scope, dtensor: Any, typ: TensorType) -> None:
    """A rank that has whole rows may have a loss of its own. One with some columns may not."""
    for axis, dim in typ.sharded.items():
        if dtensor.requires_grad and dim < max(dtensor.ndim - 1, 1):
            sdk.allow_own_loss(scope, axis)


def _as_copy_with_own_data(scope: Scope, parameter: Any, typ: TensorType) -> TensorType:
    """Under DDP or FSDP, a rank gets only its share of the gradient, whatever DTensor says."""
    wrapped = scope.session.wrapped_axes if scope.session else ()
    axes = [a for a, kind in typ.axes.items() if kind is I and any(a <= each for each in wrapped)]
    if not (axes and parameter.requires_grad):
        return typ
    local = parameter._local_tensor
    own = sdk.own_type(local) or UNKNOWN
    if any(own.axes.get(axis) is not R for axis in axes):
        sdk.stamp_parameter(local, own.with_axes(dict.fromkeys(axes, R)))
        parameter.register_post_accumulate_grad_hook(functools.partial(_left_as_shares, axes))
    return typ.with_axes(dict.fromkeys(axes, R))


def _left_as_shares(axes: Sequence[MeshAxis], parameter: Any) -> None:
    scope = sdk.current_scope()
    if scope.backward is not None:
        with sdk.unchecked(scope):
            claimed = local_type(parameter.grad)
            shares = {axis: P for axis in axes if claimed.axes.get(axis) is I}
            origin = sdk.Origin("left by backward through to_local()")
            sdk.stamp_gradient(parameter.grad._local_tensor, UNKNOWN.with_axes(shares), origin)


@sdk.pytorch.rule_for("distributed.tensor._api", "_ToTorchTensor")
def _to_local(call: sdk.FunctionCall) -> Any:
    dtensor, grad_placements = call.args[:2]
    with sdk.unchecked(call.scope, observed=True):
        local = call.run(*call.args)
        if sdk.is_dtensor(dtensor):
            typ = _handed_out(call.scope, dtensor, grad_placements)
            if sdk.is_parameter(dtensor) and grad_placements is None:
                typ = _as_copy_with_own_data(call.scope, dtensor, typ)
            elif not sdk.is_parameter(dtensor):
                _allow_loss_of_own_rows(call.scope, dtensor, typ)
            sdk.stamp(local, typ, sdk.Origin("taken from a DTensor"))
    return local


@sdk.pytorch.rule_for("distributed.tensor._api", "_FromTorchTensor")
def _from_local(call: sdk.FunctionCall) -> Any:
    with sdk.unchecked(call.scope, observed=True):
        dtensor = call.run(*call.args)
        grad_placements = call.args[6] if len(call.args) > 6 else None
        typ = local_type(dtensor, grad_placements).replace(open=False)
    sdk.declare(call.args[0], typ)
    return dtensor


@sdk.pytorch.patch("distributed.tensor._api:DTensor", "to_local")
def _to_local_without_grad(original: Callable[..., Any], dtensor: Any, **kwargs: Any) -> Any:
    """Without autograd it hands out the DTensor's own local tensor, which must stay untyped."""
    local, scope = original(dtensor, **kwargs), sdk.current_scope()
    if torch.is_grad_enabled() or not sdk.is_typing(scope):
        return local
    with sdk.unchecked(scope):
        typ = _handed_out(scope, dtensor, kwargs.get("grad_placements"))
        alias = sdk.fresh_alias(local.detach(), typ, sdk.Origin("taken from a DTensor"))
    if getattr(local, "_is_param", False):
        alias._is_param = True
    return alias
