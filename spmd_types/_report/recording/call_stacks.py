"""Which call of the program a kernel belongs to. In backward, that is the forward call."""

from __future__ import annotations

from types import CodeType, FrameType
from typing import Final

from ..._core.diagnostics.locations import is_library
from ..._script.run import run_script
from ..._torch.frames import frame_at
from ..._torch.private import next_node_number, running_node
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
        self._nodes: dict[int, Call] = {}
        """The call that made each autograd node, by the node's sequence number."""
        self._reversed: dict[Call, Call] = {}
        self._moves: set[Call] = set()
        self._starts_backward: Stack = ()

    def current(self, module: Module | None, *, is_collective: bool = False) -> Call:
        stack, node = self._stack(), running_node()
        forward = None if node is None or module else self._nodes.get(node._sequence_nr())
        if forward is not None:
            module = forward.module
            if not stack or stack is self._starts_backward:
                is_hooks = is_collective and forward not in self._moves  # It has other types.
                return Call(forward.stack, module) if is_hooks else self._reverse(forward)
        call = self._open
        if call is None or call.stack is not stack or call.module is not module:
            call = self._open = Call(stack, module)
        # Autograd makes an op's node before the op is dispatched.
        self._nodes.setdefault(next_node_number() - 1, call)
        return call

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

    def backward_starts(self) -> None:
        self._starts_backward = self._stack()

    def _reverse(self, forward: Call) -> Call:
        if forward not in self._reversed:
            self._reversed[forward] = Call(forward.stack, forward.module)
        return self._reversed[forward]

    def _stack(self) -> Stack:
        frames: list[FrameType] = []
        places: list[int] = []
        frame: FrameType | None = frame_at(2)
        while frame is not None and frame.f_code is not _COMMAND and len(frames) < _MOST_FRAMES:
            if not is_library(frame) and frame.f_code.co_name not in _INTERCEPTORS:
                frames.append(frame)
                places += id(frame.f_code), frame.f_lasti
            frame = frame.f_back
        key = tuple(places)
        if key not in self._stacks:
            self._codes += (each.f_code for each in frames)
            self._stacks[key] = tuple(
                Frame(each.f_code.co_filename, each.f_lineno or 0, each.f_code.co_name)
                for each in frames
            )
        return self._stacks[key]
