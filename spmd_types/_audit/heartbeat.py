"""A thread that tells the other ranks what this one is doing, and hears of failures."""

from __future__ import annotations

import threading
import time

import torch.distributed as dist

from .._core.diagnostics.errors import SpmdTypeError, error_for
from .._launch import watchdog
from .._launch.worker import Lockstep
from . import hangs
from .hangs import Failure
from .matching import Matcher, Slot
from .status import Status, locate, user_frames
from .store import AuditStore, decode, encode

_TICK_SECONDS = 0.2
_STORE_CALLS_A_SECOND = 4000
_STUCK_SECONDS = 10.0


class Heartbeat:
    def __init__(self, audit_store: AuditStore, thread: int) -> None:
        self.audit_store, self.matcher, self._thread = audit_store, Matcher(audit_store), thread
        self._failure: Failure | None = None
        self._is_raised = False
        self._ending: str | None = None
        self._has_failed = self._is_away = False
        self._tick = max(_TICK_SECONDS, 2 * audit_store.world_size / _STORE_CALLS_A_SECOND)
        self._next_look: dict[Slot, float] = {}
        self._publishing = threading.Lock()
        self._closed = threading.Event()
        self._publish()
        self._watcher = threading.Thread(target=self._watch, name="spmd_types.audit", daemon=True)
        self._watcher.start()

    def check(self) -> None:
        """Raise the job's failure, if this rank has heard of one."""
        if self._failure is not None:
            self._is_raised = True
            raise _error(self._failure)

    def listen(self) -> None:
        """Ask for the job's failure now, rather than at the next tick."""
        if self._failure is None and (found := self.audit_store.look("failure")):
            self._failure = Failure(decode(found[0]), found[1])

    def announce(self, failure: Failure) -> None:
        """The first failure announced by any rank becomes that of all."""
        try:
            found = self.audit_store.first("failure", [encode(failure.diagnostic), failure.is_echo])
            self._failure = Failure(decode(found[0]), found[1])
        except dist.DistError:
            self._failure = self._failure or failure

    def leave(self, ending: str, has_failed: bool) -> None:
        """Tell the others that this rank will come to no more calls."""
        self._ending, self._has_failed = ending, has_failed
        self._publish()

    def step_aside(self) -> None:
        """Tell the others that this rank's further calls are not matched."""
        self._is_away = True
        self._publish()

    def close(self) -> None:
        self._closed.set()
        self._watcher.join()
        Lockstep.is_broken |= any(map(self._is_unmatched, self.matcher.oldest_pending()))

    def _is_unmatched(self, slot: Slot) -> bool:
        try:
            return not self.matcher.refresh(slot)
        except dist.DistError:
            return True

    def _publish(self) -> Status:
        with self._publishing:
            stack = [str(locate(frame)) for frame in user_frames(self._thread)]
            block = self.audit_store.block
            status = Status(block, stack, self._ending, self._has_failed, self._is_away)
            self.matcher.fill(status)
            self.audit_store.publish(status)
        return status

    def _watch(self) -> None:
        while self._failure is None:
            if self._closed.wait(self._tick):
                return
            try:
                self._look_around()
            except dist.DistError as error:
                self._failure = self._failure or hangs.store_lost(error, None)
        # A wait in C++, such as DDP's, or for the device, never returns to raise anything.
        closed = self._closed.wait(_STUCK_SECONDS)
        if not (closed or self._is_raised) and self.matcher.oldest_pending():
            watchdog.give_up(_error(self._failure))

    def _look_around(self) -> None:
        status = self._publish()
        self.listen()
        now, slots = time.monotonic(), self.matcher.oldest_pending()
        self._next_look = {s: self._next_look.get(s, s.since + self._tick) for s in slots}
        for slot in slots:
            if self._failure or slot.is_refused or now < self._next_look[slot]:
                continue
            # Every waiting rank reads every other's status, so the looks grow rarer.
            pause = min((now - slot.since) / 4, max(1, len(slot.channel.ranks) / 32))
            self._next_look[slot] = now + pause
            if not self.matcher.refresh(slot):
                failure = hangs.hindrance(self.audit_store, slot, status)
                # Asked second, so that a rank which leaves in between is not taken for missing.
                if hangs.is_made_unaudited(self.audit_store, slot):
                    self.matcher.let_go(slot.channel)
                elif failure and not self.matcher.refresh(slot):
                    self.announce(failure)
        self.matcher.sweep()


def _error(failure: Failure) -> SpmdTypeError:
    error = error_for(failure.diagnostic)
    vars(error)[watchdog.ECHO] = failure.is_echo
    return error
