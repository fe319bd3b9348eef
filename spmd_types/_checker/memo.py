"""What earlier calls came to under the same rules. It is shared by all sessions and threads."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from typing import Any, Final

import torch
from torch import Tensor
from torch.nn import Parameter

from .._ops import registry
from .._runtime.scalar import Scalar
from .._runtime.scope import Scope
from .._runtime.tags import TYPE
from .._torch.functorch import requires_grad
from .._torch.private import DisableTorchFunction, in_transform

_MOST_ENTRIES = 1 << 15

_tables: Final[dict[tuple[Any, ...], dict[Any, Any]]] = {}


def table_for(scope: Scope, watched: bool, ambient: bool, has_returned: bool) -> dict[Any, Any]:
    """`watched` tables get no shortcuts, so that every op is seen."""
    axes = scope.mesh and scope.mesh.key
    key = (axes, scope.strict, scope.local, scope.phase, watched, ambient, has_returned)
    table = _tables.get(key)
    return _tables.setdefault(key, {}) if table is None else table


def remember(scope: Scope, key: Any, value: Any) -> None:
    table = scope.memo
    assert table is not None
    if len(table) >= _MOST_ENTRIES:
        table.clear()
    table[key] = value


def _forget() -> None:
    for table in list(_tables.values()):
        table.clear()


registry.on_change.append(_forget)


_LONGEST_SEQUENCE = 4096

BY_VALUE: Final = frozenset({type(None), bool, str, type(...)})
BY_CLASS: Final = frozenset({int, float, torch.dtype, torch.Size, torch.device})
_EXACT: Final = frozenset({int, str, type(None), torch.dtype, torch.layout, torch.memory_format})


class Unkeyed:
    """In a key, it stands for a value that rules may look at but that cannot be compared."""


def coarse_token(value: Any, operands: list[Any]) -> Any:
    """What the local rules can tell of an argument, if no operand is P or zero."""
    cls = type(value)
    if cls in BY_CLASS:
        return cls
    if cls in BY_VALUE:
        return value
    if cls is Tensor or cls is Parameter:
        operands.append(value)
        return getattr(value, TYPE, Tensor)
    if (cls is tuple or cls is list) and len(value) <= _LONGEST_SEQUENCE:
        return tuple([coarse_token(item, operands) for item in value])
    if cls is slice:
        return coarse_token((value.start, value.stop, value.step), operands), slice
    return exact_tokens((value,), operands)


def exact_tokens(values: Iterable[Any], operands: list[Any]) -> tuple[Any, ...]:
    """All that any rule can tell of `values`. Their tensors and `Scalar`s go into `operands`."""
    tokens: list[Any] = []
    for value in values:
        cls = type(value)
        if cls is Tensor or cls is Parameter:
            operands.append(value)
            shape = None if value.is_nested else value.shape
            # An expanded dim, whose stride is 0, counts as a broadcast.
            strides = value.stride() if shape and value.layout is torch.strided else None
            typ = getattr(value, TYPE, None)
            tokens.append((typ, shape, strides, value.dtype, value.requires_grad))
        elif cls in _EXACT:
            tokens.append(value)
        elif cls is float:
            tokens.append((float, value == 0))
        elif cls is bool:
            tokens.append((bool, value))
        elif isinstance(value, (tuple, list)):
            tokens.append(_sequence_token(value, operands))
        else:
            tokens.append(_rare_token(value, operands))
    return tuple(tokens)


def _sequence_token(values: Any, operands: list[Any]) -> Any:
    if len(values) > _LONGEST_SEQUENCE and not isinstance(values[0], Tensor):
        operands.append(Unkeyed)
        return Unkeyed
    return type(values) is list, exact_tokens(values, operands)


def _rare_token(value: Any, operands: list[Any]) -> Any:
    if isinstance(value, Tensor):
        operands.append(value)
        shape = None if value.is_nested else tuple(map(_size_token, value.shape))
        return type(value), getattr(value, TYPE, None), shape, value.dtype, value.requires_grad
    if isinstance(value, Scalar):
        operands.append(value)
        return Scalar, getattr(value, TYPE), exact_tokens((value.value,), operands)
    if isinstance(value, slice):
        return slice, exact_tokens((value.start, value.stop, value.step), operands)
    if isinstance(value, dict):
        return tuple(value), exact_tokens(value.values(), operands)
    if isinstance(value, (enum.Enum, int, str)):
        return type(value), value
    if isinstance(value, (float, complex)):
        return type(value), bool(value == 0)
    if type(value).__module__ == "numpy" or isinstance(value, (range, torch.SymInt)):
        operands.append(Unkeyed)
    return type(value)


def _size_token(size: Any) -> Any:
    return size if type(size) is int else str(size)


def exact_key(func: Any, args: Any, kwargs: dict[str, Any], operands: list[Any]) -> tuple[Any, ...]:
    with DisableTorchFunction():  # Each attribute would go through the modes beneath ours.
        named = (*kwargs, exact_tokens(kwargs.values(), operands)) if kwargs else None
        tokens = exact_tokens(args, operands)
    hidden = in_transform() and tuple(map(requires_grad, operands))
    return tokens, named, func, torch.is_grad_enabled(), hidden
