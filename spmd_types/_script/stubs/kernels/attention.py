"""Attention with the options of the fused kernels, in ordinary ops."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import dropout, scaled_dot_product_attention


class AttentionOptions(NamedTuple):
    dropout_p: float = 0.0
    scale: float | None = None
    window: tuple[int, int] = (-1, -1)
    """How many keys a query sees before and after its own place; -1 is all."""
    softcap: float = 0.0
    alibi_slopes: Tensor | None = None
    wants_lse: bool = False


def for_each_head(x: Tensor, query: Tensor) -> Tensor:
    """Keys or values, repeated for the heads of `query` that share them."""
    heads = query.size(-3) // x.size(-3)
    return x if heads == 1 else x.repeat_interleave(heads, -3)


def scale_for(query: Tensor, scale: float | None) -> float:
    return 1 / math.sqrt(query.size(-1)) if scale is None else scale


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def softmax_and_lse(scores: Tensor) -> tuple[Tensor, Tensor]:
    """A query that sees no key gets zeros, and passes no gradient on."""
    is_blind = scores.isneginf().all(-1, keepdim=True)
    scores = scores.masked_fill(is_blind, 0)
    lse = scores.logsumexp(-1).masked_fill(is_blind.squeeze(-1), -math.inf)
    return scores.softmax(-1).masked_fill(is_blind, 0), lse


def attend_batch(
    q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions
) -> tuple[Tensor, Tensor | None]:
    """Of shape [batch, tokens, heads, dim]. The last query is at the place of the last key."""
    is_usual = options.window == (-1, -1) or (options.window == (-1, 0) and q.size(1) == k.size(1))
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    if is_usual and not _needs_scores(options):
        output, lse = _fused(q, k, v, options, is_causal=options.window[1] == 0), None
    else:
        keys = torch.arange(k.size(2), device=q.device)
        queries = torch.arange(k.size(2) - q.size(2), k.size(2), device=q.device)
        output, lse = _attend(q, k, v, keys - queries[:, None], None, options)
    return output.transpose(1, 2).contiguous(), lse


def attend_packed(
    q: Tensor, k: Tensor, v: Tensor, q_starts: Tensor, k_starts: Tensor, options: AttentionOptions
) -> tuple[Tensor, Tensor | None]:
    """Of shape [tokens, heads, dim]. The starts of the documents end with their total length."""

    def places(x: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's document, and its place counted from that document's end."""
        at, ends = torch.arange(len(x), device=x.device), starts[1:].long()
        document = (at[:, None] >= ends).sum(1)
        return document, at - ends[document.clamp(max=len(ends) - 1)]

    (q_document, queries), (k_document, keys) = places(q, q_starts), places(k, k_starts)
    together = (q_document[:, None] == k_document) & (keys < 0)
    slopes = options.alibi_slopes
    if slopes is not None and slopes.ndim == 2:
        raise NotImplementedError("packed attention stands in only with one ALiBi slope a head")
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    output, lse = _attend(q, k, v, keys - queries[:, None], together, options)
    return output[0].transpose(0, 1).contiguous(), None if lse is None else lse[0]


def _needs_scores(options: AttentionOptions) -> bool:
    return options.wants_lse or options.softcap > 0 or options.alibi_slopes is not None


def _fused(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: AttentionOptions,
    mask: Tensor | None = None,
    is_causal: bool = False,
) -> Tensor:
    is_grouped = q.size(1) != k.size(1)
    return scaled_dot_product_attention(
        q, k, v, mask, options.dropout_p, is_causal, scale=options.scale, enable_gqa=is_grouped
    )


def _attend(
    q: Tensor, k: Tensor, v: Tensor, ahead: Tensor, seen: Tensor | None, options: AttentionOptions
) -> tuple[Tensor, Tensor | None]:
    """`ahead` says how far each key is after each query."""
    before, after = (math.inf if reach < 0 else reach for reach in options.window)
    near = (ahead >= -before) & (ahead <= after)
    seen = near if seen is None else seen & near
    if not _needs_scores(options):
        return _fused(q, k, v, options, seen), None
    scores = widened(q) @ widened(for_each_head(k, q)).mT * scale_for(q, options.scale)
    if options.softcap > 0:
        scores = (scores / options.softcap).tanh() * options.softcap
    if options.alibi_slopes is not None:
        scores = scores - options.alibi_slopes[..., None, None] * ahead.abs()
    weights, lse = softmax_and_lse(widened(scores).masked_fill(~seen, -math.inf))
    return dropout(weights, options.dropout_p).to(v.dtype) @ for_each_head(v, q), lse
