"""Standing between `backward` and autograd's engine, whose methods cannot be patched."""

from __future__ import annotations

import functools
from typing import Any

import torch

from .patching import Original, Patches


class _Engine:
    def __init__(self, wrapper: Original, engine: Any) -> None:
        self._engine = engine
        self.run_backward = functools.partial(wrapper, engine.run_backward)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)


def wrap_run_backward(patches: Patches, wrapper: Original) -> None:
    """Have `wrapper(original, *args, **kwargs)` stand for the engine's `run_backward`."""
    make = functools.partial(_Engine, wrapper)
    patches.replace(torch.autograd.Variable, "_execution_engine", make)
