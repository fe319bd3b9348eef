"""Watching what is first done with the result of each update."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Final, NamedTuple

import torch
from torch import Tensor

from ..._core.distributed_calls import Kind
from ..._torch.c10d import ParsedCall
from ..._torch.frames import own_code_location
from ..tape import Aftermath, Fate, Held
from .kernels import COPIES, Traits
from .writer import TapeWriter, has_values

_MEASURING: Final = ("norm", "linalg_vector_norm", "sum", "mean", "std", "var", "max", "min")
"""A log reads a weight with these, and keeps nothing from which it could be made again."""


class _Watched(NamedTuple):
    held: Held
    tensor: Tensor
    span: range
    entry: Aftermath

    @property
    def is_being_updated(self) -> bool:
        """An update by hand always is, as it has no end of its own."""
        return self.held.after is None


class AftermathWatch:
    def __init__(self, writer: TapeWriter) -> None:
        self._writer = writer
        self._entries: dict[int, Aftermath] = {}
        self._in_storage: dict[int, dict[int, _Watched]] = {}

    def watch(self, held: Held, tensor: Tensor) -> None:
        if held.weight in self._entries:
            self._writer.add(self._entries[held.weight])
        entry = self._entries[held.weight] = Aftermath(held.weight)
        watched = _Watched(held, tensor, range(held.region.offset, held.region.end), entry)
        self._in_storage.setdefault(held.region.storage, {})[held.weight] = watched

    def finish(self) -> None:
        for entry in self._entries.values():
            self._writer.add(entry)
        self._entries, self._in_storage = {}, {}

    def before_op(self, traits: Traits, named: Mapping[str, Any], read: Sequence[Tensor]) -> None:
        if not self._in_storage:
            return
        written = traits.written(named)
        addresses = set(map(id, written))
        inputs = (each for each in read if id(each) not in addresses)
        self._read(x for x in inputs if traits.family not in _MEASURING or x.numel() == 1)
        if traits.name in COPIES:
            self._overwrite(written)
            return
        for each in self._touched(written):
            if each.is_being_updated:
                each.entry.fate, each.entry.result = Fate.UNTOUCHED, None
            else:
                self._settle(each, Fate.EDITED)

    def before_collective(self, call: ParsedCall) -> None:
        if call.kind is not Kind.BROADCAST or call.root == call.group.rank():
            self._read(call.inputs)
        self._overwrite(call.outputs)

    def _read(self, tensors: Iterable[Tensor]) -> None:
        for each in self._touched(tensors):
            self._settle(each, Fate.READ)

    def _overwrite(self, tensors: Iterable[Tensor]) -> None:
        for each in self._touched(tensors):
            is_untouched = each.entry.fate is Fate.UNTOUCHED
            if each.is_being_updated and is_untouched and has_values(each.tensor):
                result = self._writer.values.keep(each.tensor, digest_only=True)
                if result == each.held.value:  # This write may be the update.
                    continue
                each.entry.result = result
            self._settle(each, Fate.OVERWRITTEN)

    def _settle(self, watched: _Watched, fate: Fate) -> None:
        if watched.entry.fate is Fate.UNTOUCHED:
            watched.entry.fate = fate
        if fate is Fate.OVERWRITTEN and watched.entry.site is None:
            watched.entry.site = own_code_location()
        if not watched.is_being_updated:
            self._in_storage[watched.held.region.storage].pop(watched.held.weight, None)

    def _touched(self, tensors: Iterable[Tensor]) -> Iterator[_Watched]:
        for tensor in tensors:
            if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_neg():
                continue
            if watched := self._in_storage.get(self._writer.notes(tensor).number):
                region = self._writer.region(tensor)
                start, end = region.offset, region.end
                yield from [
                    x for x in watched.values() if start < x.span.stop and x.span.start < end
                ]
