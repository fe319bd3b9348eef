"""The dispatch mode that sees every kernel: backward's, the optimizer's, and unchecked ones."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from ..._torch.arguments import tensors_in
from ..._torch.dispatch import KernelMode
from ..._torch.private import DispatchKey, has_kernel, has_kernel_for


@functools.cache
def _is_composite(func: Any) -> bool:
    if not isinstance(func, torch._ops.OpOverload) or func.namespace != "aten":
        return False
    has = functools.partial(has_kernel_for, func.name())
    own = (DispatchKey.CPU, DispatchKey.CUDA)
    is_known = has_kernel(func.name())
    return is_known and has(DispatchKey.CompositeImplicitAutograd) and not any(map(has, own))


class Kernels(KernelMode):
    """Hands each op on plain tensors to `run`."""

    def __init__(self, run: Callable[[Any, Any, dict[str, Any]], Any]) -> None:
        super().__init__()
        self._run = run

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        # In inference mode, an op such as `linear` arrives before it is taken apart.
        if _is_composite(func) and not any(x.is_nested for x in tensors_in(args)):
            body = functools.partial(func._op_dk, DispatchKey.CompositeImplicitAutograd)
            return self.look_inside(body, args, kwargs)
        return self._run(func, args, kwargs)
