"""PyTorch's attention kernels for CUDA, on the CPU.

DTensor has sharding rules and ring attention for these alone, and scripts call them to get the
log-sum-exp.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Final

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn.attention import varlen
from torch.nn.functional import scaled_dot_product_attention

from ...._torch.private import Generator
from ..devices import gpu_index
from .attention import (
    AttentionOptions,
    attend_packed,
    for_each_head,
    scale_for,
    softmax_and_lse,
    widened,
)

_aten: Final = torch.ops.aten
_libraries: Final[list[torch.library.Library]] = []


def _scores(q: Tensor, k: Tensor, bias: Tensor | None, is_causal: bool, scale: Any) -> Tensor:
    scores = widened(q) @ widened(for_each_head(k, q)).mT * scale_for(q, scale)
    if is_causal:
        later = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
        scores = scores.masked_fill(later, -math.inf)
    return scores if bias is None else scores + bias


def _dropped(x: Tensor, dropout_p: float, seed: Tensor) -> Tensor:
    if not dropout_p:
        return x
    generator = Generator().manual_seed(int(seed.flatten()[0]))
    kept = torch.rand(x.shape, generator=generator, dtype=torch.float32) >= dropout_p
    return x * kept / (1 - dropout_p)


def _efficient(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    compute_log_sumexp: bool,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    seed = torch.randint(1 << 62, ()) if dropout_p else torch.zeros((), dtype=torch.int64)
    weights, lse = softmax_and_lse(_scores(q, k, bias, is_causal, scale))
    output = _dropped(weights, dropout_p, seed) @ widened(for_each_head(v, q))
    # CUDA's has its tokens before its heads in memory, and its log-sum-exp in whole warps.
    output = output.to(q.dtype).transpose(1, 2).contiguous().transpose(1, 2)
    lse = torch.nn.functional.pad(lse, (0, -q.size(2) % 32), value=math.inf)
    return output, lse, seed, torch.zeros_like(seed)


def _flash(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    output, lse, seed, offset = _efficient(q, k, v, None, True, dropout_p, is_causal, scale=scale)
    output, lse = torch.empty_like(q).copy_(output), lse[..., : q.size(2)].contiguous()
    state = torch.stack([seed, offset]).to(torch.uint64), offset.to(torch.uint64)
    return output, lse, None, None, q.size(2), k.size(2), *state, q.new_empty(0)


def _efficient_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    output: Tensor,
    lse: Tensor,
    seed: Tensor,
    offset: Tensor,
    dropout_p: float,
    wanted: Sequence[bool],
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Tensor | None, ...]:
    """In ring attention, `output` and `lse` are over more keys than these."""
    grad, lse = widened(grad), lse[..., : q.size(2), None]
    scores = _scores(q, k, bias, is_causal, scale)
    weights = (scores - lse).exp().masked_fill(scores.isneginf(), 0)
    of_weights = _dropped(grad @ widened(for_each_head(v, q)).mT, dropout_p, seed)
    of_scores = weights * (of_weights - (grad * output).sum(-1, keepdim=True))
    of_products = of_scores * scale_for(q, scale)

    def summed_for(x: Tensor, share: Tensor) -> Tensor:
        return torch.empty_like(x).copy_(share.unflatten(1, (x.size(1), -1)).sum(2))

    return (
        summed_for(q, of_products @ widened(for_each_head(k, q))),
        summed_for(k, of_products.mT @ widened(q)),
        summed_for(v, _dropped(weights, dropout_p, seed).mT @ grad),
        of_scores.to(bias.dtype) if bias is not None and wanted[3] else None,
    )


def _flash_backward(*args: Any, scale: float | None = None) -> tuple[Tensor | None, ...]:
    grad, q, k, v, output, lse, _, _, _, _, dropout_p, is_causal, seed, offset = args
    saved = output, lse, seed, offset, dropout_p
    return _efficient_backward(grad, q, k, v, None, *saved, (), is_causal, scale=scale)[:3]


FORWARDS: Final[dict[Any, Callable[..., Any]]] = {
    _aten._scaled_dot_product_flash_attention.default: _flash,
    _aten._scaled_dot_product_efficient_attention.default: _efficient,
}
_BACKWARDS: Final[dict[Any, Callable[..., Any]]] = {
    _aten._scaled_dot_product_flash_attention_backward.default: _flash_backward,
    _aten._scaled_dot_product_efficient_attention_backward.default: _efficient_backward,
}


def install() -> None:
    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)  # Its kernels last as long as it does.
    for op, kernel in {**FORWARDS, **_BACKWARDS}.items():
        library.impl(op, kernel, "CPU")


def _choose_kernel(func: Any, *args: Any, **kwargs: Any) -> Any:
    query = args[0] if args else kwargs["query"]
    if isinstance(query, DTensor) and gpu_index(query.device_mesh.device_type) is not None:
        return _on_dtensors(*args, **kwargs) if query.ndim == 4 else func(*args, **kwargs)
    return func(*args, **kwargs)


def _on_dtensors(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else query.dtype
    operands = [x.to(dtype) for x in (query, key, value)]
    if attn_mask is None and query.size(-1) == value.size(-1):
        flash = _aten._scaled_dot_product_flash_attention
        return flash(*operands, dropout_p, is_causal, scale=scale)[0]
    if attn_mask is not None:
        if attn_mask.dtype is torch.bool:
            attn_mask = torch.zeros_like(attn_mask, dtype=dtype).masked_fill(~attn_mask, -math.inf)
        attn_mask = attn_mask.to(dtype).expand(*query.shape[:-1], key.size(-2))
    efficient = _aten._scaled_dot_product_efficient_attention
    return efficient(*operands, attn_mask, True, dropout_p, is_causal, scale=scale)[0]


def _packed(func: Any, *args: Any, **kwargs: Any) -> Any:
    names = (each.name for each in varlen._varlen_attn._opoverload._schema.arguments)
    given = {**dict(zip(names, args, strict=False)), **kwargs}
    if given.get("seqused_k") is not None or given.get("block_table") is not None:
        raise NotImplementedError("`varlen_attn` has no stand-in for a cache of keys")
    before, after = given.get("window_size") or (-1, -1)
    window = before, 0 if given.get("is_causal") else after
    options = AttentionOptions(scale=given.get("scale"), window=window, wants_lse=True)
    q, k, v, q_starts, k_starts = (
        given[name] for name in ("query", "key", "value", "cu_seq_q", "cu_seq_k")
    )
    output, lse = attend_packed(q, k, v, q_starts, k_starts, options)
    return output, lse, torch.zeros(2, dtype=torch.uint64)


SPECIAL: Final[dict[Any, Any]] = {scaled_dot_product_attention: _choose_kernel}
WITH_VALUES: Final[dict[Any, Any]] = {torch.ops.torch_attn._varlen_attn: _packed}
"""For ops whose fake kernels are enough where tensors have no data."""
