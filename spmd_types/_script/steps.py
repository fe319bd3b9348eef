"""Following a script's progress, and ending it once it has trained for long enough."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from .._checker.events import Observer
from .._checker.session import session_of
from .._core.diagnostics.diagnostic import Diagnostic
from .._runtime.scope import Session, current_scope
from .._torch.patching import for_good
from .records import RankResult


class StopScript(BaseException):
    """Ends the script early, as a success. `except Exception` does not catch it."""


class Steps(Observer):
    """Stops when every optimizer has made `limit` steps, or one would make more."""

    def __init__(self, limit: int, show: Callable[[str], None]) -> None:
        self.done = 0
        self.has_stopped = False
        self.saw_types = False
        """Whether the script stated a type. Constants alone do not count."""
        self.saw_wrapper = False
        """Whether DDP or FSDP ran, under which gradients are checked with no annotation."""
        self._limit, self._show = limit, show
        self._counts: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._outermost: Session | None = None

    def added_to(self, result: RankResult) -> RankResult:
        return dataclasses.replace(
            result,
            steps=self.done,
            stopped=self.has_stopped,
            saw_types=self.saw_types,
            saw_wrapper=self.saw_wrapper,
        )

    def on_enter(self) -> None:
        self._outermost = current_scope().session

        @for_good.wrap(Optimizer, "__init__")
        def make(original: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
            original(optimizer, *args, **kwargs)
            self._counts.setdefault(optimizer, 0)
            self._at("forward")

    def _at(self, phase: str) -> None:
        self._show(f"step {self.done + 1} of {self._limit}: {phase}")

    def on_declare(self, tensor: torch.Tensor, before: Any) -> None:
        self.saw_types = True

    def before_move(self, move: Any, x: torch.Tensor) -> None:
        self.saw_types = True

    def on_finding(self, diagnostic: Diagnostic) -> None:
        # A block that collects or raises hands its findings to the script. Nobody gets a warning.
        session = session_of(current_scope())
        if session.on_error == "warn" and self._outermost is not None:
            self._outermost.findings._add(diagnostic)

    def before_backward(self, roots: Sequence[Any]) -> None:
        self._at("backward")

    def before_step(self, optimizer: Optimizer) -> None:
        if self._counts.get(optimizer, 0) >= self._limit:
            self._stop()
        self._at("optimizer")

    def after_step(self, optimizer: Optimizer) -> None:
        self._counts[optimizer] = self._counts.get(optimizer, 0) + 1
        self.done = max(self.done, self._counts[optimizer])
        if min(self._counts.values()) >= self._limit:
            self._stop()
        if self.done < self._limit:
            self._at("forward")

    def on_exit(self, error: BaseException | None) -> None:
        axes = session_of(current_scope()).reduced_axes
        self.saw_wrapper = any(axis.size() > 1 for axis in axes)

    def _stop(self) -> None:
        self.has_stopped = True
        raise StopScript
