"""The typing hook that is running, and which tensors it has accounted for."""

from __future__ import annotations

import threading
from collections.abc import Collection

from ..scope import Phase


class HookRun:
    """One run of a Function's `spmd_typecheck`, as a context manager."""

    __slots__ = ("_outer", "caller", "covered", "inputs", "name")

    def __init__(self, name: str, inputs: Collection[int], caller: Phase) -> None:
        self.name = name
        self.inputs = inputs
        """The addresses of the Function's tensor arguments."""
        self.caller = caller
        """The kind of code that applied the Function."""
        self.covered: set[int] = set()

    def __enter__(self) -> HookRun:
        self._outer, running.hook = running.hook, self
        return self

    def __exit__(self, *exception: object) -> None:
        running.hook = self._outer


class _CurrentHook(threading.local):
    hook: HookRun | None = None


running = _CurrentHook()


def cover(value: object) -> None:
    if running.hook is not None:
        running.hook.covered.add(id(value))
