"""The lives of storages. Views share their base's, and so are counted once."""

from __future__ import annotations

import weakref
from collections.abc import Sized

from torch import Tensor, UntypedStorage

from ..records import Allocation, Call, Change, Use
from .values import local_part


def storage_of(tensor: Tensor) -> UntypedStorage | None:
    try:
        return tensor.untyped_storage()
    except RuntimeError:  # A sparse tensor has none.
        return None


class Allocations:
    def __init__(self, events: Sized) -> None:
        self._events = events
        self._inherited: list[Change] = []
        self._changes: list[Change] = []
        self._live: dict[int, tuple[Allocation, weakref.ref[UntypedStorage]]] = {}

    def of(self, tensor: Tensor) -> Allocation | None:
        found = self._live.get(id(storage_of(local_part(tensor))))
        return None if found is None else found[0]

    def see(self, storage: UntypedStorage, call: Call, use: Use, *, is_old: bool = False) -> bool:
        """Whether `storage` or its size is news. An old one was made before recording began."""
        key, nbytes = id(storage), storage.nbytes()
        if (known := self._live.get(key)) is not None:
            if known[0].nbytes == nbytes:
                return False
            self._free(key)
            use, is_old = known[0].use if known[0].use is Use.PARAMETER else use, False
        allocation = Allocation(nbytes, storage.device.type, call, use)
        # The Python object lives as long as the storage. A weak reference to a tensor would not
        # do, and would make `swap_tensors` fail.
        self._live[key] = allocation, weakref.ref(storage, lambda _: self._free(key))
        if is_old:
            self._inherited.append(Change(0, allocation, False))
        else:
            self._changes.append(Change(len(self._events), allocation, False))
        return True

    def _free(self, key: int) -> None:
        if (known := self._live.pop(key, None)) is not None:
            self._changes.append(Change(len(self._events), known[0], True))

    def mark(self, tensor: object, use: Use) -> None:
        if isinstance(tensor, Tensor) and (allocation := self.of(tensor)):
            allocation.use = use

    def stop(self) -> None:
        self._live.clear()

    def changes_on(self, device: str) -> list[Change]:
        changes = (*self._inherited, *self._changes)
        return [c for c in changes if c.allocation.device == device and c.allocation.nbytes]
