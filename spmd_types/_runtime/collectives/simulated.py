"""Rank-dependent work under PyTorch's `LocalTensorMode`, where one process holds every rank."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch

from ..mesh.axes import Backend, axis_of_group


def _local_tensor_module() -> Any:
    # If nobody has imported it, no ranks are being simulated.
    if torch.compiler.is_compiling():
        return None
    return sys.modules.get("torch.distributed._local_tensor")


def on_every_rank(x: torch.Tensor) -> torch.Tensor:
    """`x`; but a plain tensor among simulated ranks is one that each of them holds."""
    module = _local_tensor_module()
    mode = module and module.enabled_local_tensor_mode()
    if mode is None or isinstance(x, module.LocalTensor):
        return x
    copies: torch.Tensor = mode.rank_map(lambda _: x.detach().clone())
    return copies


def by_rank(
    compute: Callable[[torch.Tensor, int], torch.Tensor], x: torch.Tensor, group: Any
) -> torch.Tensor:
    """`compute(x, position)`, where `position` is this rank's in `group`."""
    module = _local_tensor_module()
    if module is None or not isinstance(x, module.LocalTensor):
        return compute(x, Backend.dist.get_rank(group))
    factors = axis_of_group(group)._factors
    results = {}
    with module.maybe_disable_local_tensor_mode():
        for rank, local in x._local_tensors.items():
            position = 0
            for count, stride in factors:
                position = position * count + rank // stride % count
            results[rank] = compute(local, position)
        result: torch.Tensor = module.LocalTensor(results)
    return result
