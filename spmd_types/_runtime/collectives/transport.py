"""The four exchanges that everything is built from. All of them work on dim 0.

Compilers, selective checkpointing and tensor subclasses recognise PyTorch's functional collectives.
Where none of them is watching, a direct call does the same at a third of the cost.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import AsyncCollectiveTensor, _are_we_tracing

from ..._torch.dispatch import KernelMode
from ..._torch.private import count_dispatch_modes
from ..mesh.axes import Backend

_functional = torch.ops._c10d_functional
_PLAIN = (torch.Tensor, torch.nn.Parameter)
# Torch 2.13 renamed these, and warns of the old names.
_GATHER = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
_SCATTER = "reduce_scatter_single" if _GATHER == "all_gather_single" else "reduce_scatter_tensor"


def can_defer(x: torch.Tensor) -> bool:
    """Whether the result of a collective on `x` can be returned before it has arrived."""
    return not _are_we_tracing() and type(x) in (*_PLAIN, AsyncCollectiveTensor)


def _is_direct(x: torch.Tensor, defer: bool) -> bool:
    if Backend.dist is not dist:
        return True
    if defer or torch.compiler.is_compiling():
        return False
    if count_dispatch_modes() > KernelMode.installed:
        return False
    return type(x) in _PLAIN and not x.is_meta


def _direct(name: str, older_name: str) -> Any:
    return getattr(Backend.dist, name if Backend.dist is dist else older_name)


def _arrived(pending: torch.Tensor, defer: bool) -> torch.Tensor:
    return AsyncCollectiveTensor(pending) if defer else _functional.wait_tensor.default(pending)


def all_reduce(x: torch.Tensor, group: Any, defer: bool) -> torch.Tensor:
    if _is_direct(x, defer):
        result = x.clone(memory_format=torch.contiguous_format)
        Backend.dist.all_reduce(result, group=group)
        return result
    return _arrived(_functional.all_reduce.default(x.contiguous(), "sum", group.group_name), defer)


def all_reduce_in_place(x: torch.Tensor, group: Any) -> torch.Tensor:
    if not (x.is_contiguous() and _is_direct(x, False)):
        return x.copy_(all_reduce(x, group, False))
    Backend.dist.all_reduce(x, group=group)
    torch.autograd.graph.increment_version(x)
    return x


def all_gather(x: torch.Tensor, group: Any, size: int, defer: bool) -> torch.Tensor:
    x = x.contiguous()
    if _is_direct(x, defer):
        rows, *rest = x.shape
        result = x.new_empty((rows * size, *rest))
        _direct(_GATHER, "all_gather_into_tensor")(result, x, group=group)
        return result
    return _arrived(_functional.all_gather_into_tensor.default(x, size, group.group_name), defer)


def reduce_scatter(x: torch.Tensor, group: Any, size: int, defer: bool) -> torch.Tensor:
    x = x.contiguous()
    if _is_direct(x, defer):
        rows, *rest = x.shape
        result = x.new_empty((rows // size, *rest))
        _direct(_SCATTER, "reduce_scatter_tensor")(result, x, group=group)
        return result
    pending = _functional.reduce_scatter_tensor.default(x, "sum", size, group.group_name)
    return _arrived(pending, defer)


def all_to_all(
    x: torch.Tensor, group: Any, sent: Sequence[int], received: Sequence[int]
) -> torch.Tensor:
    x = x.contiguous()
    if _is_direct(x, False):
        result = x.new_empty((sum(received), *x.shape[1:]))
        Backend.dist.all_to_all_single(result, x, list(received), list(sent), group=group)
        return result
    pending = _functional.all_to_all_single.default(x, received, sent, group.group_name)
    return _arrived(pending, False)
