"""`vmap` and `torch.func`: types go into their wrappers, and come out again."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Final

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from ..._core.axis_types import I, R, V
from ..._core.tensor_type import UNKNOWN, TensorType
from ..._torch.arguments import tensors_in
from ..._torch.private import DisableTorchFunction
from .. import sdk
from ..sdk import Original, Scope
from .branch_types import joined_type
from .mapped_dims import MappedDim, with_dim, without_dim

_TRANSFORMS: Final = "_functorch.eager_transforms"


def _with_dims(tree: Any, dims: Any) -> list[tuple[Any, int | None]]:
    """The leaves of `tree`, each with its dim; none if the two do not match."""
    leaves, structure = pytree.tree_flatten(tree)
    if isinstance(tree, Tensor) and isinstance(dims, tuple) and len(dims) == 1:
        dims = dims[0]
    found = pytree._broadcast_to_and_flatten(dims, structure)
    return [] if found is None else list(zip(leaves, found, strict=True))


@sdk.pytorch.patch("_functorch.apis", "vmap_impl")
def _vmap(original: Original, *args: Any, **kwargs: Any) -> Any:
    scope = sdk.current_scope()
    if not sdk.is_typing(scope):
        return original(*args, **kwargs)
    return _checked_vmap(scope, original, *args, **kwargs)


@sdk.api_boundary
def _checked_vmap(
    scope: Scope,
    original: Original,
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
            with sdk.enter(scope):
                mapped = MappedDim(scope, "vmap", inputs)
            wrappers = [item for item, d in _with_dims(items, in_dims) if d is not None]
            for (x, _), wrapper, typ in zip(inputs, wrappers, mapped.item_types, strict=True):
                sdk.carry_type(x, wrapper, typ)
        with mapped.in_body():
            result = func(*items, **named)
        with sdk.enter(scope), DisableTorchFunction():
            result_types[:] = [
                mapped.stacked(item, dim % (item.ndim + 1))
                if isinstance(item, Tensor) and dim is not None
                else None
                for item, dim in _with_dims(result, out_dims)
            ]
        return result

    body.__name__ = getattr(func, "__name__", None) or repr(func)
    # Chunks are cut from this rank's items, which is right even if the dim is sharded.
    with sdk.enter(scope.when_paused()):
        result = original(body, in_dims, out_dims, randomness, chunk_size, *args, **kwargs)
    for output, typ in zip(pytree.tree_leaves(result), result_types, strict=True):
        if typ is not None:
            sdk.stamp(output, typ)
    return result


@sdk.pytorch.patch(_TRANSFORMS, "_wrap_for_grad", "_wrap_functional_tensor")
def _wrap(original: Original, tensor: Tensor, level: int) -> Tensor:
    wrapper: Tensor = original(tensor, level)
    if sdk.is_typing(sdk.current_scope()):
        with DisableTorchFunction():
            sdk.carry_type(tensor, wrapper, sdk.read(tensor))
    return wrapper


@sdk.pytorch.patch(_TRANSFORMS, "_unwrap_for_grad", "_unwrap_functional_tensor")
def _unwrap(original: Original, wrapper: Tensor, level: int) -> Tensor:
    tensor: Tensor = original(wrapper, level)
    # One that has a type is the caller's own, and has seen any write through its memory.
    if sdk.is_typing(sdk.current_scope()) and sdk.own_type(tensor) is None:
        with DisableTorchFunction():
            sdk.carry_type(wrapper, tensor, sdk.read(wrapper))
    return tensor


@sdk.pytorch.patch(_TRANSFORMS, "_chunked_standard_basis_for_")
def _basis(original: Original, tensors: Sequence[Tensor], *args: Any, **kwargs: Any) -> Any:
    """A Jacobian is taken along this rank's elements, which are not another rank's."""
    scope, chunks = sdk.current_scope(), original(tensors, *args, **kwargs)
    if not sdk.is_typing(scope):
        return chunks
    with DisableTorchFunction():
        types = [sdk.read(tensor) or UNKNOWN for tensor in tensors]
    varying = {axis: V for typ in types for axis in typ.axes if typ.known(axis) is V}
    if not varying:
        return chunks
    if is_sharded := any(map(scope.is_global, varying)):
        sdk.unverified("the sharding of a Jacobian is unknown")

    def varied(chunk: Sequence[Tensor]) -> Sequence[Tensor]:
        for vectors, typ in zip(chunk, types, strict=True):
            axes = {axis: V if typ.known(axis) is V else R for axis in typ.axes}
            sdk.stamp(vectors, TensorType.of(axes, open=is_sharded))
        return chunk

    return map(varied, chunks)


@sdk.pytorch.patch("_vmap_internals", "_vmap")
@sdk.pytorch.patch("autograd.functional", "_vmap")
def _older_vmap(original: Original, func: Any, *args: Any, **kwargs: Any) -> Any:
    """What `is_grads_batched` and `vectorize` use, always along dim 0."""
    scope = sdk.current_scope()
    if scope.memo is None or not sdk.is_checking(scope) or any(args) or "in_dims" in kwargs:
        return original(func, *args, **kwargs)

    def mapped(*inputs: Any) -> Any:
        types: list[TensorType | None] = []

        def body(*items: Any) -> Any:
            with DisableTorchFunction():
                for x, item in zip(tensors_in(inputs), tensors_in(items), strict=True):
                    sdk.carry_type(x, item, (typ := sdk.read(x)) and without_dim(typ, 0))
            with sdk.enter(scope):
                result = func(*items)
            with DisableTorchFunction():
                types[:] = [
                    (t := sdk.own_type(y)) and with_dim(t, y.ndim, 0) for y in tensors_in(result)
                ]
            return result

        with sdk.enter(scope.when_paused()):
            result = original(body, *args, **kwargs)(*inputs)
        for output, typ in zip(tensors_in(result), types, strict=True):
            sdk.stamp(output, typ or UNKNOWN)
        return result

    return mapped


@sdk.pytorch.handles(":_make_dual")
def _make_dual(scope: Scope, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A value and its tangent travel as one tensor, so they share a type."""
    with sdk.unchecked(scope):
        dual = func(*args, **kwargs)
    typ = joined_type(scope, "make_dual", args[:2], differentiable=torch.is_grad_enabled())
    primal = sdk.read(args[0]) or typ
    kept = {a: I for a, kind in typ.axes.items() if kind is R and primal.known(a) is I}
    sdk.stamp(dual, typ.with_axes(kept))
    return dual


@sdk.pytorch.handles(":_unpack_dual")
def _unpack_dual(scope: Scope, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    parts, typ = func(*args, **kwargs), sdk.read(args[0])
    if typ is None:
        return parts
    # The tangent may be the very tensor that the caller gave.
    primal, tangent = parts[0], parts[1] if parts[1] is None else parts[1].view_as(parts[1])
    for part in (primal, tangent):
        if part is not None:
            sdk.stamp(part, typ.firm() if typ.is_zero else typ)
    return type(parts)((primal, tangent))
