"""The lives of storages. Views share their base's, and so are counted once."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator, Sized
from typing import Final

from torch import Tensor, UntypedStorage

from ..records import Allocation, Call, Change, Use
from .tensors import local_part

_BEFORE_RECORDING: Final = Call((), None)


def _storage_of(tensor: Tensor) -> UntypedStorage | None:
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
        found = self._live.get(id(_storage_of(local_part(tensor))))
        return None if found is None else found[0]

    def news_among(self, tensors: Iterable[Tensor]) -> Iterator[UntypedStorage]:
        """The storages that are not known, or have changed their size."""
        for tensor in tensors:
            if (storage := _storage_of(tensor)) is not None:
                known = self._live.get(id(storage))
                if known is None or known[0].nbytes != storage.nbytes():
                    yield storage

    def add(self, storage: UntypedStorage, call: Call, use: Use) -> None:
        known = self._live.get(id(storage))
        if known is not None and known[0].use is Use.PARAMETER:
            use = Use.PARAMETER
        self._changes.append(Change(len(self._events), self._follow(storage, call, use), False))

    def inherit(self, storage: UntypedStorage) -> Allocation:
        """It was made before recording began."""
        allocation = self._follow(storage, _BEFORE_RECORDING, Use.OTHER)
        self._inherited.append(Change(0, allocation, False))
        return allocation

    def _follow(self, storage: UntypedStorage, call: Call, use: Use) -> Allocation:
        key, allocation = id(storage), Allocation(storage.nbytes(), storage.device.type, call, use)
        self._free(key)
        # The Python object lives as long as the storage. A weak reference to a tensor would not
        # do, and would make `swap_tensors` fail.
        self._live[key] = allocation, weakref.ref(storage, lambda _: self._free(key))
        return allocation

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
