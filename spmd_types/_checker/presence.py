"""What one block puts in place: its patches and its observers."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from .._runtime.scope import Scope
from .._torch.patching import while_checking
from .events import Observer
from .loader import load_integrations
from .memory.owners import drop_debts
from .mode import unchecked
from .modules import module_events_for
from .verdict import doubts
from .verdict.updates import account_unstepped


class Presence:
    """Under a schedule it is taken away between checked steps, and may start out that way."""

    def __init__(self, scope: Scope, observers: Sequence[Observer]) -> None:
        self.scope = scope
        self._observers, self._has_started = list(observers), False
        self._patches = contextlib.ExitStack()

    def patch(self) -> None:
        self._patches.enter_context(while_checking.applied())
        self._patches.enter_context(module_events_for(self._observers))
        load_integrations()

    def close(self) -> None:
        self._patches.close()

    def start(self) -> None:
        self._has_started = True
        self.tell("on_enter")

    def tell(self, event: str, *arguments: object) -> None:
        with unchecked(self.scope.as_present()):
            for observer in self._observers if self._has_started else ():
                getattr(observer, event)(*arguments)

    def leave(self) -> list[Observer]:
        """Returns the observers that have ended, since they follow only the first steps."""
        ended = [each for each in self._observers if not each.follows_later_steps]
        self._observers = [each for each in self._observers if each.follows_later_steps]
        with unchecked(self.scope):
            account_unstepped(self.scope, doubts.NO_CHECKED_STEP)
            drop_debts(self.scope)
            for observer in ended:
                observer.on_exit(None)
        self.tell("on_leave")
        self.close()
        return ended

    def come_back(self) -> None:
        self.patch()
        if self._has_started:
            self.tell("on_return")
        else:
            self.start()
