"""The audit's side channel: keys in the job's store, over a connection of their own.

Only `meet` waits for another rank, and no call touches a process group.
"""

from __future__ import annotations

import atexit
import dataclasses
import json
import os
import weakref
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from .._core.diagnostics.diagnostic import Diagnostic
from .._core.diagnostics.locations import Location
from .._launch.polling import poll
from .._launch.torchrun import attempt
from .._torch.private import PrefixStore, Store
from .status import Status

# Ranks with different versions of the protocol do not meet.
_PREFIX = "spmd_types.audit.2"
_SECONDS_TO_HEAR = 2.0

_connections: weakref.WeakKeyDictionary[Any, Store] = weakref.WeakKeyDictionary()
_last_stores: list[AuditStore] = []


class AuditStore:
    """What the ranks tell each other during one audited block."""

    def __init__(self, block: int, timeout: float) -> None:
        self.block, self.timeout = block, timeout
        self.rank, self.world_size = dist.get_rank(), dist.get_world_size()
        # On rank 0 this may be the server, which must outlive `destroy_process_group`.
        self._original = dist.distributed_c10d._get_default_store()
        world = dist.group.WORLD
        if world not in _connections:
            _connections[world] = self._original.clone()  # type: ignore[attr-defined]
        prefix = f"{_PREFIX}/{attempt()}"  # The store outlives ranks that torchrun restarts.
        self._statuses = PrefixStore(f"{prefix}/status", _connections[world])
        self.store = PrefixStore(f"{prefix}/{block}", _connections[world])
        _last_stores[:] = [self]

    def first(self, key: str, value: Any) -> Any:
        """Offer `value`, and get the one that was offered first."""
        return json.loads(self.store.compare_set(key, "", json.dumps(value)))

    def look(self, key: str) -> Any:
        """The value of a key that nobody deletes, or None."""
        return json.loads(self.store.get(key)) if self.store.check([key]) else None

    def count(self, key: str) -> int:
        return self.store.add(key, 0)

    def delete(self, *keys: str) -> None:
        for key in keys:
            self.store.delete_key(key)

    def release(self, name: str, users: int, *keys: str) -> None:
        """Have done with `keys`. The last of their users deletes them."""
        if self.store.add(f"{name}/released", 1) == users:
            self.delete(f"{name}/released", *keys)

    def meet(self, name: str, seconds: float) -> bool:
        """Whether every rank comes here in time. All that come get the same answer."""
        has_all = self.store.add(f"{name}/count", 1) == self.world_size
        if not has_all:
            poll(lambda: self.look(name) is not None, seconds)
        have_met = bool(self.first(name, has_all))
        self.release(name, self.world_size, name, f"{name}/count")
        return have_met

    def publish(self, status: Status) -> None:
        self._statuses.set(str(self.rank), json.dumps(vars(status)))

    def statuses(self, ranks: Sequence[int]) -> dict[int, Status]:
        """The last word from each of these ranks that has ever been audited."""
        if not self._statuses.check([str(rank) for rank in ranks]):
            ranks = [rank for rank in ranks if self._statuses.check([str(rank)])]
        found = self._statuses.multi_get([str(rank) for rank in ranks]) if ranks else []
        return {rank: Status(**json.loads(data)) for rank, data in zip(ranks, found, strict=True)}

    def serve_until_all_have_left(self) -> None:
        def all_have_left() -> bool:
            statuses = self.statuses(range(self.world_size)).values()
            return all(each.has_left(self.block) or each.is_gone() for each in statuses)

        def has_failed() -> bool:
            mine = self.statuses([self.rank])[self.rank]
            return mine.has_failed or self.look("failure") is not None

        poll(lambda: has_failed() or all_have_left(), self.timeout)
        poll(all_have_left, _SECONDS_TO_HEAR)


def encode(diagnostic: Diagnostic) -> dict[str, Any]:
    return dataclasses.asdict(diagnostic)


def decode(fields: dict[str, Any]) -> Diagnostic:
    where = fields["location"] and Location(**fields["location"])
    return dataclasses.replace(Diagnostic(**fields), location=where, notes=tuple(fields["notes"]))


@atexit.register
def _keep_serving() -> None:
    """Without an elastic agent, the store ends with rank 0, which may finish first."""
    hosted_elsewhere = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    for audit_store in _last_stores:
        if audit_store.rank == 0 and not hosted_elsewhere:
            try:
                audit_store.serve_until_all_have_left()
            except dist.DistError:
                return
    _last_stores.clear()


os.register_at_fork(after_in_child=_last_stores.clear)
