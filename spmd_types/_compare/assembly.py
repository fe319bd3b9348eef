"""Putting a tensor back together from what each rank holds, as its type says."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

from .._core.axis_types import AxisType, P, V
from .._core.mesh_axis import MeshAxis
from .._core.tensor_type import TensorType


@dataclass(frozen=True)
class Piece:
    """One rank's part of a tensor, with its type in the names of the mesh."""

    value: torch.Tensor
    types: Mapping[str, AxisType]
    """The axes on which it is R, I or P."""
    shards: dict[str, int]
    """The dim that an axis shards. Axes that share a dim come outermost first."""

    @staticmethod
    def of(value: torch.Tensor, typ: TensorType, names: Mapping[str, MeshAxis]) -> Piece:
        def parts(axis: MeshAxis) -> list[str]:
            inside = [name for name in names if names[name] <= axis]
            whole = math.prod(names[name].size() for name in inside) == axis.size()
            return inside if whole else []

        known = {axis: typ.known(axis) for axis in typ.axes}
        types = {name: t for axis, t in known.items() if t and t is not V for name in parts(axis)}
        shards = {name: dim for axis, dim in typ.sharded.items() for name in parts(axis)}
        return Piece(value, types, shards)

    def untold(self, mesh: Mapping[str, int]) -> list[str]:
        """The axes on which the type does not say how the ranks' parts combine."""
        return [
            a for a, n in mesh.items() if n > 1 and a not in self.types and a not in self.shards
        ]


class Contradiction(Exception):
    """The ranks' values do not fit their type."""


class Untold(Exception):
    """The type does not say how the ranks' values combine along `axis`."""

    def __init__(self, axis: str) -> None:
        super().__init__(f"its type does not say how the ranks of `{axis}` combine")


def assemble(
    pieces: Sequence[Piece | None],
    mesh: Mapping[str, int],
    agree: Callable[[torch.Tensor, torch.Tensor], bool],
) -> torch.Tensor:
    """The whole tensor. A rank may have no piece, as on another stage of a pipeline."""
    first = next(piece for piece in pieces if piece)
    places = itertools.product(*map(range, mesh.values()))
    held = {
        place: (rank, piece.value)
        for rank, (place, piece) in enumerate(zip(places, pieces, strict=True))
        if piece
    }
    copied = [axis for axis, typ in first.types.items() if typ is not P]
    summed = [axis for axis, typ in first.types.items() if typ is P]
    for axis in (*copied, *first.untold(mesh), *summed, *reversed(first.shards)):
        index = list(mesh).index(axis)
        groups: dict[tuple[int, ...], list[tuple[int, torch.Tensor]]] = {}
        for place, member in sorted(held.items()):
            groups.setdefault((*place[:index], 0, *place[index + 1 :]), []).append(member)
        held = {
            place: (group[0][0], _combine(group, axis, first, agree))
            for place, group in groups.items()
        }
    ((_, whole),) = held.values()
    return whole


def _combine(
    group: Sequence[tuple[int, torch.Tensor]],
    axis: str,
    like: Piece,
    agree: Callable[[torch.Tensor, torch.Tensor], bool],
) -> torch.Tensor:
    (first_rank, first), values = group[0], [value for _, value in group]
    dim, typ = like.shards.get(axis), like.types.get(axis)
    for rank, value in group[1:]:
        if dim is None and typ is not P:
            fits, what = agree(value, first), "different values"
        else:
            fits = _shape_without(value, dim) == _shape_without(first, dim)
            what = f"shapes {list(first.shape)} and {list(value.shape)}"
        if not fits and dim is None and typ is None:
            raise Untold(axis)
        if not fits:
            raise Contradiction(
                f"it is {f'S({dim})' if typ is None else repr(typ)} on `{axis}`, "
                f"but ranks {first_rank} and {rank} hold {what}"
            )
    if dim is not None:
        return torch.cat(values, dim)
    return functools.reduce(torch.add, map(widen, values)) if typ is P else first


def _shape_without(value: torch.Tensor, dim: int | None) -> list[int]:
    return [-1 if index == dim else size for index, size in enumerate(value.shape)]


def widen(value: torch.Tensor) -> torch.Tensor:
    """`value` in a dtype in which our own arithmetic adds no error that matters."""
    if value.is_complex():
        return value.to(torch.complex128)
    return value.double() if value.is_floating_point() else value.long()
