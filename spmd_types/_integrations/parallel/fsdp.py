"""`fully_shard`. Its own work is not checked; we type the tensors that it hands to the program.

On the axes that a sharded DTensor's mesh lacks, its local tensor carries the type.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from typing import Any, Final

from torch import Tensor

from ..._core.axis_types import I, P, R, V
from ..._core.mesh_axis import MeshAxis, flatten_axes
from ..._core.rules.moves import summed_twice
from ..._core.tensor_type import UNKNOWN, TensorType
from .. import sdk
from ..replicas import require_replicated
from ..sdk import Original, Scope
from .dtensor import beyond_mesh

_PACKAGE: Final = "distributed.fsdp._fully_shard"
_PARAM: Final = f"{_PACKAGE}._fsdp_param:FSDPParam"
_GROUP: Final = f"{_PACKAGE}._fsdp_param_group:FSDPParamGroup"
_STATE: Final = f"{_PACKAGE}._fsdp_state:FSDPState"

_declared: Final[weakref.WeakKeyDictionary[Any, tuple[TensorType, sdk.Origin | None]]] = (
    weakref.WeakKeyDictionary()
)
"""For each `FSDPParam`, the type of the parameter that it replaced."""
_shares: Final[weakref.WeakKeyDictionary[Any, TensorType]] = weakref.WeakKeyDictionary()
"""For each `FSDPParam`, the type of the gradient that it has yet to reduce."""

sdk.pytorch.rule_for(f"{_PACKAGE}._fsdp_param_group", "RegisterPostBackwardFunction")(
    sdk.as_identity
)
sdk.pytorch.trust(_STATE, "_lazy_init", "_register_pre_backward_hook")
sdk.pytorch.trust(_GROUP, "unshard", "reshard", "post_forward", "pre_backward", "finalize_backward")
sdk.pytorch.trust(_GROUP, "_to_sharded")
sdk.pytorch.trust(_PARAM, "reset_sharded_param")


@sdk.pytorch.patch(f"{_PACKAGE}._fsdp_state", "_spmd_no_typecheck", optional=True)
@sdk.pytorch.patch(f"{_PACKAGE}._fsdp_param_group", "_spmd_no_typecheck", optional=True)
def _pause_quietly(original: Original) -> Any:
    """Torch 2.14 pauses checking itself. That leaves no gap, since we type the results."""
    scope = sdk.current_scope()
    return (
        contextlib.nullcontext() if scope.session is None else sdk.unchecked(scope, observed=True)
    )


def _axes_of(mesh_info: Any) -> list[MeshAxis]:
    """The replicating axis, if there is one, and then the sharding one."""
    dims = (mesh_info.replicate_mesh_dim, mesh_info.shard_mesh_dim)
    return [sdk.axes_of_mesh(mesh_info.mesh)[dim] for dim in dims if dim is not None]


def _reduced_axis(mesh_info: Any) -> MeshAxis:
    return _flattened(*_axes_of(mesh_info))


@functools.cache
def _flattened(*axes: MeshAxis) -> MeshAxis:
    return flatten_axes(axes)


def _is_typed_by_torch(fsdp_param: Any) -> bool:
    return bool(getattr(fsdp_param, "is_spmd_types", False))


@sdk.pytorch.patch(_PARAM, "__init__")
def _shard(original: Original, fsdp_param: Any, param: Tensor, *args: Any, **kwargs: Any) -> None:
    typ, scope = sdk.own_type(param), sdk.current_scope()
    if typ is not None and scope.session is not None:
        _declared[fsdp_param] = typ, sdk.origin_of(param)
        if not typ.firm().certain().axes:  # Torch 2.14 would take our guess for an annotation.
            sdk.clear_tags(param)
    sdk.run_unchecked(original, fsdp_param, param, *args, **kwargs)
    if scope.session is not None:
        with sdk.unchecked(scope):
            _type_shard(fsdp_param, typ)


def _type_shard(fsdp_param: Any, typ: TensorType | None) -> None:
    sharded = fsdp_param.sharded_param
    if typ is not None and (rest := beyond_mesh(typ, sharded)).axes:
        local = sharded._local_tensor
        if sdk.own_type(local) is not rest:
            sdk.stamp_parameter(local, rest)


@sdk.pytorch.patch(_STATE, "_root_pre_forward")
def _start_forward(original: Original, state: Any, module: Any, args: Any, kwargs: Any) -> Any:
    scope = sdk.current_scope()
    if scope.session is None:
        return original(state, module, args, kwargs)
    with sdk.unchecked(scope, observed=True):
        moved = original(state, module, args, kwargs)
        sdk.carry_types((args, kwargs), moved)
        groups = (group for each in state._state_ctx.all_states for group in _groups_of(each))
        if state._state_ctx.iter_forward_root is state and (group := next(groups, None)):
            axes = sdk.claim_axes(scope, _reduced_axis(group.mesh_info), (args, kwargs))
            for buffer in module.buffers():
                sdk.assume(buffer, axes, R, "taken as replicated under FSDP", loose=True)
    return moved


def _groups_of(state: Any) -> list[Any]:
    groups = getattr(state, "_fsdp_param_groups", None)
    return list(filter(None, [state._fsdp_param_group] if groups is None else groups))


@sdk.pytorch.patch(_STATE, "_cast_output_dtype", optional=True)
def _cast_output(original: Original, state: Any, output: Any) -> Any:
    cast = original(state, output)
    scope = sdk.current_scope()
    if scope.session is not None:
        with sdk.unchecked(scope):
            sdk.carry_types(output, cast)
    return cast


@sdk.pytorch.patch(_GROUP, "pre_forward")
def _before_forward(original: Original, group: Any, module: Any, args: Any, kwargs: Any) -> Any:
    result = original(group, module, args, kwargs)
    _type_parameters(group, (args, kwargs))
    return result


@sdk.pytorch.patch(_GROUP, "wait_for_unshard")
def _unsharded(original: Original, group: Any) -> None:
    sdk.run_unchecked(original, group)
    _type_parameters(group, ())


def _type_parameters(group: Any, inputs: Any) -> None:
    scope = sdk.current_scope()
    if not (sdk.is_checking(scope) and group.is_unsharded):
        return
    with sdk.unchecked(scope):
        for fsdp_param in group.fsdp_params:
            whole, axis = fsdp_param.unsharded_param, _reduced_axis(fsdp_param.mesh_info)
            if not (_is_typed_by_torch(fsdp_param) or sdk.is_dtensor(whole) or sdk.own_type(whole)):
                _restore_declaration(fsdp_param, whole)
                require_replicated(scope, whole, axis, "fully_shard")
            axes = sdk.claim_axes(scope, axis, (whole, inputs))
            if not _is_typed_by_torch(fsdp_param):
                sdk.assume(whole, axes, R, "gathered by FSDP")
                _type_shard(fsdp_param, sdk.own_type(whole))
            sdk.stands_for(whole, fsdp_param.sharded_param)
            sdk.note_wrapped(whole, axis)
            owners = weakref.ref(group), weakref.ref(fsdp_param)
            sdk.hold_back(fsdp_param.sharded_param, functools.partial(_unreduced_axis, *owners))


def _restore_declaration(fsdp_param: Any, whole: Tensor) -> None:
    info = fsdp_param._module_info
    typ, origin = _declared.get(fsdp_param) or sdk.annotation_in(info.module, info.param_name)
    if typ is not None:
        sdk.stamp_parameter(whole, typ, origin)


def _unreduced_axis(group_ref: weakref.ref[Any], param_ref: weakref.ref[Any]) -> MeshAxis | None:
    group, fsdp_param = group_ref(), param_ref()
    if group is None or fsdp_param is None:
        return None
    axes = _axes_of(fsdp_param.mesh_info)
    if _holds_gradient(fsdp_param):
        return flatten_axes(axes)
    return None if group._partial_reduce_output is None else axes[0]


def _holds_gradient(fsdp_param: Any) -> bool:
    whole = getattr(fsdp_param, "_unsharded_param", None)
    accumulated = fsdp_param.unsharded_accumulated_grad
    return whole is not None and (accumulated is not None or whole.grad is not None)


@sdk.pytorch.patch(_GROUP, "post_backward")
def _reduce(original: Original, group: Any, *args: Any) -> None:
    scope = sdk.current_scope()
    if scope.session is None:
        original(group, *args)
        return
    with sdk.unchecked(scope):
        for fsdp_param in filter(_holds_gradient, group.fsdp_params):
            if (whole := fsdp_param._unsharded_param).grad is not None:
                _shares[fsdp_param] = sdk.current_gradient(whole) or UNKNOWN
                _require_unsummed(scope, fsdp_param)
    sdk.run_unchecked(original, group, *args)
    if group.reduce_grads and group._partial_reduce_output is None:
        with sdk.unchecked(scope):
            for fsdp_param in group.fsdp_params:
                _type_gradient(scope, group, fsdp_param)


def _require_unsummed(scope: Scope, fsdp_param: Any) -> None:
    """Given annotations, torch 2.14 also sums a gradient on the other axes that it is R on."""
    whole, typ = fsdp_param._unsharded_param, _shares[fsdp_param]
    if _is_typed_by_torch(fsdp_param) and not typ.is_zero:
        averaged = _reduced_axis(fsdp_param.mesh_info)
        for axis, kind in (sdk.own_type(whole) or UNKNOWN).axes.items():
            if kind is R and typ.known(axis) in (R, I) and axis.isorthogonal(averaged):
                sdk.refuse(scope, summed_twice(typ.axes[axis], axis), "fully_shard", [whole.grad])


def _type_gradient(scope: Scope, group: Any, fsdp_param: Any) -> None:
    share, grad = _shares.pop(fsdp_param, None), fsdp_param.sharded_param.grad
    if share is None or grad is None:
        return
    typ = beyond_mesh(share, grad)
    pending = [axis for axis, kind in typ.axes.items() if kind is P]
    if pending and getattr(group, "_all_reduce_hook", None) is not None:
        sdk.unverified("FSDP's all-reduce hook may have reduced a gradient")
        typ = typ.without_axes(pending)
    if typ.axes or sdk.own_type(grad._local_tensor) is not None:
        sdk.stamp_gradient(grad._local_tensor, typ, sdk.Origin("reduced by FSDP on its own axes"))


@sdk.pytorch.patch("nn.utils.clip_grad", "_get_total_norm")
def _norm_of_shards(original: Original, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    """DTensor takes a norm over its own mesh, and knows nothing of the other axes."""
    scope = sdk.current_scope()
    tensors = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    for grad in filter(sdk.is_dtensor, tensors) if sdk.is_checking(scope) else ():
        local = grad._local_tensor
        typ = sdk.read(local) if sdk.holds_gradient(local) else None
        kinds = {kind: axis for axis, kind in beyond_mesh(typ, grad).axes.items()} if typ else {}
        if P in kinds:
            sdk.refuse(scope, sdk.unreduced_gradient(0, kinds[P]), "clip_grad_norm_", [local])
            sdk.stamp_gradient(local, UNKNOWN)
        elif V in kinds:
            sdk.unverified("a norm of DTensors leaves out an axis that shards them")
    return original(tensors, *args, **kwargs)
