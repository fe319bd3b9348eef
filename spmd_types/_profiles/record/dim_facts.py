"""What one rank has learnt of its tensors' dims. Dims that ops line up have one number."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from ..._core.mesh_axis import MeshAxis


class Cut(NamedTuple):
    """The slice that made a dim from a longer one."""

    start: int
    length: int
    step: int


@dataclass
class DimFacts:
    same: list[int] = field(default_factory=list)
    """For each dim, the lowest number among those that are lined up with it."""
    cuts: dict[int, set[Cut]] = field(default_factory=dict)
    sharded: set[tuple[MeshAxis, int]] = field(default_factory=set)
    """By a type, or by a collective that joins or divides the dim."""
    summed: set[tuple[MeshAxis, frozenset[int]]] = field(default_factory=set)
    """An op summed over these dims, and then a collective summed its result over the axis."""
    whole: set[int] = field(default_factory=set)
    """Those that some op could not have taken in pieces."""
    stretched: set[tuple[int, int]] = field(default_factory=set)
    """A dim of one element, and the longer one that it met, as a lone key head meets queries."""
