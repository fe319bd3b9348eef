"""Packing tensors into a flat buffer keeps the type of each, so that unpacking finds them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core.axis_types import P, R, V
from ..._core.tensor_type import UNKNOWN, TensorType
from ..._runtime import memory
from ..._runtime.scope import Scope
from ..._runtime.tags import TYPE, is_dtensor, own_type
from ..._torch.private import flatten_dense_tensors, unflatten_dense_tensors
from ..operands import read
from ..ops.check import as_ordinary_op
from ..routes import handles
from ..session import session_of
from .segments import Segment, record_pieces


def _is_plain(value: Any) -> bool:
    return isinstance(value, Tensor) and not is_dtensor(value)


def _pack(scope: Scope, func: Any, args: Any, kwargs: dict[str, Any], flattens: bool) -> Any:
    tensors = args[0] if args and isinstance(args[0], (list, tuple)) else ()
    if not flattens and _is_list_of_metrics(scope, tensors):
        return _pack_metrics(scope, func, args, kwargs)
    if (
        tensors
        and "out" not in kwargs
        and all(_is_plain(t) and (flattens or t.ndim == 1) for t in tensors)
        and not (torch.is_grad_enabled() and any(t.requires_grad for t in tensors))
    ):
        types = [read(tensor) for tensor in tensors]
        # Gradients may be packed in any state. Other tensors must also pass as an ordinary op.
        is_bucket = flattens or all(map(memory.holds_gradient, tensors))
        if is_bucket or len(set(types)) > 1:
            flat = func(*args, **kwargs) if is_bucket else as_ordinary_op(scope, func, args, kwargs)
            if is_bucket or not (own_type(flat) or UNKNOWN).open:
                _label_parts(flat, tensors, types)
            return flat
    return as_ordinary_op(scope, func, args, kwargs)


def _metric_type(scope: Scope, value: Any) -> TensorType | None:
    if isinstance(value, (int, float)):
        return TensorType.of(dict.fromkeys(scope.mesh_axes, R), literal=scope.mesh_axes)
    is_single = _is_plain(value) and value.numel() == 1
    return read(value) if is_single else None


def _is_list_of_metrics(scope: Scope, values: Sequence[Any]) -> bool:
    """Whether these are single numbers to sum across ranks, of which only some are pending sums."""
    if scope.follows or not any(P in (own_type(v) or UNKNOWN).axes.values() for v in values):
        return False
    if any(_is_plain(value) and memory.holds_gradient(value) for value in values):
        return False
    types = [_metric_type(scope, value) for value in values]
    known = [typ for typ in types if typ is not None and not typ.sharded]
    pending = {axis for typ in known for axis, kind in typ.axes.items() if kind is P}
    others = [(t, a) for t in known for a in pending if t.axes.get(a) is not P and not t.is_zero]
    return (
        len(known) == len(types)
        and bool(others)
        and all(typ.known(axis) is V or axis in typ.literal for typ, axis in others)
    )


def _pack_metrics(scope: Scope, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """As in `stack([loss, count])`. Each keeps its type until one all-reduce sums them."""
    if kwargs.get("out") is None:
        packed = func(*args, **kwargs)
        is_exact = packed.is_floating_point() or "dtype" not in kwargs
        if is_exact and not packed.requires_grad:
            types = [_metric_type(scope, value) for value in args[0]]
            record_pieces(packed, [(Segment(at, at + 1, ()), typ) for at, typ in enumerate(types)])
            return packed
    return as_ordinary_op(scope, func, args, kwargs)


@handles(torch.stack, torch.tensor)
def _stack(scope: Scope, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if args and isinstance(args[0], (list, tuple)) and _is_list_of_metrics(scope, args[0]):
        return _pack_metrics(scope, func, args, kwargs)
    result, session = as_ordinary_op(scope, func, args, kwargs), session_of(scope)
    if session.reads.has_exported and args and type(args[0]).__module__ == "numpy":
        memory.stamp(result, UNKNOWN)
        session.unverified("a NumPy array may hold a gradient that differs between ranks")
    return result


def _label_parts(flat: Tensor, tensors: Any, types: Any) -> None:
    if len(set(types)) == 1:
        if own_type(flat) is None:
            memory.stamp(flat, (types[0] or UNKNOWN).replace(spec=None))
    elif flat.numel():
        cuts = itertools.pairwise(itertools.accumulate((t.numel() for t in tensors), initial=0))
        parts = zip(cuts, types, strict=True)
        record_pieces(flat, [(Segment(*cut, ()), typ or UNKNOWN) for cut, typ in parts])
    found = memory.memory_of(flat, create=True)
    if found is not None:
        found.holds_gradient = all(map(memory.holds_gradient, tensors))


@handles(torch.cat, torch.concat, torch.concatenate)
def _cat(scope: Scope, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return _pack(scope, func, args, kwargs, flattens=False)


@handles(flatten_dense_tensors)
def _flatten(scope: Scope, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return _pack(scope, func, args, kwargs, flattens=True)


@handles(unflatten_dense_tensors)
def _unflatten(scope: Scope, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    views, own = func(*args, **kwargs), own_type(args[0])
    for view, like in zip(views, args[1], strict=True):
        if own is not None:
            setattr(view, TYPE, own.replace(spec=None))
        memory.inherit_epoch(view, args[0])
        spec = (memory.type_of(like) or UNKNOWN).spec
        if spec is not None and len(memory.parts_of(view) or ()) <= 1:
            memory.stamp(view, (memory.type_of(view) or UNKNOWN).replace(spec=spec))
    return views
