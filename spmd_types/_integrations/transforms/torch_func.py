"""`vmap` and `torch.func`: types go into their wrappers, and come out again."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, _vmap_internals
from torch._functorch import apis, eager_transforms
from torch.utils import _pytree as pytree

from ..._checker.mode import mode_is_live, unchecked
from ..._checker.operands import read
from ..._checker.routes import handles
from ..._checker.session import session_of
from ..._core.axis_types import I, R, V
from ..._core.tensor_type import UNKNOWN, TensorType
from ..._runtime import memory
from ..._runtime.control import is_checking
from ..._runtime.scope import Scope, current_scope, enter
from ..._runtime.tags import origin_of, own_type
from ..._runtime.tracebacks import api_boundary
from ..._torch.arguments import tensors_in
from ..._torch.patching import while_checking
from ..._torch.private import DisableTorchFunction
from . import torch_func_autograd  # noqa: F401
from .branch_types import joined_type
from .mapped_dims import MappedDim, with_dim, without_dim

_Original = Callable[..., Any]


def _is_typing(scope: Scope) -> bool:
    return scope.memo is not None and is_checking(scope) and mode_is_live()


def _with_dims(tree: Any, dims: Any) -> list[tuple[Any, int | None]]:
    """The leaves of `tree`, each with its dim; none if the two do not match."""
    leaves, structure = pytree.tree_flatten(tree)
    if isinstance(tree, Tensor) and isinstance(dims, tuple) and len(dims) == 1:
        dims = dims[0]
    found = pytree._broadcast_to_and_flatten(dims, structure)
    return [] if found is None else list(zip(leaves, found, strict=True))


def _carry(source: Tensor, wrapper: Tensor, typ: TensorType | None) -> None:
    if typ is not None:
        memory.stamp(wrapper, typ, origin_of(source))
        if memory.is_parameter(source):
            memory.keep_pinned(source)


@while_checking.wrap(apis, "vmap_impl")
def _vmap(original: _Original, *args: Any, **kwargs: Any) -> Any:
    scope = current_scope()
    if not _is_typing(scope):
        return original(*args, **kwargs)
    return _checked_vmap(scope, original, *args, **kwargs)


@api_boundary
def _checked_vmap(
    scope: Scope,
    original: _Original,
    func: Any,
    in_dims: Any,
    out_dims: Any,
    randomness: str,
    chunk_size: int | None,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    result_types: list[TensorType | None] = []

    # PyTorch has validated the arguments by the time that it calls this.
    def body(*items: Any, **named: Any) -> Any:
        with DisableTorchFunction():
            inputs = [(x, d % x.ndim) for x, d in _with_dims(args, in_dims) if d is not None]
            with enter(scope):
                mapped = MappedDim(scope, "vmap", inputs)
            wrappers = [item for item, d in _with_dims(items, in_dims) if d is not None]
            for (x, _), wrapper, typ in zip(inputs, wrappers, mapped.item_types, strict=True):
                _carry(x, wrapper, typ)
        with enter(mapped.body_scope()):
            result = func(*items, **named)
        with enter(scope), DisableTorchFunction():
            result_types[:] = [
                mapped.stacked(item, dim % (item.ndim + 1))
                if isinstance(item, Tensor) and dim is not None
                else None
                for item, dim in _with_dims(result, out_dims)
            ]
        return result

    body.__name__ = getattr(func, "__name__", None) or repr(func)
    # Chunks are cut from this rank's items, which is right even if the dim is sharded.
    with enter(scope.when_paused()):
        result = original(body, in_dims, out_dims, randomness, chunk_size, *args, **kwargs)
    for output, typ in zip(pytree.tree_leaves(result), result_types, strict=True):
        if typ is not None:
            memory.stamp(output, typ)
    return result


@while_checking.wrap(eager_transforms, "_wrap_for_grad")
@while_checking.wrap(eager_transforms, "_wrap_functional_tensor")
def _wrap(original: _Original, tensor: Tensor, level: int) -> Tensor:
    wrapper: Tensor = original(tensor, level)
    if _is_typing(current_scope()):
        with DisableTorchFunction():
            _carry(tensor, wrapper, read(tensor))
    return wrapper


@while_checking.wrap(eager_transforms, "_unwrap_for_grad")
@while_checking.wrap(eager_transforms, "_unwrap_functional_tensor")
def _unwrap(original: _Original, wrapper: Tensor, level: int) -> Tensor:
    tensor: Tensor = original(wrapper, level)
    # One that has a type is the caller's own, and has seen any write through its memory.
    if _is_typing(current_scope()) and own_type(tensor) is None:
        with DisableTorchFunction():
            _carry(wrapper, tensor, read(wrapper))
    return tensor


@while_checking.wrap(eager_transforms, "_chunked_standard_basis_for_")
def _basis(original: _Original, tensors: Sequence[Tensor], *args: Any, **kwargs: Any) -> Any:
    """A Jacobian is taken along this rank's elements, which are not another rank's."""
    scope, chunks = current_scope(), original(tensors, *args, **kwargs)
    if not _is_typing(scope):
        return chunks
    with DisableTorchFunction():
        types = [read(tensor) or UNKNOWN for tensor in tensors]
    varying = {axis: V for typ in types for axis in typ.axes if typ.known(axis) is V}
    if not varying:
        return chunks
    if is_sharded := any(map(scope.is_global, varying)):
        session_of(scope).unverified("the sharding of a Jacobian is unknown")

    def varied(chunk: Sequence[Tensor]) -> Sequence[Tensor]:
        for vectors, typ in zip(chunk, types, strict=True):
            axes = {axis: V if typ.known(axis) is V else R for axis in typ.axes}
            memory.stamp(vectors, TensorType.of(axes, open=is_sharded))
        return chunk

    return map(varied, chunks)


@while_checking.wrap(_vmap_internals, "_vmap")
@while_checking.wrap(torch.autograd.functional, "_vmap")
def _older_vmap(original: _Original, func: Any, *args: Any, **kwargs: Any) -> Any:
    """What `is_grads_batched` and `vectorize` use, always along dim 0."""
    scope = current_scope()
    if scope.memo is None or not is_checking(scope) or any(args) or "in_dims" in kwargs:
        return original(func, *args, **kwargs)

    def mapped(*inputs: Any) -> Any:
        types: list[TensorType | None] = []

        def body(*items: Any) -> Any:
            with DisableTorchFunction():
                for x, item in zip(tensors_in(inputs), tensors_in(items), strict=True):
                    _carry(x, item, (typ := read(x)) and without_dim(typ, 0))
            with enter(scope):
                result = func(*items)
            with DisableTorchFunction():
                types[:] = [
                    (t := own_type(y)) and with_dim(t, y.ndim, 0) for y in tensors_in(result)
                ]
            return result

        with enter(scope.when_paused()):
            result = original(body, *args, **kwargs)(*inputs)
        for output, typ in zip(tensors_in(result), types, strict=True):
            memory.stamp(output, typ or UNKNOWN)
        return result

    return mapped


@handles(torch._make_dual)
def _make_dual(scope: Scope, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A value and its tangent travel as one tensor, so they share a type."""
    with unchecked(scope):
        dual = func(*args, **kwargs)
    typ = joined_type(scope, "make_dual", args[:2], differentiable=torch.is_grad_enabled())
    primal = read(args[0]) or typ
    kept = {a: I for a, kind in typ.axes.items() if kind is R and primal.known(a) is I}
    memory.stamp(dual, typ.with_axes(kept))
    return dual


@handles(torch._unpack_dual)
def _unpack_dual(scope: Scope, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    parts, typ = func(*args, **kwargs), read(args[0])
    if typ is None:
        return parts
    # The tangent may be the very tensor that the caller gave.
    primal, tangent = parts[0], parts[1] if parts[1] is None else parts[1].view_as(parts[1])
    for part in (primal, tangent):
        if part is not None:
            memory.stamp(part, typ.firm() if typ.is_zero else typ)
    return type(parts)((primal, tangent))
