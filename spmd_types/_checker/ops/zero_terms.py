"""Terms such as `0 * unused.sum()`, which only keep a parameter in the graph."""

from __future__ import annotations

from typing import Any, Final

from torch import Tensor

from ..._runtime.tags import own_type
from ..._torch.private import DisableDispatch, DisableTorchFunction

_KEEP_ZERO: Final = ("SumBackward0", "MeanBackward0", "ToCopyBackward0")


def is_zero_term(value: Any) -> bool:
    """Whether autograd's record shows that `value`, and every gradient through it, is zero.

    The memo does not tell `x * 0` from `x * 2`, so this is asked only when a sum is refused.
    """
    if not isinstance(value, Tensor) or not value.requires_grad:
        return False
    with DisableTorchFunction():
        waiting: list[Any] = [value.grad_fn]
        seen, adds_constant = set(), False
        while waiting:
            node = waiting.pop()
            if node is None:
                adds_constant = True
                continue
            if node in seen or _multiplies_by_zero(node):
                continue
            seen.add(node)
            if node.name() not in (*_KEEP_ZERO, "AddBackward0"):
                return False
            waiting += [source for source, _ in node.next_functions]
        # The record does not say what a constant was; `sum` starts from 0.
        return not adds_constant or (not value.is_meta and not value.detach().any())


def _multiplies_by_zero(node: Any) -> bool:
    # Unpacking through a hook would set off a checkpoint's recomputation.
    if node.name() != "MulBackward0" or getattr(node._raw_saved_other, "unpack_hook", None):
        return False
    try:
        factor = node._saved_other
    except RuntimeError:  # A backward has freed it.
        return False
    if isinstance(factor, Tensor):
        # A dispatch mode would be handed the Python number that such a tensor wraps.
        with DisableDispatch():
            is_number = own_type(factor) is None and factor.ndim == 0 and factor.is_cpu
            return is_number and not factor.item()
    return isinstance(factor, (int, float)) and not factor
