"""The ways in which a Function's arguments can be laid out over a mesh."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ..._core.axis_types import I, P, PerMeshAxisSpmdType, R, Shard, V
from ..._core.diagnostics.codes import Code
from ..._core.diagnostics.errors import refusal
from ..._core.mesh_axis import MeshAxis
from ..._core.tensor_type import TensorType
from ..._runtime.specs import (
    SpmdType,
    entry_axes,
    resolve_declaration,
    shard_types_to_partition_spec,
)
from .report import RuleCheckError, RuleCheckPlacement

MOST_CANDIDATES = 20_000


def candidates(
    tensors: Mapping[str, torch.Tensor], sizes: Mapping[str, int]
) -> Iterator[RuleCheckPlacement]:
    per_axis = []
    for size in sizes.values():
        found = itertools.islice(_on_one_axis(tensors, size), MOST_CANDIDATES + 1)
        per_axis.append(list({frozenset(choice.items()): choice for choice in found}.values()))
    if math.prod(map(len, per_axis)) > MOST_CANDIDATES:
        raise ValueError(
            f"rulecheck: there are more than {MOST_CANDIDATES} placements to try; use fewer mesh "
            "axes, give unrelated dims different sizes, or pass `placements`"
        )
    for choices in itertools.product(*per_axis):
        yield {
            name: {axis: choice.get(name, R) for axis, choice in zip(sizes, choices, strict=True)}
            for name in tensors
        }


def _on_one_axis(
    tensors: Mapping[str, torch.Tensor], ranks: int
) -> Iterator[Mapping[str, PerMeshAxisSpmdType]]:
    """The tensors that are not R, and what they are."""
    yield {}
    if ranks == 1:
        return
    for size in dict.fromkeys(n for x in tensors.values() for n in x.shape if n and n % ranks == 0):
        shards = {
            name: [Shard(dim) for dim, n in enumerate(x.shape) if n == size]
            for name, x in tensors.items()
            if size in x.shape
        }
        for count in range(1, len(shards) + 1):
            for names in itertools.combinations(shards, count):
                for dims in itertools.product(*(shards[name] for name in names)):
                    yield dict(zip(names, dims, strict=True))
    floating = [name for name, x in tensors.items() if _can_be_partial(x)]
    yield from ({name: P} for name in floating)
    yield dict.fromkeys(floating, P)
    yield dict.fromkeys(tensors, I)


def _can_be_partial(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def resolve_placement(
    placement: Mapping[str, Any], tensors: Mapping[str, torch.Tensor], axes: Mapping[str, MeshAxis]
) -> dict[str, TensorType]:
    """The type of each tensor. Raises `RuleCheckError` if it cannot be laid out that way."""
    for name in tensors:
        if name not in placement:
            raise RuleCheckError(f"`placements` says nothing of the tensor argument `{name}`")
    return {name: _resolve(name, placement[name], x, axes) for name, x in tensors.items()}


def _resolve(
    name: str, given: Any, tensor: torch.Tensor, axes: Mapping[str, MeshAxis]
) -> TensorType:
    if not isinstance(given, (SpmdType, Mapping)):
        raise TypeError(f"placements[{name!r}] must be a dict or an SpmdType, got {given!r}")
    declared = given if isinstance(given, SpmdType) else SpmdType(dict(given))
    types, spec = declared.local_type, declared.partition_spec
    mentioned = [*types, *(axis for entry in spec or () for axis in entry_axes(entry))]
    for key in mentioned:
        if key not in axes and key not in axes.values():
            raise RuleCheckError(f"`{name}` is placed on {key!r}, but the mesh has {list(axes)}")
    for key, axis in axes.items():
        if key not in mentioned and axis not in mentioned:
            raise RuleCheckError(f"the placement of `{name}` says nothing of the axis `{key}`")
    if any(isinstance(typ, Shard) for typ in types.values()):
        # Axes that share a dim nest as they do in the mesh.
        order = [key for pair in axes.items() for key in pair]
        spec = shard_types_to_partition_spec(types, tensor.ndim, order)
        types = {key: typ for key, typ in types.items() if not isinstance(typ, Shard)}
    typ = resolve_declaration(types, spec, tensor.ndim)
    _require_buildable(name, typ, tensor, axes)
    return typ


def _require_buildable(
    name: str, typ: TensorType, tensor: torch.Tensor, axes: Mapping[str, MeshAxis]
) -> None:
    for dim, entry in enumerate(typ.spec or ()):
        if tensor.shape[dim] % (pieces := math.prod(axis.size() for axis in entry)):
            raise RuleCheckError(
                f"dim {dim} of `{name}` has size {tensor.shape[dim]}, which does not divide "
                f"into {pieces} pieces"
            )
    for key, axis in axes.items():
        if typ.axes.get(axis) is P and not _can_be_partial(tensor):
            raise RuleCheckError(f"`{name}` is {tensor.dtype}, so it cannot be split into P shares")
        if typ.axes.get(axis) is V and axis not in typ.sharded:
            raise refusal(
                Code.MISSING_SPEC,
                f"`{name}` is placed as V on `{key}`, which does not say how to cut it up",
                help="write S(dim)",
            )
