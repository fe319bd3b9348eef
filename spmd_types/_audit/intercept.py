"""Seeing every collective of the job, and every wait for one.

The dispatcher is the one place that they all pass: those of DDP's reducer, FSDP and DTensor, and
those made while checking is paused.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from .._compare.call_signatures import signature_of
from .._core.distributed_calls import POINT_TO_POINT, SYMMETRIC, Api, Kind, spellings_in
from .._core.mesh_axis import axis_name
from .._launch.failures import format_ranks
from .._torch.c10d import ParsedCall, parse_call
from .._torch.patching import Patches
from .._torch.private import DisableTorchFunction, DispatchKey, storage_id
from .._torch.streams import is_capturing
from . import hangs
from .heartbeat import Heartbeat
from .matching import Channel, Mismatch, Slot
from .status import locate, user_frames

_KEY = DispatchKey.BackendSelect


class Intent(NamedTuple):
    """What the checker knows of the collective that is about to be issued."""

    types: Mapping[str, str]
    text: str


@dataclass
class _Flight:
    """An asynchronous call that has not been waited for."""

    work: Any
    slot: Slot | None
    storages: set[int]
    is_captured: bool

    def has_landed(self) -> bool:
        """NCCL's event can be queried neither during a capture, nor if one recorded it."""
        if is_capturing() or not (self.slot is None or self.slot.is_complete):
            return False
        return self.is_captured or bool(self.work.is_completed())


class _NextCollective(threading.local):
    intent: Intent | None = None


class Traffic:
    """`heartbeat()` is None while there are no ranks to talk to."""

    def __init__(
        self,
        heartbeat: Callable[[], Heartbeat | None],
        on_write: Callable[[torch.Tensor], None],
        on_call: Callable[[Channel], None],
        unverified: Callable[[str], None],
        matches_transfers: bool,
    ) -> None:
        self._matches_transfers = matches_transfers
        self._heartbeat, self._on_write, self._on_call = heartbeat, on_write, on_call
        self._unverified = unverified
        self._owner = threading.get_ident()
        self._flights: dict[int, _Flight] = {}
        self.thread = _NextCollective()

    def is_in_flight(self, tensor: torch.Tensor) -> bool:
        flights = [each for each in list(self._flights.values()) if not each.is_captured]
        return any(_storage(tensor) in each.storages for each in flights)

    def is_the_jobs_thread(self) -> bool:
        """Autograd's threads are. One that saves a checkpoint keeps no step with the block."""
        if threading.get_ident() == self._owner:
            return True
        return isinstance(threading.current_thread(), threading._DummyThread)

    @contextlib.contextmanager
    def intercepted(self) -> Iterator[None]:
        c10d = torch.library.Library("c10d", "IMPL")
        functional = torch.library.Library("_c10d_functional", "IMPL")
        wait = vars(dist.Work)["wait"]

        def wait_for_ranks_first(work: Any, *args: Any, **kwargs: Any) -> Any:
            if not args and not kwargs:  # A timeout of the job's own is left to it.
                self._land(id(work))
            result = wait.__get__(work)(*args, **kwargs)
            self._flights.pop(id(work), None)
            return result

        try:
            for name in (each.name for each in spellings_in(Api.C10D)):
                if hasattr(torch.ops.c10d, name):
                    op = getattr(torch.ops.c10d, name).default
                    kernel = functools.partial(self._issue, op)
                    c10d.impl(name, kernel, _KEY.name, with_keyset=True)
            functional.impl("wait_tensor", self._wait_tensor, _KEY.name, with_keyset=True)
            patches = Patches()
            patches.define(dist.Work, "wait", lambda _: wait_for_ranks_first)
            with patches.applied():
                yield
        finally:
            c10d._destroy()
            functional._destroy()
            self._flights.clear()

    def _issue(self, op: Any, keys: Any, *args: Any) -> Any:
        heartbeat = self._heartbeat() if self.is_the_jobs_thread() else None
        call = None if heartbeat is None else parse_call(op, args, {})
        if heartbeat is None or call is None:
            return op.redispatch(keys.remove(_KEY), *args)
        is_async = call.arguments.get("async_op", True)
        with DisableTorchFunction():
            slot = self._match(heartbeat, call)
            if slot is not None and not is_async:
                heartbeat.matcher.wait(slot, heartbeat.check)
            for tensor in call.outputs:
                self._on_write(tensor)
        result = op.redispatch(keys.remove(_KEY), *args)
        for key, each in list(self._flights.items()):
            if each.has_landed():
                self._flights.pop(key, None)
        if is_async:
            # While we hold it, the job is given this same Python object.
            work = dist.Work.unbox(result[-1] if isinstance(result, tuple) else result)
            if work is not None:
                storages = set(map(_storage, call.outputs))
                self._flights[id(work)] = _Flight(work, slot, storages, is_capturing())
        return result

    def _match(self, heartbeat: Heartbeat, call: ParsedCall) -> Slot | None:
        heartbeat.check()
        intent, self.thread.intent = self.thread.intent, None
        if call.group.size() == 1:
            return None
        channel = _channel_of_group(heartbeat, call.group)
        if channel is None:
            self._unverified("a process group that torch.distributed does not list is not audited")
            return None
        if heartbeat.matcher.is_given_up(channel):
            return None
        signature = signature_of(call, channel.ranks)
        if call.kind in POINT_TO_POINT:
            channel = self._channel_of_transfer(heartbeat, channel, call)
            if channel is None:
                return None
        if intent is not None:
            signature = signature._replace(text=f"{signature.text} {intent.text}")
        frames = user_frames(self._owner)
        location = locate(frames[0]) if frames else None
        types = intent.types if intent else {}
        from_one_line = call.kind in SYMMETRIC and not call.row.coalesced
        try:
            slot = heartbeat.matcher.arrive(channel, signature, types, location, from_one_line)
        except Mismatch as found:
            heartbeat.announce(hangs.mismatch(heartbeat.audit_store, found))
        else:
            if call.kind not in POINT_TO_POINT:
                self._on_call(channel)
            return slot
        heartbeat.check()
        return None

    def _channel_of_transfer(
        self, heartbeat: Heartbeat, group: Channel, call: ParsedCall
    ) -> Channel | None:
        if not self._matches_transfers:  # The other half may have been made in an unchecked step.
            self._unverified("sends and recvs are matched only in the first checked steps")
            return None
        me, tag = heartbeat.audit_store.rank, call.tag

        def between(sender: int, receiver: int) -> Channel:
            name = f"{group.name}/{sender}>{receiver}#{tag}"
            label = f"from rank {sender} to rank {receiver}"
            channel = Channel(name, (sender, receiver), label, group.axis, is_transfer=True)
            return heartbeat.matcher.channels.setdefault(name, channel)

        if call.peer is None:
            for sender in group.ranks:
                heartbeat.matcher.give_up(between(sender, me))
            self._unverified("after a recv from any rank, the sends to this one are not matched")
            return None
        peer = group.ranks[call.peer]
        channel = between(me, peer) if call.kind is Kind.SEND else between(peer, me)
        return None if peer == me or heartbeat.matcher.is_given_up(channel) else channel

    def _wait_tensor(self, keys: Any, tensor: torch.Tensor) -> Any:
        storage = _storage(tensor)
        landing = [key for key, each in list(self._flights.items()) if storage in each.storages]
        for key in landing:
            self._land(key)
        wait_tensor = torch.ops._c10d_functional.wait_tensor.default
        result = wait_tensor.redispatch(keys.remove(_KEY), tensor)
        for key in landing:
            self._flights.pop(key, None)
        return result

    def _land(self, key: int) -> None:
        flight = self._flights.get(key)
        if (
            flight
            and flight.slot
            and self.is_the_jobs_thread()
            and (heartbeat := self._heartbeat())
        ):
            heartbeat.matcher.wait(flight.slot, heartbeat.check)


def _channel_of_group(heartbeat: Heartbeat, group: dist.ProcessGroup) -> Channel | None:
    channels = heartbeat.matcher.channels
    if group not in channels:
        try:
            ranks = dist.get_process_group_ranks(group)
        except KeyError:
            return None
        # A job that is started again in one block uses the same names again.
        name = f"{group.group_name}@{ranks[0]}+{len(ranks)}"
        while any(each.name == name for each in channels.values()):
            name += "'"
        axis = axis_name(ranks)
        label = f"over `{axis}`" if axis else f"over {format_ranks(ranks)}"
        channels[group] = Channel(name, ranks, label, axis)
    return channels[group]


def _storage(tensor: torch.Tensor) -> int:
    try:
        return int(storage_id(tensor))
    except RuntimeError:  # A sparse tensor has none.
        return id(tensor)
