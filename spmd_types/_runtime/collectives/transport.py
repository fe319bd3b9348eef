"""The four exchanges that everything is built from. All of them work on dim 0.

They use PyTorch's functional collectives, which compilers and selective checkpointing recognise,
unless `set_dist` has put something else in the place of `torch.distributed`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import AsyncCollectiveTensor, _are_we_tracing

from ..axes import Backend

_functional = torch.ops._c10d_functional
_PLAIN = (torch.Tensor, torch.nn.Parameter, AsyncCollectiveTensor)


def can_defer(x: torch.Tensor) -> bool:
    """Whether the result of a collective on `x` can be returned before it has arrived."""
    return not _are_we_tracing() and type(x) in _PLAIN


def _arrived(pending: torch.Tensor, defer: bool) -> torch.Tensor:
    return AsyncCollectiveTensor(pending) if defer else _functional.wait_tensor.default(pending)


def all_reduce(x: torch.Tensor, group: Any, defer: bool) -> torch.Tensor:
    if Backend.dist is not dist:
        return all_reduce_in_place(x.clone(memory_format=torch.contiguous_format), group)
    return _arrived(_functional.all_reduce.default(x.contiguous(), "sum", group.group_name), defer)


def all_reduce_in_place(x: torch.Tensor, group: Any) -> torch.Tensor:
    if not x.is_contiguous():
        return x.copy_(all_reduce(x, group, False))
    Backend.dist.all_reduce(x, group=group)
    torch.autograd.graph.increment_version(x)
    return x


def all_gather(x: torch.Tensor, group: Any, size: int, defer: bool) -> torch.Tensor:
    x = x.contiguous()
    if Backend.dist is dist:
        pending = _functional.all_gather_into_tensor.default(x, size, group.group_name)
        return _arrived(pending, defer)
    result = x.new_empty((x.shape[0] * size, *x.shape[1:]))
    Backend.dist.all_gather_into_tensor(result, x, group=group)
    return result


def reduce_scatter(x: torch.Tensor, group: Any, size: int, defer: bool) -> torch.Tensor:
    x = x.contiguous()
    if Backend.dist is dist:
        pending = _functional.reduce_scatter_tensor.default(x, "sum", size, group.group_name)
        return _arrived(pending, defer)
    result = x.new_empty((x.shape[0] // size, *x.shape[1:]))
    Backend.dist.reduce_scatter_tensor(result, x, group=group)
    return result


def all_to_all(
    x: torch.Tensor, group: Any, sent: Sequence[int], received: Sequence[int]
) -> torch.Tensor:
    x = x.contiguous()
    if Backend.dist is dist:
        pending = _functional.all_to_all_single.default(x, received, sent, group.group_name)
        return _arrived(pending, False)
    result = x.new_empty((sum(received), *x.shape[1:]))
    Backend.dist.all_to_all_single(result, x, list(received), list(sent), group=group)
    return result
