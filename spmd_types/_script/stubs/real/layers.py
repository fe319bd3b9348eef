"""Layers whose kernels exist only for GPUs, written in ordinary ops."""

from __future__ import annotations

from typing import Any, Final

import torch
import torch.distributed as dist
from torch import Tensor
from torch._higher_order_ops.flex_attention import math_attention
from torch.distributed.nn.functional import _AllReduce
from torch.nn.functional import batch_norm

from ...._torch.patching import for_good


def _attend(func: Any, *args: Any, **kwargs: Any) -> Any:
    """Flex attention has no backward on the CPU. Autograd can follow its definition."""
    return math_attention(*args, **kwargs)


SPECIAL: Final[dict[Any, Any]] = {torch.ops.higher_order.flex_attention: _attend}


def _sync_batch_norm(original: Any, norm: Any, input: Tensor) -> Any:
    if not (norm.training and dist.is_initialized()):
        return original(norm, input)
    norm._check_input_dim(input)
    momentum = norm.momentum or 0.0
    if norm.track_running_stats:
        norm.num_batches_tracked.add_(1)
        if norm.momentum is None:
            momentum = 1 / norm.num_batches_tracked.item()
    running: list[Any] = [norm.running_mean, norm.running_var]
    running = running if norm.track_running_stats else [None, None]
    group = norm.process_group or dist.group.WORLD
    if dist.get_world_size(group) == 1:
        return batch_norm(
            input, running[0], running[1], norm.weight, norm.bias, True, momentum, norm.eps
        )

    x = input.movedim(1, -1).to(torch.promote_types(input.dtype, torch.float32))
    rows = x.flatten(0, -2)
    count = rows.new_full((), len(rows))
    dist.all_reduce(count, group=group)
    mean = _AllReduce.apply(dist.ReduceOp.SUM, group, rows.sum(0)) / count
    variance = _AllReduce.apply(dist.ReduceOp.SUM, group, (rows - mean).square().sum(0)) / count
    if norm.track_running_stats:
        with torch.no_grad():
            for buffer, new in zip(running, (mean, variance * count / (count - 1)), strict=True):
                buffer.data.lerp_(new.to(buffer.dtype), momentum)
    y = (x - mean) * (variance + norm.eps).rsqrt()
    y = y if norm.weight is None else y * norm.weight
    y = y if norm.bias is None else y + norm.bias
    return y.movedim(-1, 1).to(input.dtype).contiguous()


def install() -> None:
    for_good.wrap(torch.nn.SyncBatchNorm, "forward")(_sync_batch_norm)
