"""Packing tensors into a flat buffer keeps the type of each, so that unpacking finds them."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor

from .._core.tensor_type import UNKNOWN
from .._runtime import memory
from .._runtime.scope import Scope
from .._runtime.tags import TYPE, is_dtensor, own_type
from .operations import as_ordinary_op
from .pieces import Piece, record_pieces
from .routes import handles
from .values import read


def _is_plain(value: Any) -> bool:
    return isinstance(value, Tensor) and not is_dtensor(value)


def _pack(scope: Scope, func: Any, args: Any, kwargs: dict[str, Any], flattens: bool) -> Any:
    tensors = args[0] if args and isinstance(args[0], (list, tuple)) else ()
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


def _label_parts(flat: Tensor, tensors: Any, types: Any) -> None:
    if len(set(types)) == 1:
        if own_type(flat) is None:
            memory.stamp(flat, (types[0] or UNKNOWN).replace(spec=None))
    elif flat.numel():
        cuts = itertools.pairwise(itertools.accumulate((t.numel() for t in tensors), initial=0))
        parts = zip(cuts, types, strict=True)
        record_pieces(flat, [(Piece(*cut, ()), typ or UNKNOWN) for cut, typ in parts])
    found = memory.memory_of(flat, create=True)
    if found is not None:
        found.holds_gradient = all(map(memory.holds_gradient, tensors))


@handles(torch.cat, torch.concat, torch.concatenate)
def _cat(scope: Scope, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return _pack(scope, func, args, kwargs, flattens=False)


@handles(torch._C._nn.flatten_dense_tensors)
def _flatten(scope: Scope, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return _pack(scope, func, args, kwargs, flattens=True)


@handles(torch._C._nn.unflatten_dense_tensors)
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
