"""The public functions of flash-attn, in ordinary ops. They have its names for their arguments."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .attention import AttentionOptions, attend_batch, attend_packed, widened


def _options(
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> AttentionOptions:
    if block_table is not None:
        raise NotImplementedError("flash-attn's `block_table` has no stand-in")
    window = window_size[0], 0 if causal else window_size[1]
    return AttentionOptions(
        dropout_p, softmax_scale, window, softcap, alibi_slopes, return_attn_probs
    )


def _returned(output: Tensor, lse: Tensor | None, options: AttentionOptions) -> Any:
    """No gradient passes through flash-attn's log-sum-exp."""
    return (output, lse.detach(), None) if options.wants_lse and lse is not None else output


def flash_attn_func(q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Any:
    options = _options(*args, **kwargs)
    return _returned(*attend_batch(q, k, v, options), options)


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **kwargs: Any) -> Any:
    return flash_attn_func(*qkv.unbind(-3), *args, **kwargs)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    return flash_attn_func(q, *kv.unbind(-3), *args, **kwargs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *args: Any,
    **kwargs: Any,
) -> Any:
    options = _options(*args, **kwargs)
    return _returned(*attend_packed(q, k, v, cu_seqlens_q, cu_seqlens_k, options), options)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **kwargs: Any
) -> Any:
    q, k, v = qkv.unbind(-3)
    options = _options(*args, **kwargs)
    return _returned(*attend_packed(q, k, v, cu_seqlens, cu_seqlens, options), options)


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    k, v = kv.unbind(-3)
    return flash_attn_varlen_func(q, k, v, *args, **kwargs)


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """`x` is [batch, tokens, heads, dim], or packed. The tables are [places, turned dim / 2]."""
    places = torch.arange(x.size(-3), device=x.device)
    if cu_seqlens is not None:
        document = (places[:, None] >= cu_seqlens[1:-1]).sum(1)
        places = places + (seqlen_offsets - cu_seqlens[:-1])[document]
    else:
        is_each = isinstance(seqlen_offsets, Tensor)
        places = places + (seqlen_offsets[:, None] if is_each else seqlen_offsets)  # type: ignore[index]
    cos, sin = (widened(table[places]).unsqueeze(-2) for table in (cos, sin))
    width, pair = 2 * cos.size(-1), -1 if interleaved else -2
    a, b = x[..., :width].unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(pair)
    turned = torch.stack([a * cos - b * sin, a * sin + b * cos], pair).flatten(-2).to(x.dtype)
    result = torch.cat([turned, x[..., width:]], -1)
    return x.copy_(result) if inplace else result


def layer_norm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    *,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    is_rms_norm: bool = False,
    **others: Any,
) -> Any:
    if asked := [
        name for name, value in others.items() if value is not None and value is not False
    ]:
        raise NotImplementedError(f"flash-attn's norm has no stand-in with `{asked[0]}`")
    total = F.dropout(widened(x), dropout_p)
    total = total if residual is None else total + residual
    y = (F.rms_norm if is_rms_norm else F.layer_norm)(total, [x.size(-1)], eps=eps) * weight
    y = (y if bias is None else y + bias).to(x.dtype)
    dtype = (total if residual_in_fp32 else x).dtype if residual is None else residual.dtype
    return (y, total.to(dtype)) if prenorm else y


def rms_norm_fn(*args: Any, **kwargs: Any) -> Any:
    return layer_norm_fn(*args, **kwargs, is_rms_norm=True)


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    return input[indices]


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    padded = hidden_states.new_zeros(batch * seqlen, *hidden_states.shape[1:])
    return padded.index_copy(0, indices, hidden_states).view(batch, seqlen, *padded.shape[1:])


def unpad_input(hidden_states: Tensor, attention_mask: Tensor) -> tuple[Any, ...]:
    indices = attention_mask.flatten().nonzero()[:, 0]
    lengths = attention_mask.sum(1, dtype=torch.int32)
    starts = F.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    return hidden_states.flatten(0, 1)[indices], indices, starts, int(lengths.max()), lengths
