"""The path that every public operation takes: resolve, validate, tell the checker, run."""

from __future__ import annotations

import contextlib
import weakref
from typing import Any

import torch

from ..._core.axis_types import AxisType, PerMeshAxisSpmdType
from ..._core.rules.moves import Move
from ..._torch.private import DisableTorchFunction
from ..control import in_unchecked_code, unchecked_code
from ..mesh.axes import Backend, DeviceMeshAxis, axis_of_group
from ..scope import current_scope
from . import arguments
from .autograd import differentiable
from .call import CollectiveOptions, ResolvedCall
from .preparation import GivenDims, prepare, prepare_cached

_NO_DIMS = GivenDims()
_NO_OPTIONS = CollectiveOptions()
_KEEPING = ("convert", "reinterpret", "redistribute")
_MOST_MOVES = 4096
_moves: dict[tuple[int, int], tuple[object, weakref.ref[Any], Move]] = {}


def invoke(
    op: str,
    x: torch.Tensor,
    axis: DeviceMeshAxis,
    src: PerMeshAxisSpmdType,
    dst: PerMeshAxisSpmdType,
    options: CollectiveOptions,
    layout: GivenDims = _NO_DIMS,
    *,
    expert_mode: bool = True,
    reduction: str = "sum",
    inplace: bool = False,
) -> torch.Tensor:
    scope = current_scope()
    if type(x) is not torch.Tensor:
        arguments.require_local_tensor(op, x)
    group = arguments.resolve_group(op, axis, scope.mesh)
    unchanged = src is dst and op in _KEEPING and type(src) is AxisType and options == _NO_OPTIONS
    if unchanged and scope.session is None:
        return x
    size = Backend.dist.get_world_size(group)
    if scope.session is None or type(x) is not torch.Tensor:
        shape, dtype = x.shape, x.dtype
    else:
        with DisableTorchFunction():  # Each read would be a trip through the checker's mode.
            shape, dtype = x.shape, x.dtype
    calls, move, needs_backward_dtype = (
        prepare if torch.compiler.is_compiling() else prepare_cached
    )(op, shape, size, src, dst, options, layout, expert_mode, reduction, inplace)
    if needs_backward_dtype:
        arguments.require_backward_dtype(move[0], x, dtype, options)
    if reduction == "avg":
        arguments.require_divisible_dtype(op, options.op_dtype or dtype)
    if inplace:
        arguments.require_writable(x)
    if scope.session is None or scope.paused or (unchecked_code and in_unchecked_code()):
        return _run(x, calls, group, options)
    known = _moves.get((id(move), id(group)))
    checked = known[2] if known and known[1]() is group else _new_move(move, group, reduction)
    return scope.session.move(scope, x, checked, lambda: _run(x, calls, group, options))


def _new_move(prepared: tuple[Any, ...], group: Any, reduction: str) -> Move:
    """One `Move` serves each prepared call on each group, so the checker can go by its address."""
    op, src, dst, removed, inserted = prepared
    move = Move(op, axis_of_group(group), src, dst, removed, inserted, reduction == "avg")
    if len(_moves) >= _MOST_MOVES:
        _moves.clear()
    with contextlib.suppress(TypeError):  # A stand-in for a group may allow no weak reference.
        _moves[id(prepared), id(group)] = prepared, weakref.ref(group), move
    return move


def _run(
    x: torch.Tensor, calls: tuple[ResolvedCall, ...], group: Any, options: CollectiveOptions
) -> torch.Tensor:
    for call in calls:
        x = differentiable(x, ResolvedCall(group, *call[1:]))
    return x if calls else cast(x, options)


def cast(x: torch.Tensor, options: CollectiveOptions) -> torch.Tensor:
    """All that is left to do when `src` is `dst`."""
    if options.op_dtype is not None:
        x = x.to(options.op_dtype)
    return x if options.out_dtype is None else x.to(options.out_dtype)
