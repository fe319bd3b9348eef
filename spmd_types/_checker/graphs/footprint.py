"""The memory that a capture reads and writes, and so each replay of it too."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, Final, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from ..._core.regions import Write, WriteLog
from ..._core.tensor_type import EMPTY, UNKNOWN, TensorType
from ..._runtime import memory
from ..._runtime.tags import Origin, origin_of
from ..._torch.arguments import tensors_in
from ..._torch.c10d import parse_call
from ..._torch.dispatch import KernelMode
from ..._torch.private import has_storage, in_backward, storage_id
from ..autograd.gradients import gradient_of
from ..operands import read
from ..verdict.trails import local_part

_OVERWRITING: Final = frozenset({"zero_", "fill_", "copy_", "_foreach_zero_", "_foreach_copy_"})


class Snapshot(NamedTuple):
    """A tensor's type at one moment. It does not keep the tensor alive."""

    tensor: weakref.ref[Tensor]
    type: TensorType | None
    origin: Origin | None

    @staticmethod
    def of(tensor: Tensor) -> Snapshot:
        return Snapshot(weakref.ref(tensor), type_now(tensor), origin_of(tensor))


def type_now(tensor: Tensor) -> TensorType | None:
    is_outdated = memory.holds_gradient(tensor) and memory.written_unseen(tensor)
    return UNKNOWN if is_outdated else read(tensor)


class Footprint(KernelMode):
    """Parameters have no snapshots, since their types do not change."""

    def __init__(self) -> None:
        super().__init__()
        self.inputs: list[Snapshot] = []
        """What it reads of older memory, as it was found."""
        self.overwritten: list[Snapshot] = []
        """Older memory that it replaces unread, as it was found."""
        self.parameters: dict[int, Tensor] = {}
        self.trains = False
        """Whether it differentiates or updates a parameter."""
        self._met: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._made: set[int] = set()
        self._received: set[int] = set()
        self._writes: dict[int, WriteLog] = {}

    def is_new(self, tensor: Tensor) -> bool:
        return storage_id(tensor) in self._made

    def is_received(self, tensor: Tensor) -> bool:
        """Whether a collective writes to it."""
        return storage_id(tensor) in self._received

    def outputs(self) -> Iterator[Tensor]:
        """The tensors, still alive, whose memory it writes."""
        leaves = (each for each in self.parameters.values() if memory.is_leaf(each))
        gradients = (local_part(each) for each in map(gradient_of, leaves) if each is not None)
        tensors = {id(each): each for each in (*self._met.values(), *filter(_is_plain, gradients))}
        return (each for each in tensors.values() if self.is_new(each) or self._is_written(each))

    def run(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        given = list(filter(_is_plain, tensors_in((args, kwargs))))
        written, replaced = self._targets(func, args, kwargs)
        for each in given:
            if isinstance(each, Parameter):
                self.parameters[id(each)] = each
                is_trained = torch.is_grad_enabled() or in_backward() or id(each) in written
                self.trains |= each.requires_grad and is_trained
            elif id(each) not in self._met:
                self._met[id(each)] = each
                if not (self.is_new(each) or self._is_written(each)):
                    found = self.overwritten if id(each) in replaced else self.inputs
                    found.append(Snapshot.of(each))
        result = func(*args, **kwargs)
        for each in given:
            if id(each) in written and not self.is_new(each):
                log = self._writes.setdefault(storage_id(each), WriteLog())
                log.record(Write(memory.region_of(each), EMPTY, 1))
        old = set(map(storage_id, given))
        for each in filter(_is_plain, tensors_in((result,))):
            if not isinstance(each, Parameter):
                self._met[id(each)] = each
            if storage_id(each) not in old:
                self._made.add(storage_id(each))
        return result

    def _is_written(self, tensor: Tensor) -> bool:
        log = self._writes.get(storage_id(tensor))
        return log is not None and any(x.write for x in log.read(memory.region_of(tensor), 0))

    def _targets(
        self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[set[int], set[int]]:
        """The addresses of the tensors that a kernel writes, and of those that it only writes."""
        if (call := parse_call(func, args, kwargs)) is not None:
            self._received.update(map(storage_id, filter(_is_plain, call.outputs)))
            written = set(map(id, call.outputs))
            return written, written - set(map(id, call.inputs))
        written, replaced = set(), set()
        for at, name, replaces in _written_arguments(func):
            addresses = set(map(id, tensors_in([args[at] if at < len(args) else kwargs.get(name)])))
            written |= addresses
            replaced |= addresses if replaces else set()
        return written, replaced


def _is_plain(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested and has_storage(tensor)


@functools.cache
def _written_arguments(func: Any) -> list[tuple[int, str, bool]]:
    arguments = func._schema.arguments if hasattr(func, "_schema") else ()
    return [
        (at, each.name, each.is_out or func._opname in _OVERWRITING)
        for at, each in enumerate(arguments)
        if each.alias_info and each.alias_info.is_write
    ]
