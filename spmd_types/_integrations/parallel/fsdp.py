"""`fully_shard`. Its own work is not checked; we type the tensors that it hands to the program.

On the axes that a sharded DTensor's mesh lacks, its local tensor carries the type.
"""

from __future__ import annotations

import contextlib
import weakref
from typing import Any, Final

from torch import Tensor
from torch.distributed.fsdp._fully_shard import _fsdp_param_group, _fsdp_state
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState
from torch.nn.utils import clip_grad

from ..._checker.autograd.backward import note_wrapped
from ..._checker.autograd.function_rules import as_identity, rule_for
from ..._checker.autograd.gradients import current_gradient, gradient_of, stamp_gradient
from ..._checker.autograd.optimizers import HELD_BACK, HeldBack
from ..._checker.errors import refuse, unreduced_gradient
from ..._checker.mode import unchecked
from ..._checker.operands import read
from ..._checker.session import session_of
from ..._core.axis_types import I, P, R, V
from ..._core.mesh_axis import MeshAxis, flatten_axes
from ..._core.rules.moves import summed_twice
from ..._core.tensor_type import UNKNOWN, TensorType
from ..._runtime import memory
from ..._runtime.annotations.modules import annotation_in
from ..._runtime.control import is_checking
from ..._runtime.mesh.axes import axis_of_group
from ..._runtime.scope import Scope, current_scope
from ..._runtime.tags import TYPE, Origin, is_dtensor, origin_of, own_type
from ..._torch.patching import while_checking
from ..sdk import (
    Original,
    assume,
    carry_types,
    claim_axes,
    require_replicated,
    run_unchecked,
    trust,
)
from .dtensor import beyond_mesh

_declared: Final[weakref.WeakKeyDictionary[Any, tuple[TensorType, Origin | None]]] = (
    weakref.WeakKeyDictionary()
)
"""For each `FSDPParam`, the type of the parameter that it replaced."""
_shares: Final[weakref.WeakKeyDictionary[Any, TensorType]] = weakref.WeakKeyDictionary()
"""For each `FSDPParam`, the type of the gradient that it has yet to reduce."""

rule_for(f"{_fsdp_param_group.__name__}.RegisterPostBackwardFunction")(as_identity)
trust(FSDPState, "_lazy_init", "_register_pre_backward_hook")
trust(FSDPParamGroup, "unshard", "reshard", "post_forward", "pre_backward", "finalize_backward")
trust(FSDPParamGroup, "_to_sharded")
trust(FSDPParam, "reset_sharded_param")


def _pause_quietly(original: Original) -> Any:
    """Torch 2.14 pauses checking itself. That leaves no gap, since we type the results."""
    scope = current_scope()
    return contextlib.nullcontext() if scope.session is None else unchecked(scope, observed=True)


while_checking.wrap(_fsdp_state, "_spmd_no_typecheck", optional=True)(_pause_quietly)
while_checking.wrap(_fsdp_param_group, "_spmd_no_typecheck", optional=True)(_pause_quietly)


def _axes_of(mesh_info: Any) -> list[MeshAxis]:
    """The replicating axis, if there is one, and then the sharding one."""
    dims = (mesh_info.replicate_mesh_dim, mesh_info.shard_mesh_dim)
    return [axis_of_group(mesh_info.mesh.get_group(dim)) for dim in dims if dim is not None]


def _is_typed_by_torch(fsdp_param: Any) -> bool:
    return bool(getattr(fsdp_param, "is_spmd_types", False))


@while_checking.wrap(FSDPParam, "__init__")
def _shard(original: Original, fsdp_param: Any, param: Tensor, *args: Any, **kwargs: Any) -> None:
    typ, scope = own_type(param), current_scope()
    if typ is not None and scope.session is not None:
        _declared[fsdp_param] = typ, origin_of(param)
        if not typ.firm().certain().axes:  # Torch 2.14 would take our guess for an annotation.
            delattr(param, TYPE)
    run_unchecked(original, fsdp_param, param, *args, **kwargs)
    if scope.session is not None:
        with unchecked(scope):
            _type_shard(fsdp_param, typ)


def _type_shard(fsdp_param: Any, typ: TensorType | None) -> None:
    sharded = fsdp_param.sharded_param
    if typ is not None and (rest := beyond_mesh(typ, sharded)).axes:
        local = sharded._local_tensor
        if own_type(local) is not rest:
            memory.stamp(local, rest)
            memory.pin(local, rest)


@while_checking.wrap(FSDPState, "_root_pre_forward")
def _start_forward(original: Original, state: Any, module: Any, args: Any, kwargs: Any) -> Any:
    scope = current_scope()
    if scope.session is None:
        return original(state, module, args, kwargs)
    with unchecked(scope, observed=True):
        moved = original(state, module, args, kwargs)
        carry_types((args, kwargs), moved)
        groups = (group for each in state._state_ctx.all_states for group in _groups_of(each))
        if state._state_ctx.iter_forward_root is state and (group := next(groups, None)):
            axes = claim_axes(scope, flatten_axes(_axes_of(group.mesh_info)), (args, kwargs))
            for buffer in module.buffers():
                assume(buffer, axes, R, "taken as replicated under FSDP", loose=True)
    return moved


def _groups_of(state: Any) -> list[Any]:
    groups = getattr(state, "_fsdp_param_groups", None)
    return list(filter(None, [state._fsdp_param_group] if groups is None else groups))


@while_checking.wrap(FSDPState, "_cast_output_dtype")
def _cast_output(original: Original, state: Any, output: Any) -> Any:
    cast = original(state, output)
    scope = current_scope()
    if scope.session is not None:
        with unchecked(scope):
            carry_types(output, cast)
    return cast


@while_checking.wrap(FSDPParamGroup, "pre_forward")
def _before_forward(original: Original, group: Any, module: Any, args: Any, kwargs: Any) -> Any:
    result = original(group, module, args, kwargs)
    _type_parameters(group, (args, kwargs))
    return result


@while_checking.wrap(FSDPParamGroup, "wait_for_unshard")
def _unsharded(original: Original, group: Any) -> None:
    run_unchecked(original, group)
    _type_parameters(group, ())


def _type_parameters(group: Any, inputs: Any) -> None:
    scope = current_scope()
    if not (is_checking(scope) and group.is_unsharded):
        return
    with unchecked(scope):
        for fsdp_param in group.fsdp_params:
            whole, axis = fsdp_param.unsharded_param, flatten_axes(_axes_of(fsdp_param.mesh_info))
            if not (_is_typed_by_torch(fsdp_param) or is_dtensor(whole) or own_type(whole)):
                _restore_declaration(fsdp_param, whole)
                require_replicated(scope, whole, axis, "fully_shard")
            axes = claim_axes(scope, axis, (whole, inputs))
            if not _is_typed_by_torch(fsdp_param):
                assume(whole, axes, R, "gathered by FSDP")
                _type_shard(fsdp_param, own_type(whole))
            note_wrapped(whole, axis)
            setattr(fsdp_param.sharded_param, HELD_BACK, _Unreduced(group, fsdp_param))


def _restore_declaration(fsdp_param: Any, whole: Tensor) -> None:
    info = fsdp_param._module_info
    typ, origin = _declared.get(fsdp_param) or annotation_in(info.module, info.param_name)
    if typ is not None:
        memory.stamp(whole, typ, origin)
        memory.pin(whole, typ)


class _Unreduced(HeldBack):
    __slots__ = ("_fsdp_param", "_group")

    def __init__(self, group: Any, fsdp_param: Any) -> None:
        self._group, self._fsdp_param = weakref.ref(group), weakref.ref(fsdp_param)

    def axis(self) -> MeshAxis | None:
        group, fsdp_param = self._group(), self._fsdp_param()
        if group is None or fsdp_param is None:
            return None
        axes = _axes_of(fsdp_param.mesh_info)
        if _holds_gradient(fsdp_param):
            return flatten_axes(axes)
        return None if group._partial_reduce_output is None else axes[0]


def _holds_gradient(fsdp_param: Any) -> bool:
    whole = getattr(fsdp_param, "_unsharded_param", None)
    accumulated = fsdp_param.unsharded_accumulated_grad
    return whole is not None and (accumulated is not None or gradient_of(whole) is not None)


@while_checking.wrap(FSDPParamGroup, "post_backward")
def _reduce(original: Original, group: Any, *args: Any) -> None:
    scope = current_scope()
    if scope.session is None:
        original(group, *args)
        return
    with unchecked(scope):
        for fsdp_param in filter(_holds_gradient, group.fsdp_params):
            if gradient_of(whole := fsdp_param._unsharded_param) is not None:
                _shares[fsdp_param] = current_gradient(whole) or UNKNOWN
                _require_unsummed(scope, fsdp_param)
    run_unchecked(original, group, *args)
    if group.reduce_grads and group._partial_reduce_output is None:
        with unchecked(scope):
            for fsdp_param in group.fsdp_params:
                _type_gradient(scope, group, fsdp_param)


def _require_unsummed(scope: Scope, fsdp_param: Any) -> None:
    """Given annotations, torch 2.14 also sums a gradient on the other axes that it is R on."""
    whole, typ = fsdp_param._unsharded_param, _shares[fsdp_param]
    if _is_typed_by_torch(fsdp_param) and not typ.is_zero:
        averaged = flatten_axes(_axes_of(fsdp_param.mesh_info))
        for axis, kind in (own_type(whole) or UNKNOWN).axes.items():
            if kind is R and typ.known(axis) in (R, I) and axis.isorthogonal(averaged):
                refuse(scope, summed_twice(typ.axes[axis], axis), "fully_shard", [whole.grad])


def _type_gradient(scope: Scope, group: Any, fsdp_param: Any) -> None:
    share, grad = _shares.pop(fsdp_param, None), fsdp_param.sharded_param.grad
    if share is None or grad is None:
        return
    typ = beyond_mesh(share, grad)
    pending = [axis for axis, kind in typ.axes.items() if kind is P]
    if pending and getattr(group, "_all_reduce_hook", None) is not None:
        session_of(scope).unverified("FSDP's all-reduce hook may have reduced a gradient")
        typ = typ.without_axes(pending)
    if typ.axes or own_type(grad._local_tensor) is not None:
        stamp_gradient(grad._local_tensor, typ, Origin("reduced by FSDP on its own axes"))


@while_checking.wrap(clip_grad, "_get_total_norm")
def _norm_of_shards(original: Original, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    """DTensor takes a norm over its own mesh, and knows nothing of the other axes."""
    scope = current_scope()
    tensors = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    for grad in filter(is_dtensor, tensors) if is_checking(scope) else ():
        local = grad._local_tensor
        typ = read(local) if memory.holds_gradient(local) else None
        kinds = {kind: axis for axis, kind in beyond_mesh(typ, grad).axes.items()} if typ else {}
        if P in kinds:
            refuse(scope, unreduced_gradient(0, kinds[P]), "clip_grad_norm_", [local])
            stamp_gradient(local, UNKNOWN)
        elif V in kinds:
            session_of(scope).unverified("a norm of DTensors leaves out an axis that shards them")
    return original(tensors, *args, **kwargs)
