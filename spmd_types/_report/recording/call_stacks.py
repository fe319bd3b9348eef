"""Which call of the program a kernel belongs to. In backward, that is the forward call."""

from __future__ import annotations

import threading
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, Final

from ..._core.diagnostics.locations import is_library
from ..._script.run import run_script
from ..._torch import frames as call_frames
from ..._torch.private import next_node_number, node_number, running_node
from ..records import Call, Frame, Module, Stack

_MOST_FRAMES: Final = 32
_COMMAND: Final = run_script.__code__
_INTERCEPTORS: Final = ("__torch_function__", "__torch_dispatch__")


class CallStacks:
    def __init__(self) -> None:
        self._stacks: dict[tuple[int, ...], Stack] = {}
        self._codes: list[CodeType] = []
        """Kept, so that their addresses stay theirs."""
        self._open: Call | None = None
        self._nodes: dict[tuple[int, int], Call] = {}
        """The call that made each autograd node, by its thread and that thread's number for it."""
        self._reversed: dict[Call, Call] = {}
        self._moves: set[Call] = set()
        self._passes: list[tuple[int, Stack]] = []
        """The thread and the stack that started each running pass, outermost first."""

    def current(self, module: Module | None, *, is_collective: bool = False) -> Call:
        stack, node = self._stack(), running_node()
        forward = None if node is None or module else self._maker_of(node)
        if forward is not None:
            module = forward.module
            if not stack or any(stack is start for _, start in self._passes):
                is_hooks = is_collective and forward not in self._moves  # It has other types.
                return Call(forward.stack, module) if is_hooks else self._reverse(forward)
        call = self._open
        if call is None or call.stack is not stack or call.module is not module:
            call = self._open = Call(stack, module)
        # Autograd makes an op's node before the op is dispatched.
        self._nodes.setdefault((threading.get_ident(), next_node_number() - 1), call)
        return call

    def _maker_of(self, node: object) -> Call | None:
        """A pass runs what its own thread has made, as a checkpoint's recomputation is."""
        makers = (self._nodes.get((thread, node_number(node))) for thread, _ in self._passes[::-1])
        return next(filter(None, makers), None)

    def begin(self) -> None:
        self._open = None

    def end(self, types: str, gradient_types: str = "", *, is_move: bool = False) -> None:
        """The checker has typed the call that has just returned."""
        call, self._open = self._open, None
        if call is not None and call.stack is self._stack():
            call.types = types
            if gradient_types:
                self._reverse(call).types = gradient_types
            if is_move:
                self._moves.add(call)

    def run_backward(self, run: Callable[[], Any]) -> Any:
        self._passes.append((threading.get_ident(), self._stack()))
        try:
            return run()
        finally:
            self._passes.pop()

    def _reverse(self, forward: Call) -> Call:
        if forward not in self._reversed:
            self._reversed[forward] = Call(forward.stack, forward.module)
        return self._reversed[forward]

    def _stack(self) -> Stack:
        frames: list[FrameType] = []
        places: list[int] = []
        for frame in call_frames.stack():
            if frame.f_code is _COMMAND or len(frames) == _MOST_FRAMES:
                break
            if not is_library(frame) and frame.f_code.co_name not in _INTERCEPTORS:
                frames.append(frame)
                places += id(frame.f_code), frame.f_lasti
        key = tuple(places)
        if key not in self._stacks:
            self._codes += (each.f_code for each in frames)
            self._stacks[key] = tuple(
                Frame(each.f_code.co_filename, each.f_lineno or 0, each.f_code.co_name)
                for each in frames
            )
        return self._stacks[key]
