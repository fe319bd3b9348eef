"""Following a script's progress, and ending it once it has trained for long enough."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Final

import torch
from torch.optim import Optimizer

from .._checker.events import Observer
from .._checker.session import session_of
from .._core.diagnostics.diagnostic import Diagnostic
from .._core.diagnostics.findings import UnverifiedKind
from .._runtime.scope import Session, current_scope, unverified
from .._torch.patching import for_good
from .records import RankResult

# How many times its steps one optimizer may make while another lags, as a critic does.
_PATIENCE: Final = 16


class StopScript(BaseException):
    """Ends the script early, as a success. `except Exception` does not catch it."""


class EndlessLoop(BaseException):
    """Ends the script as a failure. A loop that tries again does not catch it."""


class Steps(Observer):
    """Stops when every optimizer has made `limit` steps, or some seem to make none."""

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
        self._show(f"step {min(self.done + 1, self._limit)} of {self._limit}: {phase}")

    def wants(self, event: str) -> bool:
        is_known = self.saw_types and event in ("on_declare", "before_move")
        return not is_known and super().wants(event)

    def on_declare(self, tensor: torch.Tensor, before: Any) -> None:
        self.saw_types = True
        session_of(current_scope()).ask_again()

    def before_move(self, move: Any, x: torch.Tensor) -> None:
        self.on_declare(x, None)

    def on_finding(self, diagnostic: Diagnostic) -> None:
        # A block that collects or raises hands its findings to the script. Nobody gets a warning.
        session = session_of(current_scope())
        if session.on_error == "warn" and self._outermost is not None:
            self._outermost.findings._add(diagnostic)

    def before_backward(self, roots: Sequence[Any]) -> None:
        self._at("backward")

    def before_step(self, optimizer: Optimizer) -> None:
        count = self._counts.get(optimizer, 0)
        if count >= self._limit:
            late = self._late_optimizers()
            if not late or count >= _PATIENCE * self._limit:
                for each in late:
                    made = f"{self._counts[each]} of {self._limit} steps"
                    unverified(
                        f"an optimizer, {type(each).__name__}, made only {made}",
                        UnverifiedKind.STAND_IN,
                    )
                self._stop()
        self._at("optimizer")

    def _late_optimizers(self) -> list[Optimizer]:
        """One that has not stepped, and only shares the others' parameters, is a leftover."""
        counts = dict(self._counts)
        done = [each for each, count in counts.items() if count >= self._limit]
        updated = {id(parameter) for each in done for parameter in _trained_by(each)}
        return [
            each
            for each, count in counts.items()
            if count < self._limit
            and (count or any(id(parameter) not in updated for parameter in _trained_by(each)))
        ]

    def after_step(self, optimizer: Optimizer) -> None:
        self._counts[optimizer] = self._counts.get(optimizer, 0) + 1
        self.done = max(self.done, self._counts[optimizer])
        if min(self._counts.values()) >= self._limit:
            self._stop()
        self._at("forward")

    def on_exit(self, error: BaseException | None) -> None:
        axes = session_of(current_scope()).reduced_axes
        self.saw_wrapper = any(axis.size() > 1 for axis in axes)

    def _stop(self) -> None:
        self.has_stopped = True
        raise StopScript


def _trained_by(optimizer: Optimizer) -> list[torch.Tensor]:
    groups = getattr(optimizer, "param_groups", ())
    return [each for group in groups for each in group["params"] if each.requires_grad]
