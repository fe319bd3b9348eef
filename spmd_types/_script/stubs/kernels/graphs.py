"""CUDA graphs. A capture runs as ordinary code. A replay has no code to run, so it ends the run."""

from __future__ import annotations

import contextlib
import sys
from typing import Any, Final, NoReturn

import torch

from ...._runtime.scope import unverified
from ...._torch.patching import for_good
from ...steps import StopScript
from ..answers import always, nothing, tell_all

_STOPPED: Final = "the script is stopped at its first replay of a CUDA graph"


class CUDAGraph:
    __init__ = capture_begin = capture_end = instantiate = reset = nothing
    register_generator_state = enable_debug_mode = debug_dump = nothing
    pool = always((0, 0))

    def replay(self) -> NoReturn:
        unverified(_STOPPED)
        print(f"note: {_STOPPED}; turn graphs off to check later steps", file=sys.stderr)
        raise StopScript


class _Capture(contextlib.nullcontext[None]):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()


def install() -> None:
    for module in (torch.cuda, torch.cuda.graphs):
        for_good.replace(module, "CUDAGraph", always(CUDAGraph))
        for_good.replace(module, "graph", always(_Capture))
        tell_all(module, "graph_pool_handle", always((0, 0)))
        tell_all(module, "make_graphed_callables", lambda callables, *args, **kwargs: callables)
