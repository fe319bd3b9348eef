"""The derivative of one op, by running it again on the values that it had."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, Final

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from ..._script.stubs.kernels.cuda_attention import FORWARDS
from ..._torch.arguments import tensors_in
from ..tape import OpEntry, Operand

_ATTENTION: Final = "aten._scaled_dot_product_flash_attention_for_cpu.default"


class NoDerivative(Exception):
    pass


def operands_share(
    op: OpEntry, seeds: Sequence[Tensor | None], dtype: torch.dtype
) -> list[Tensor | None]:
    """For each operand, given what has reached each output."""
    # A kernel may exist in few dtypes, and a GPU's draws depend on the dtype.
    is_tied_to_dtype = op.generator is not None and op.device.type != "cpu"
    for attempt in (None,) if is_tied_to_dtype else (dtype, None):
        try:
            with torch.enable_grad(), torch.random.fork_rng(devices=[]):
                return _differentiate(op, seeds, attempt)
        except (RuntimeError, TypeError, ValueError, AttributeError, NoDerivative):
            continue
    raise NoDerivative


def _differentiate(
    op: OpEntry, seeds: Sequence[Tensor | None], dtype: torch.dtype | None
) -> list[Tensor | None]:
    """With no `dtype`, in those that the script used."""
    func: Any = functools.reduce(getattr, op.name.split("."), torch.ops)
    schema, leaves = func._schema, {}

    def revived(value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return _as(value, dtype)
        if not isinstance(value, Operand):
            return value
        tensor = value.value.load()
        tensor = tensor.to(op.device if tensor.ndim else None, _as(tensor.dtype, dtype))
        if value.source is None:
            return tensor
        leaves[id(value)] = tensor.requires_grad_()
        return tensor.clone() if op.written else tensor

    args, kwargs = tree_map(revived, (op.args, op.kwargs))
    if op.generator is not None:
        module: Any = torch.cuda if op.device.type == "cuda" else torch
        module.set_rng_state(op.generator.load(), *[op.device] * (module is not torch))
    buffers = [each.name for each in schema.arguments if each.is_out]
    if buffers:
        named = {name: value for name, value in kwargs.items() if name not in buffers}
        outputs = tensors_in(func.overloadpacket(*args, **named))
    else:
        func = FORWARDS.get(func, func) if op.device.type == "cpu" else func
        func = _attention if op.name == _ATTENTION and seeds[1] is not None else func
        named = dict(zip((each.name for each in schema.arguments), args, strict=False)) | kwargs
        writes = (a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write)
        outputs = tensors_in([named.get(name) for name in writes])
        outputs += [
            x for x in tensors_in(func(*args, **kwargs)) if all(x is not y for y in outputs)
        ]
    pairs = [(_real(x), seed) for x, seed in zip(outputs, seeds, strict=True) if seed is not None]
    if not all(output.requires_grad for output, _ in pairs):
        raise NoDerivative
    given = [seed.reshape(output.shape).to(output) for output, seed in pairs]
    shares = torch.autograd.grad(
        [x for x, _ in pairs], [*leaves.values()], given, allow_unused=True
    )
    found = dict(zip(leaves, shares, strict=True))
    return [_as_stored(each, found.get(id(each))) for each in op.operands]


def _as(dtype: torch.dtype, wanted: torch.dtype | None) -> torch.dtype:
    if wanted is not None and dtype.is_complex:
        return wanted.to_complex()
    return wanted if wanted is not None and dtype.is_floating_point else dtype


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _as_stored(operand: Operand, share: Tensor | None) -> Tensor | None:
    if share is None:
        return None
    share = share.to_dense().cpu()
    return _real(share.conj() if operand.is_conjugate else share)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """The kernel has no derivative for its log-sum-exp, by which ring attention joins its parts."""
    key, value = (x.repeat_interleave(query.size(-3) // x.size(-3), -3) for x in (key, value))
    scores = query @ key.mT * (query.size(-1) ** -0.5 if scale is None else scale)
    if is_causal:
        scores = scores.masked_fill(
            torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -math.inf
        )
    scores = scores if attn_mask is None else scores + attn_mask
    return scores.softmax(-1) @ value, scores.logsumexp(-1)
