"""Cutting a tensor into what each rank holds, and putting the ranks' results back together."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch

from ..._core.axis_types import P, V
from ..._core.mesh_axis import MeshAxis, axis_label
from ..._core.tensor_type import TensorType
from .report import RuleCheckError

_Place = tuple[int, ...]
# Far from the seeds that users pick: shares drawn as the values were would be multiples of them.
_FIRST_SEED = 0x5EED_CA75


def places(axes: Sequence[MeshAxis]) -> list[_Place]:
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


def join(
    pieces: Sequence[torch.Tensor], typ: TensorType, axes: Sequence[MeshAxis], what: str
) -> torch.Tensor:
    """The full tensor that `typ` says these pieces stand for."""
    for axis in {*axes, *typ.axes}:
        if axis not in axes:
            raise RuleCheckError(
                f"{what} is typed on `{axis_label(axis)}`, which is not in the mesh"
            )
        if typ.known(axis) is None:
            raise RuleCheckError(f"{what} has no type on `{axis_label(axis)}`")
        if typ.axes[axis] is V and axis not in typ.sharded:
            raise RuleCheckError(f"{what} is V on `{axis_label(axis)}`, but has no sharded dim")
    grid, left = dict(zip(places(axes), pieces, strict=True)), list(axes)
    innermost_first = [axis for entry in typ.spec or () for axis in reversed(entry)]
    whole = sorted((a for a in axes if a not in typ.sharded), key=lambda a: typ.axes[a] is P)
    for axis in (*whole, *innermost_first):
        at = left.index(axis)
        del left[at]
        grid = {
            rest: _merge(
                [grid[(*rest[:at], r, *rest[at:])] for r in range(axis.size())], typ, axis, what
            )
            for rest in places(left)
        }
    return grid[()]


def _merge(pieces: list[torch.Tensor], typ: TensorType, axis: MeshAxis, what: str) -> torch.Tensor:
    claim = f"{what} is declared {typ.label(axis)} on `{axis_label(axis)}`"
    dim, first = typ.sharded.get(axis), pieces[0]
    if len({tuple(n for d, n in enumerate(x.shape) if d != dim) for x in pieces}) > 1:
        raise RuleCheckError(f"{claim}, but its ranks hold {[list(x.shape) for x in pieces]}")
    if dim is not None:
        return torch.cat(pieces, dim)
    if typ.axes[axis] is P:
        return sum(pieces[1:], first)
    if not all(torch.allclose(x, first, rtol=0, atol=0, equal_nan=True) for x in pieces):
        raise RuleCheckError(f"{claim}, but its ranks hold different values")
    return first
