"""The dispatch mode that sees every kernel: backward's, the optimizer's, and unchecked ones."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..._torch.dispatch import KernelMode, composite_body


class Kernels(KernelMode):
    """Hands each op on plain tensors to `run`."""

    def __init__(self, run: Callable[[Any, Any, dict[str, Any]], Any]) -> None:
        super().__init__()
        self._run = run

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if body := composite_body(func, args):
            return self.look_inside(body, args, kwargs)
        return self._run(func, args, kwargs)
