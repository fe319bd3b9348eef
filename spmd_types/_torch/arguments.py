"""What is inside a call's arguments, or its result."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Final

from torch import Tensor

_CONTAINERS: Final = (list, tuple, dict, slice)


def leaves(value: Any) -> Iterator[Any]:
    """Everything inside nested lists, tuples, dicts and slices."""
    if isinstance(value, (list, tuple)):
        for item in value:
            yield from leaves(item)
    elif isinstance(value, dict):
        yield from leaves(list(value.values()))
    elif isinstance(value, slice):
        yield from (value.start, value.stop, value.step)
    else:
        yield value


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if not isinstance(value, _CONTAINERS):
        return []
    found = []
    for item in value if isinstance(value, (list, tuple)) else leaves(value):
        if isinstance(item, Tensor):
            found.append(item)
        elif isinstance(item, _CONTAINERS):
            found += tensors_in(item)
    return found
