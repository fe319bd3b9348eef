"""What a tensor can be on one mesh axis."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Final, TypeAlias


class PerMeshAxisLocalSpmdType(enum.Enum):
    """How the values held by the ranks of one axis relate to each other."""

    R = "R"
    """Replicate: equal values; each rank holds only a share of the gradient."""
    I = "I"
    """Invariant: equal values; each rank holds the whole gradient."""
    V = "V"
    """Varying: unrelated values."""
    P = "P"
    """Partial: the value meant is the sum over ranks, which has not been taken yet."""

    __hash__ = object.__hash__  # Enum's own is written in Python, and these key the memo.

    def __repr__(self) -> str:
        return self.name

    def backward_type(self) -> PerMeshAxisLocalSpmdType:
        """The type of this value's gradient."""
        return P if self is R else R if self is P else self


AxisType: TypeAlias = PerMeshAxisLocalSpmdType

R: Final = PerMeshAxisLocalSpmdType.R
I: Final = PerMeshAxisLocalSpmdType.I
V: Final = PerMeshAxisLocalSpmdType.V
P: Final = PerMeshAxisLocalSpmdType.P


@dataclass(frozen=True)
class Shard:
    """A varying value whose pieces concatenate along tensor dim `dim`."""

    dim: int

    def __post_init__(self) -> None:
        if not isinstance(self.dim, int) or isinstance(self.dim, bool):
            raise TypeError(f"S(dim) takes an int, got {self.dim!r}")

    def __repr__(self) -> str:
        return f"S({self.dim})"

    def backward_type(self) -> Shard:
        """The type of this value's gradient."""
        return self


S = Shard

PerMeshAxisSpmdType: TypeAlias = PerMeshAxisLocalSpmdType | Shard


def to_local_type(typ: PerMeshAxisSpmdType) -> AxisType:
    """V for a `Shard`; any other type as it is."""
    return V if isinstance(typ, Shard) else typ
