"""Remembering which tensors hold 0, 1, 2 and so on, since no type says that."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, Final

from torch import Tensor

from ..._ops import BoundCall, Op
from ..._runtime import memory

_counting: Final[weakref.WeakKeyDictionary[memory.Memory, tuple[int, int]]] = (
    weakref.WeakKeyDictionary()
)
"""For each such storage, its length and its version."""


def note_positions(op: Op, args: Sequence[Any], kwargs: Any, outputs: Sequence[Tensor]) -> bool:
    """Whether the call made such a tensor, or moved one to another device."""
    if op.name == "arange":
        call = BoundCall(op, args, kwargs)
        start, step = 0 if call["end"] is None else call.get("start", 0), call.get("step", 1)
        counts = type(start) is type(step) is int and (start, step) == (0, 1)
    else:
        counts = op.name in ("to", "cuda", "long") and is_positions(args[0])
    for output in outputs if counts else ():
        if not output.is_inference() and (found := memory.memory_of(output, create=True)):
            _counting[found] = output.numel(), output._version
    return counts


def is_positions(index: Any) -> bool:
    if isinstance(index, (range, list)):
        return all(type(each) is int and each == at for at, each in enumerate(index))
    found = memory.memory_of(index)
    if found is None or found not in _counting:
        return False
    return _counting[found] == (index.numel(), index._version) and index.is_contiguous()
