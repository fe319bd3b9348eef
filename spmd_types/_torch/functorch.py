"""Looking through the wrappers that `vmap` and `torch.func` put around tensors."""

from __future__ import annotations

from typing import Any

import torch
from torch._C._functorch import get_unwrapped, is_functorch_wrapped_tensor


def is_wrapper(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and is_functorch_wrapped_tensor(value)


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that has the memory. It has the mapped dims too."""
    while is_functorch_wrapped_tensor(tensor):
        tensor = get_unwrapped(tensor)
    return tensor


def requires_grad(value: Any) -> bool:
    """Whether autograd tracks `value` at any level. A batched tensor itself always says no."""
    if not isinstance(value, torch.Tensor):
        return False
    while not value.requires_grad:
        if not is_functorch_wrapped_tensor(value):
            return False
        value = get_unwrapped(value)
    return True
