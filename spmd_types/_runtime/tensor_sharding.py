"""Shardings of DTensors, by mesh dim name."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TypeAlias, overload

DimSharding: TypeAlias = str | Sequence[str] | None


class TensorSharding:
    """For each tensor dim, the mesh dims that shard it. Like a tuple, but a pytree leaf."""

    __slots__ = ("_dims",)

    def __init__(self, *dims: DimSharding) -> None:
        self._dims = dims

    @overload
    def __getitem__(self, index: int) -> DimSharding: ...
    @overload
    def __getitem__(self, index: slice) -> tuple[DimSharding, ...]: ...
    def __getitem__(self, index: int | slice) -> DimSharding | tuple[DimSharding, ...]:
        return self._dims[index]

    def __iter__(self) -> Iterator[DimSharding]:
        return iter(self._dims)

    def __len__(self) -> int:
        return len(self._dims)

    def index(self, value: DimSharding, *bounds: int) -> int:
        return self._dims.index(value, *bounds)

    def count(self, value: DimSharding) -> int:
        return self._dims.count(value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, (tuple, TensorSharding)) and self._dims == tuple(other)

    def __hash__(self) -> int:
        return hash(self._dims)

    def __add__(self, other: object) -> TensorSharding:
        return TensorSharding(*self, *_addend(other))

    def __radd__(self, other: object) -> TensorSharding:
        return TensorSharding(*_addend(other), *self)

    def __repr__(self) -> str:
        return f"TensorSharding({', '.join(map(repr, self._dims))})"


def _addend(other: object) -> tuple[DimSharding, ...]:
    if not isinstance(other, (tuple, TensorSharding)):
        raise NotImplementedError(f"cannot join a TensorSharding and a {type(other).__name__}")
    return tuple(other)


def normalize_dim_sharding(dim_sharding: DimSharding) -> Sequence[str]:
    """The names that shard one dim, as a sequence."""
    if dim_sharding is None:
        return ()
    return (dim_sharding,) if isinstance(dim_sharding, str) else dim_sharding
