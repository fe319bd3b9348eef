"""Reading the types of operands, and stamping results."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any, Final

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from .._core.diagnostics.errors import Conflict
from .._core.mesh import move_to_mesh
from .._core.tensor_type import EMPTY, UNKNOWN, Content, TensorType
from .._runtime import memory
from .._runtime.scope import Scope
from .._runtime.tags import TRACE_NOTES, TYPE, Origin, is_dtensor
from .._torch.arguments import tensors_in
from .._torch.private import DisableTorchFunction, count_dispatch_modes, is_legacy_batched

ZERO: Final = TensorType.of({}, content=Content.ZERO)


def read(value: Any) -> TensorType | None:
    """The type that an operand's values have now."""
    typ = memory.type_of(value)
    return settled(value, typ) if typ is not None and typ.is_zero else typ


def settled(value: Any, typ: TensorType | None) -> TensorType | None:
    """`typ`, less a claim to be zero that can no longer be relied on."""
    if typ is None or not typ.is_zero or not isinstance(value, Tensor):
        return typ
    if value.requires_grad:  # Zeros fit any type, but their gradient has only one.
        return typ.firm()
    return typ.replace(content=Content.OPAQUE) if memory.written_unseen(value) else typ


def untyped(scope: Scope) -> TensorType:
    """What a tensor with no type is read as. One from an unchecked step may be anything."""
    return UNKNOWN if scope.follows or (scope.session and scope.session.has_returned) else EMPTY


def on_mesh(scope: Scope, typ: TensorType | None) -> TensorType:
    """`typ` as the rules of `scope` see it. Raises a `Conflict` about operand 0."""
    if typ is None:
        return untyped(scope)
    if scope.mesh is None:
        return typ
    try:
        typ = move_to_mesh(typ, scope.mesh.axes, scope.is_global)
    except Conflict:
        if typ.content is Content.DATA and not scope.follows:
            raise
        return ZERO if typ.is_zero else UNKNOWN
    if scope.follows and not typ.open and len(typ.axes) < len(scope.mesh.axes):
        return typ.replace(open=True)
    return typ


def relied_on(scope: Scope, typ: TensorType | None) -> TensorType:
    """The part of `typ` on which a program may be refused."""
    if typ is None or typ.content is Content.OPAQUE:
        return UNKNOWN
    return typ if scope.strict else typ.certain()


def is_verified(scope: Scope, typ: TensorType) -> bool:
    typ = relied_on(scope, typ)
    return typ.is_zero or (bool(typ.axes) and all(map(typ.axes.__contains__, scope.mesh_axes)))


def stamp_results(result: Any, typ: TensorType) -> None:
    """Give `typ` to the tensors in `result` that are new."""
    for tensor in tensors_in(result):
        if not is_dtensor(tensor):
            tensor.__dict__.setdefault(TYPE, typ)


def stamp_result(tensor: Tensor, typ: TensorType, origin: Origin | None) -> None:
    """Stamp the result of a collective, which may be a wrapper that waits for another tensor."""
    memory.stamp(tensor, typ, origin)
    if type(tensor).__name__ == "AsyncCollectiveTensor":
        memory.stamp(tensor.elem, typ, origin)  # type: ignore[attr-defined]


def fresh_alias(tensor: Tensor, typ: TensorType, origin: Origin | None = None) -> Tensor:
    """`tensor` under another type. One gradient object can serve several inputs."""
    if is_dtensor(tensor):
        return tensor
    with DisableTorchFunction(), undispatched():
        # What `is_grads_batched` makes cannot be detached.
        if not (tensor.requires_grad or is_legacy_batched(tensor)):
            alias = tensor.detach()
        else:
            with torch.enable_grad():
                alias = tensor.view_as(tensor) if tensor.layout is torch.strided else tensor.clone()
    if TRACE_NOTES in tensor.__dict__:
        alias.__dict__[TRACE_NOTES] = tensor.__dict__[TRACE_NOTES]
    memory.stamp(alias, typ, origin)
    return alias


def undispatched() -> contextlib.AbstractContextManager[Any]:
    """Hide the checker's own ops from dispatch modes: selective checkpointing counts them."""
    if count_dispatch_modes():
        return _disable_current_modes()
    return contextlib.nullcontext()


def notify_watches(operands: Iterable[Any], results: Sequence[Tensor]) -> None:
    """Tell whoever watches the memory of `operands` that it was read."""
    for operand in operands:
        found = memory.memory_of(operand) if memory.is_tracked(operand) else None
        if found is not None and found.watches:
            region = memory.region_of(operand)
            for watch in list(found.watches):
                if watch.region.overlaps(region):
                    watch.on_read(operand, list(results))
