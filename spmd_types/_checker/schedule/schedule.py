"""Which steps are checked, and taking the checker away for the others."""

from __future__ import annotations

import contextlib
import gc
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer

from ..._runtime.scope import Scope, thread
from ..._torch.patching import sparing_the_programs_patches
from ..._torch.private import in_backward, next_node_number
from ..._torch.streams import is_capturing
from ..autograd.gradients import unreduced
from ..memory.owners import has_debts
from ..mode import lift_mode, restore_mode
from ..presence import Presence
from ..session import CheckingSession, session_of
from ..verdict.gaps import unseen
from ..verdict.trails import known_trail
from .boundaries import around_backward, around_updates, is_between_calls
from .counting import OptimizerSteps, StepsByHand, parameters_of
from .forgetting import forget_all_but_parameters, live_objects


@dataclass(frozen=True)
class Timetable:
    """Steps count from 1. With neither `first` nor `every`, all are checked."""

    first: int | None = None
    every: int | None = None
    last: int | None = None
    """`stop` is called just before the update that follows this step."""
    stop: Callable[[], object] = lambda: None

    @property
    def skips(self) -> bool:
        return self.first is not None or self.every is not None

    def checks(self, step: int) -> bool:
        is_periodic = self.every is not None and step % self.every == 0
        return not self.skips or step <= (self.first or 1) or is_periodic


class Schedule:
    """One thread's way through a timetable. It outlasts a block that is entered for each step."""

    def __init__(self, timetable: Timetable) -> None:
        self.timetable = timetable
        self.is_away = False
        self.has_returned = False
        self.is_in_update = self.is_in_pass = False
        self.are_ranks_in_step = True
        """False once the audit has found that they do not come back together."""
        self.made_while_away = range(0)
        """The numbers of the autograd nodes from the last absence."""
        self._blocks: list[Presence] = []
        self._optimizers, self._by_hand = OptimizerSteps(), StepsByHand()
        self._has_optimizer = self._steps_outside_backward = False
        self._is_lingering = False
        """Whether observers have yet to hear `after_leaving`."""
        self._left_after, self._left_at_node = 0, 0
        self._modes_beneath: list[Any] = []
        self._thread, self._listening = threading.get_ident(), contextlib.ExitStack()

    @property
    def done(self) -> int:
        return (self._optimizers if self._has_optimizer else self._by_hand).done

    @property
    def may_return(self) -> bool:
        return self.timetable.every is not None

    @contextlib.contextmanager
    def covering(self, block: Presence) -> Iterator[None]:
        is_outermost = not self._blocks
        self._blocks.append(block)
        if is_outermost:
            self._listen()
            if self.is_away:
                self._modes_beneath = lift_mode()
        try:
            yield
        finally:
            self._blocks.remove(block)
            if is_outermost:
                self._is_lingering = False
                self._listening.close()
                lift_mode()

    @property
    def _must_listen(self) -> bool:
        """Once nothing more is to happen, not even a hook is left."""
        is_last_ahead = self.timetable.last is not None
        return not self.is_away or self._is_lingering or self.may_return or is_last_ahead

    def _listen(self) -> None:
        self._listening.close()
        if self._must_listen:
            self._listening.enter_context(around_updates.applied())
            if not (self.is_away and self._steps_outside_backward):
                self._listening.enter_context(around_backward.applied())

    def before_update(self, optimizer: Any) -> None:
        if not self._has_optimizer and (self.timetable.last == 1 or not self.timetable.checks(2)):
            self._optimizers.expect([optimizer, *_optimizers_beside(optimizer)])
        self._has_optimizer = True
        self._steps_outside_backward |= not in_backward()
        step = self._optimizers.begin(optimizer)
        if self._steps_outside_backward:
            self._finish_leaving()
            self._stop_before(step)
        self._note_checked(step)

    def after_update(self) -> None:
        self._optimizers.end()
        if self._steps_outside_backward:
            self._move()

    def before_pass(self) -> None:
        if not self._has_optimizer:
            is_first = self._by_hand.passes_in_step is None
            self._by_hand.begin_pass(is_first and self._has_updated_by_hand())
            if is_first and self._by_hand.done:
                self._note_checked(1)

    def after_pass(self) -> None:
        """For updates by hand or inside backward, and for a step whose gather came after it."""
        if not (self._steps_outside_backward and self.is_away):
            self._move(is_after_pass=True)
        if not self._steps_outside_backward:
            self._finish_leaving()
            self._stop_before(self.done + 1)
        if not self._has_optimizer and self._by_hand.is_update_next:
            self._note_checked(self.done + 1)

    def _has_updated_by_hand(self) -> bool:
        ledger = self._sessions()[0].ledger
        if not ledger.has_updated:
            return False
        held = (each for optimizer in live_objects(Optimizer) for each in parameters_of(optimizer))
        trails = filter(None, map(known_trail, held))
        return not any(trail.seen and trail.seen[0] is ledger.token for trail in trails)

    def _stop_before(self, step: int) -> None:
        if self.timetable.last is not None and step > self.timetable.last:
            self.timetable.stop()

    def _note_checked(self, step: int) -> None:
        if not self.is_away and self.timetable.skips and step > self._left_after:
            for session in self._sessions():
                session.findings._add_checked_step(step)

    def _sessions(self) -> list[CheckingSession]:
        return [session_of(block.scope.as_present()) for block in self._blocks]

    def _is_due(self) -> bool:
        """Whether to leave, or to come back."""
        upcoming = self.done + 1 + (not self._has_optimizer and self._by_hand.is_update_next)
        every = self.timetable.every
        if not self.is_away:
            is_wanted = any(map(self.timetable.checks, {self.done + 1, upcoming}))
            return not is_wanted and self.done > self._left_after
        # A step may be seen to have ended only once the next has too.
        return every is not None and upcoming // every > self._left_after // every

    def _move(self, is_after_pass: bool = False) -> None:
        """Leave or come back, if it is time and nothing is under way."""
        if threading.get_ident() != self._thread:
            return
        if not self._is_due():
            if self.is_away and not self._must_listen:
                with sparing_the_programs_patches():
                    self._listen()
        elif is_between_calls() and not is_capturing():
            with sparing_the_programs_patches():
                if self.is_away:
                    self._come_back()
                elif is_after_pass or not any(has_debts(block.scope) for block in self._blocks):
                    self._leave()

    def _scopes(self) -> list[Scope]:
        """Those of the blocks that are open, as `set_current_mesh` around the loop may be."""
        sessions = ((each, each.session or each.absent) for each in thread.entered)
        return [each for each, session in sessions if getattr(session, "schedule", None) is self]

    def _leave(self) -> None:
        self._listening.close()
        self._modes_beneath = lift_mode()
        self.is_away = self._is_lingering = True
        self._left_after, self._left_at_node = self.done, next_node_number()
        unreduced.clear()  # Or collectives would be watched for them.
        ended = [observer for block in reversed(self._blocks) for observer in block.leave()]
        for scope in self._scopes():
            session_of(scope.as_present()).drop_observers(ended)
            scope.leave()
        unseen.begin()
        self._listen()

    def _finish_leaving(self) -> None:
        if self._is_lingering and not is_capturing():
            self._is_lingering = False
            for block in self._blocks:
                block.tell("after_leaving")

    def _come_back(self) -> None:
        self._finish_leaving()
        self._listening.close()
        forget_all_but_parameters()
        self.is_away, self.has_returned = False, True
        self._left_after = self.done + (not self._has_optimizer)
        self.made_while_away = range(self._left_at_node, next_node_number())
        for session in self._sessions():
            session.start_afresh()
        for scope in self._scopes():
            scope.come_back()
        if not thread.entered[-1].paused:
            unseen.end()
        for block in self._blocks:
            block.come_back()
        restore_mode(self._modes_beneath)
        self._listen()


def _optimizers_beside(optimizer: Any) -> list[Optimizer]:
    """Those that train other parameters, and so may have an update in the same step."""
    own = set(map(id, parameters_of(optimizer)))

    def others() -> list[Optimizer]:
        held = ((each, parameters_of(each)) for each in live_objects(Optimizer))
        return [each for each, theirs in held if theirs and own.isdisjoint(map(id, theirs))]

    if not others():
        return []
    gc.collect()  # What is garbage may differ between ranks.
    return others()
