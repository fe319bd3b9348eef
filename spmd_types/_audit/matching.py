"""Matching each collective across its group, before it is issued.

The first rank to come to a call says what it is. A later one that disagrees does not issue its
own, so two calls that differ never meet. No rank needs the others' word to go ahead, and so a rank
waits here only where the job itself would.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .._compare.call_signatures import CallSignature
from .._core.diagnostics.locations import Location
from .._launch.polling import poll
from .status import Status, line_of
from .store import AuditStore

# One counter holds the number of arrivals in its low bits, and their balance above.
_COUNT_BITS = 24
_MOST_CALLS_IN_A_STATUS = 32
_FOREVER = 1 << 62


@dataclass(eq=False)
class Channel:
    """A sequence of calls that some ranks make together."""

    name: str
    ranks: Sequence[int]
    label: str
    """Such as "over `tp`"."""
    axis: str | None = None
    is_transfer: bool = False
    arrivals: int = 0
    complete: int = 0
    """How many calls every rank is known to have come to."""
    pending: list[Slot] = field(default_factory=list)
    strayed: list[Any] | None = None


@dataclass(eq=False)
class Slot:
    """This rank's part in one call."""

    channel: Channel
    number: int
    text: str
    location: Location | None
    since: float = field(default_factory=time.monotonic)
    is_refused: bool = False

    @property
    def key(self) -> str:
        return f"{self.channel.name}/{self.number}"

    @property
    def is_complete(self) -> bool:
        return self.number <= self.channel.complete

    def shown(self) -> dict[str, Any]:
        return {"text": self.text, "location": self.location and dataclasses.asdict(self.location)}


class Mismatch(Exception):
    """`slot` is not what another rank came to. `calls` has the ones known so far."""

    def __init__(self, slot: Slot, calls: dict[int, dict[str, Any]]) -> None:
        self.slot, self.calls = slot, calls


class Matcher:
    def __init__(self, audit_store: AuditStore) -> None:
        self.audit_store = audit_store
        self.channels: dict[object, Channel] = {}
        self.waiting: Slot | None = None
        self.has_let_go = False
        self._spent: list[str] = []
        self._lock = threading.Lock()

    def arrive(
        self,
        channel: Channel,
        call: CallSignature,
        types: Mapping[str, str],
        location: Location | None,
        same_line_expected: bool,
    ) -> Slot:
        """Raises `Mismatch` if the call must not be issued. Ranks may leave out any of `types`."""
        audit_store = self.audit_store
        with self._lock:
            channel.arrivals += 1
            slot = Slot(channel, channel.arrivals, f"{call.text} {channel.label}", location)
            channel.pending.append(slot)
        digest = hashlib.blake2b(call.key.encode(), digest_size=12).hexdigest()
        mine = {"rank": audit_store.rank, "signature": digest, "types": types, **slot.shown()}
        first = audit_store.first(slot.key, mine)
        if types and not first["types"] and first["signature"] == digest:
            first = audit_store.first(f"{slot.key}/typed", mine)
        clash = any(first["types"].get(name, typ) != typ for name, typ in types.items())
        if clash or first["signature"] != digest:
            slot.is_refused = True
            raise Mismatch(slot, {first["rank"]: first, audit_store.rank: mine})
        if same_line_expected and not channel.strayed and first["location"] and location:
            theirs = Location(**first["location"])
            if line_of(theirs) != line_of(location):
                channel.strayed = [slot.number, {first["rank"]: first, audit_store.rank: mine}]
        total = audit_store.store.add(f"{slot.key}/count", 1 + (call.balance << _COUNT_BITS))
        balance, count = divmod(total, 1 << _COUNT_BITS)
        if count == len(channel.ranks):
            if balance:
                slot.is_refused = True
                raise Mismatch(slot, {audit_store.rank: mine})
            self._complete(slot)
        return slot

    def _complete(self, slot: Slot) -> None:
        """The other ranks are waiting, so this asks for as few answers from the store as it can."""
        channel, key = slot.channel, f"{slot.channel.name}/complete"
        if channel.is_transfer:  # It may have been given up.
            self._note_complete(channel, self.audit_store.store.add(key, 1))
        else:
            self.audit_store.store.set(key, str(slot.number))
            self._note_complete(channel, slot.number)
        self._spent.append(slot.key)

    def sweep(self) -> None:
        """Delete the keys of the calls that this rank came to last."""
        for _ in range(len(self._spent)):
            with contextlib.suppress(IndexError):  # Another thread is sweeping too.
                key = self._spent.pop()
                self.audit_store.delete(key, f"{key}/count", f"{key}/typed")

    def give_up(self, channel: Channel) -> None:
        """Stop matching on `channel`, on every rank of it."""
        if channel.complete < _FOREVER:
            complete = self.audit_store.store.add(f"{channel.name}/complete", _FOREVER)
            self._note_complete(channel, complete)

    def let_go(self, channel: Channel) -> None:
        """Stop matching on `channel`, on this rank alone."""
        self.has_let_go = True
        self._note_complete(channel, _FOREVER)

    def is_given_up(self, channel: Channel) -> bool:
        return channel.complete >= _FOREVER

    def refresh(self, slot: Slot) -> bool:
        """Whether every rank has come to the call by now."""
        if not slot.is_complete:
            self._note_complete(
                slot.channel, self.audit_store.count(f"{slot.channel.name}/complete")
            )
        return slot.is_complete

    def _note_complete(self, channel: Channel, complete: int) -> None:
        with self._lock:
            channel.complete = max(channel.complete, complete)
            channel.pending = [slot for slot in channel.pending if not slot.is_complete]

    def wait(self, slot: Slot, check: Callable[[], None]) -> None:
        """Until every rank has come to the call, or `check` raises."""

        def is_ready() -> bool:
            check()
            return self.refresh(slot)

        self.waiting = slot
        try:
            poll(is_ready, math.inf)
        finally:
            self.waiting = None

    def oldest_pending(self) -> list[Slot]:
        with self._lock:
            return [each.pending[0] for each in list(self.channels.values()) if each.pending]

    def fill(self, status: Status) -> None:
        with self._lock:
            if slot := self.waiting:
                place = {"channel": slot.channel.name, "number": slot.number}
                status.waiting = {**slot.shown(), **place, "ranks": list(slot.channel.ranks)}
            for channel in list(self.channels.values()):
                given_up = self.is_given_up(channel)
                status.arrivals[channel.name] = _FOREVER if given_up else channel.arrivals
                for slot in channel.pending[:_MOST_CALLS_IN_A_STATUS]:
                    status.calls[slot.key] = slot.shown()
                if channel.strayed:
                    status.strayed[channel.name] = channel.strayed

    def close(self) -> None:
        self.sweep()
        for channel in self.channels.values():
            if not self.is_given_up(channel):
                self.audit_store.release(
                    channel.name, len(channel.ranks), f"{channel.name}/complete"
                )
