"""Passing on what a rank has found so far, since its process may end at any moment."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final

from torch.optim import Optimizer

from .._checker.events import Observer
from .._checker.session import session_of
from .._core.diagnostics.diagnostic import Diagnostic
from .._core.diagnostics.findings import Findings
from .._runtime.scope import current_scope
from .._torch.patching import Original, Patches
from .records import RankResult

# After these steps, telling may take only this share of the time.
_FIRST_STEPS: Final = 3
_SHARE_OF_TIME: Final = 0.02


class Interims(Observer):
    """Tells of each new finding at once, and of the rest as the steps go by.

    An observer that has `result_so_far()` is asked for it. That must change nothing.
    """

    follows_later_steps = True

    def __init__(self, observers: Mapping[str, Any], tell: Callable[[RankResult], None]) -> None:
        self.until_exit = Patches()
        self._observers, self._listener = observers, tell
        self._findings = Findings()
        self._told: set[object] = set()
        self._steps, self._next_time = 0, 0.0
        self._process = os.getpid()

        @self.until_exit.wrap(os, "_exit")
        def tell_and_exit(original: Original, status: int) -> None:
            try:
                self._tell_all()
            finally:
                original(status)

    def on_enter(self) -> None:
        self._findings = session_of(current_scope()).findings

    def on_finding(self, diagnostic: Diagnostic) -> None:
        session, place = session_of(current_scope()), diagnostic.location
        key = diagnostic.code, diagnostic.axis, place and (place.file, place.line)
        # A block of the script's own that collects or raises may expect its findings.
        is_ours = session.findings is self._findings and session.on_error == "collect"
        if (is_ours or session.on_error == "warn") and key not in self._told:
            self._told.add(key)
            found = self._findings.diagnostics
            self._tell(found if diagnostic in found else [*found, diagnostic], {})

    def before_backward(self, roots: Sequence[Any]) -> None:
        self._tell_if_due()

    def after_step(self, optimizer: Optimizer) -> None:
        self._steps += 1
        if self._steps <= _FIRST_STEPS:
            self._next_time = 0.0
        self._tell_if_due()

    def on_leave(self) -> None:
        self._tell_all()

    def _tell_if_due(self) -> None:
        if (start := time.monotonic()) >= self._next_time:
            self._tell_all()
            self._next_time = start + (time.monotonic() - start) / _SHARE_OF_TIME

    def _tell_all(self) -> None:
        if os.getpid() == self._process:
            observed = {
                name: observer.result_so_far()
                for name, observer in self._observers.items()
                if hasattr(observer, "result_so_far")
            }
            self._tell(self._findings.diagnostics, observed)

    def _tell(self, diagnostics: Sequence[Diagnostic], observed: Mapping[str, Any]) -> None:
        if os.getpid() == self._process:
            summary = self._findings.summary
            self._listener(RankResult(tuple(diagnostics), summary, observed=observed))
