"""CUDA graphs. A capture runs as ordinary code, which stands for the replay that follows it.

Any other replay has no code to run, so it ends the run.
"""

from __future__ import annotations

import sys
import weakref
from typing import Any, ClassVar, Final, NoReturn

import torch

from ...._checker.graphs.footprint import Footprint, type_now
from ...._checker.session import session_of
from ...._core.diagnostics.verdict import TURN_GRAPHS_OFF, Doubt
from ...._runtime.scope import current_scope, unverified
from ...._torch.patching import for_good
from ...._torch.private import DisableTorchFunction
from ...steps import StopScript
from ..answers import always, nothing, tell_all

_STOPPED: Final = Doubt("the script is stopped where it relies on a CUDA graph", TURN_GRAPHS_OFF)


class CUDAGraph:
    __init__ = instantiate = reset = nothing
    register_generator_state = enable_debug_mode = debug_dump = nothing
    pool = always((0, 0))

    _ahead: ClassVar[CUDAGraph | None] = None
    """The one whose kernels have run here, and would not yet have run on a GPU."""
    _any_trains: ClassVar[bool] = False

    def capture_begin(self, *args: Any, **kwargs: Any) -> None:
        if CUDAGraph._ahead is not None:  # What lies between their replays has not run.
            _stop()
        self._footprint = Footprint()
        self._footprint.install()

    def capture_end(self) -> None:
        self._footprint.remove()
        with DisableTorchFunction():
            self._left = [(weakref.ref(x), _state_of(x)) for x in self._footprint.outputs()]
        CUDAGraph._ahead = self
        CUDAGraph._any_trains |= self._footprint.trains

    def replay(self) -> None:
        if CUDAGraph._ahead is not self or self._is_disturbed():
            _stop()
        CUDAGraph._ahead = None

    def _is_disturbed(self) -> bool:
        with DisableTorchFunction():
            left = ((held(), was) for held, was in self._left)
            return any(x is not None and _state_of(x) != was for x, was in left)


def _state_of(tensor: torch.Tensor) -> object:
    """A collective changes the type, and not the version."""
    return tensor.is_inference() or tensor._version, type_now(tensor)


def _stop() -> NoReturn:
    scope = current_scope()
    if CUDAGraph._any_trains and scope.session is not None:
        session_of(scope).lose_sight(scope, _STOPPED)
    else:
        unverified(_STOPPED.reason)
    print(f"note: {_STOPPED.reason}; turn graphs off to check later steps", file=sys.stderr)
    raise StopScript


class _Capture:
    def __init__(self, cuda_graph: CUDAGraph, *args: Any, **kwargs: Any) -> None:
        self._graph = cuda_graph

    def __enter__(self) -> None:
        self._graph.capture_begin()

    def __exit__(self, *exception: object) -> None:
        self._graph.capture_end()


def install() -> None:
    for module in (torch.cuda, torch.cuda.graphs):
        for_good.replace(module, "CUDAGraph", always(CUDAGraph))
        for_good.replace(module, "graph", always(_Capture))
        tell_all(module, "graph_pool_handle", always((0, 0)))
        tell_all(module, "make_graphed_callables", lambda callables, *args, **kwargs: callables)
