"""Cutting a tensor into what each rank holds, and joining it again, as its type says."""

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

# Far from the seeds that users pick: shares drawn as the values were would be multiples of them.
_FIRST_SEED = 0x5EED_CA75


@dataclass(frozen=True)
class RankValue:
    """One rank's part of a tensor, with its type in the names of the mesh."""

    value: torch.Tensor
    types: Mapping[str, AxisType]
    """The axes on which it is R, I or P."""
    shards: dict[str, int]
    """The dim that an axis shards. Axes that share a dim come outermost first."""

    @staticmethod
    def of(value: torch.Tensor, typ: TensorType, names: Mapping[str, MeshAxis]) -> RankValue:
        def parts(axis: MeshAxis) -> list[str]:
            inside = [name for name in names if names[name] <= axis]
            whole = math.prod(names[name].size() for name in inside) == axis.size()
            return inside if whole else []

        known = {axis: typ.known(axis) for axis in typ.axes}
        types = {name: t for axis, t in known.items() if t and t is not V for name in parts(axis)}
        shards = {name: dim for axis, dim in typ.sharded.items() for name in parts(axis)}
        return RankValue(value, types, shards)

    def untold(self, mesh: Mapping[str, int]) -> list[str]:
        """The axes on which the type does not say how the ranks' parts combine."""
        return [
            a for a, n in mesh.items() if n > 1 and a not in self.types and a not in self.shards
        ]


class Contradiction(Exception):
    """The ranks' values do not fit their type."""

    def __init__(self, message: str, axis: str, shapes: list[list[int]] | None) -> None:
        """`shapes` are those of the ranks along `axis`, if they are what does not fit."""
        super().__init__(message)
        self.axis, self.shapes = axis, shapes


class Untold(Exception):
    """The type does not say how the ranks' values combine along `axis`."""

    def __init__(self, axis: str) -> None:
        super().__init__(f"its type does not say how the ranks of `{axis}` combine")


def places(axes: Sequence[MeshAxis]) -> list[tuple[int, ...]]:
    """Each rank's position on `axes`, in rank order."""
    return list(itertools.product(*(range(axis.size()) for axis in axes)))


def cut(
    full: torch.Tensor, typ: TensorType, axes: Sequence[MeshAxis], seed: int
) -> list[torch.Tensor]:
    """A fresh tensor for each rank."""
    summed = [axis for axis in axes if typ.axes[axis] is P]
    keys = places(summed)
    shares = dict(zip(keys, _shares(full.detach(), len(keys), seed), strict=True))
    pieces = []
    for place in places(axes):
        position = dict(zip(axes, place, strict=True))
        piece = shares[tuple(position[axis] for axis in summed)]
        for dim, entry in enumerate(typ.spec or ()):
            for axis in entry:
                piece = piece.tensor_split(axis.size(), dim)[position[axis]]
        pieces.append(piece.clone())
    return pieces


def _shares(full: torch.Tensor, count: int, seed: int) -> list[torch.Tensor]:
    if count == 1:
        return [full]
    generator = torch.Generator().manual_seed(_FIRST_SEED + seed)
    # As large as the values: smaller shares would hide a non-linearity, larger ones the values.
    scale = full.abs().nan_to_num(0, 0).double().mean().item() or 1.0
    noise = [scale * torch.randn(full.shape, generator=generator) for _ in range(count - 1)]
    others = [share.to(full) for share in noise]
    return [*others, full - sum(others)]


def assemble(
    pieces: Sequence[RankValue | None],
    mesh: Mapping[str, int],
    agree: Callable[[torch.Tensor, torch.Tensor], bool],
    *,
    sums_widely: bool = True,
) -> torch.Tensor:
    """The whole tensor. A rank may have no piece, as on another stage of a pipeline.

    Without `sums_widely`, shares are added in their own dtype, as a collective would add them.
    """
    first = next(piece for piece in pieces if piece)
    grid = itertools.product(*map(range, mesh.values()))
    held = {
        place: (rank, piece.value)
        for rank, (place, piece) in enumerate(zip(grid, pieces, strict=True))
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
            place: (group[0][0], _combine(group, axis, first, agree, sums_widely))
            for place, group in groups.items()
        }
    ((_, whole),) = held.values()
    return whole


def _combine(
    group: Sequence[tuple[int, torch.Tensor]],
    axis: str,
    like: RankValue,
    agree: Callable[[torch.Tensor, torch.Tensor], bool],
    sums_widely: bool,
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
            shapes_fit = len({tuple(_shape_without(each, dim)) for each in values}) == 1
            raise Contradiction(
                f"it is {f'S({dim})' if typ is None else repr(typ)} on `{axis}`, "
                f"but ranks {first_rank} and {rank} hold {what}",
                axis,
                None if shapes_fit else [list(each.shape) for each in values],
            )
    if dim is not None:
        return torch.cat(values, dim)
    if typ is not P:
        return first
    return functools.reduce(torch.add, map(widen, values) if sums_widely else values)


def _shape_without(value: torch.Tensor, dim: int | None) -> list[int]:
    return [-1 if index == dim else size for index, size in enumerate(value.shape)]


def widen(value: torch.Tensor) -> torch.Tensor:
    """`value` in a dtype in which our own arithmetic adds no error that matters."""
    if value.is_complex():
        return value.to(torch.complex128)
    return value.double() if value.is_floating_point() else value.long()
