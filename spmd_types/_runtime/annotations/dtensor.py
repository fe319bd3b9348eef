"""DTensor's placements as types, and back. DTensor is slow to import, so it is loaded on use."""

from __future__ import annotations

import importlib
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

from ..._core.axis_types import I, P, PerMeshAxisSpmdType, R, S, Shard
from ..collectives import redistribute
from ..mesh.current import set_current_mesh
from ..scope import current_scope, enter
from ..tags import is_dtensor
from ..tensor_sharding import TensorSharding, normalize_dim_sharding

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor, Placement


def _dtensor() -> Any:
    return importlib.import_module("torch.distributed.tensor")


def spmd_type_to_dtensor_placement(spmd_type: PerMeshAxisSpmdType) -> Placement:
    """`Replicate()` for R and I, `Shard(d)` for `S(d)`, and `Partial()` for P."""
    if spmd_type is R or spmd_type is I:
        placement = _dtensor().Replicate()
    elif spmd_type is P:
        placement = _dtensor().Partial()
    elif isinstance(spmd_type, Shard):
        placement = _dtensor().Shard(spmd_type.dim)
    else:
        raise ValueError(f"no DTensor placement stands for {spmd_type!r}; pass R, I, P or S(dim)")
    return cast("Placement", placement)


def dtensor_placement_to_spmd_type(
    placement: Placement, grad_placement: Placement | None = None
) -> PerMeshAxisSpmdType:
    """The type of a local tensor. `Replicate` is R if its gradient is `Partial`, and else I."""
    dtensor = _dtensor()
    fields: Any = placement
    # Subclasses, such as strided shards and partial norms, mean something else.
    if type(placement) is dtensor.Shard:
        return Shard(fields.dim)
    if isinstance(placement, dtensor.Replicate):
        return R if isinstance(grad_placement, dtensor.Partial) else I
    if type(placement) is dtensor.Partial and fields.reduce_op == "sum":
        return P
    raise ValueError(
        f"no type stands for the placement {placement!r}; "
        "only Shard, Replicate and Partial(sum) have one"
    )


def spmd_redistribute(x: DTensor, src: TensorSharding, dst: TensorSharding) -> DTensor:
    """Reshard a DTensor that is laid out as `src` says, with this package's collectives."""
    if not is_dtensor(x):
        raise TypeError(f"spmd_redistribute: `x` must be a DTensor, got {type(x).__name__}")
    mesh = x.device_mesh
    if mesh.mesh_dim_names is None:
        raise ValueError("spmd_redistribute: the mesh of `x` has no dim names")
    before = _types_of(src, "src", mesh.mesh_dim_names, x.ndim)
    after = _types_of(dst, "dst", mesh.mesh_dim_names, x.ndim)
    moves = [(name, before[name], after[name]) for name in before if before[name] != after[name]]
    if not moves:
        return x
    for name, *types in moves:
        for typ, sharding in zip(types, (src, dst), strict=True):
            if isinstance(typ, Shard) and len(normalize_dim_sharding(sharding[typ.dim])) > 1:
                raise NotImplementedError(
                    f"spmd_redistribute cannot move {name!r}, which shares dim {typ.dim} with "
                    "another mesh dim; call redistribute on the local tensor, with PartitionSpecs"
                )
    _require_even(x, "src", before)
    _require_even(x, "dst", after)
    # A DTensor's placements are its type, so there is nothing in between to check.
    with enter(current_scope().replace(paused=True)), set_current_mesh(mesh):
        # Planned together, lest an axis land on a dim that another has yet to leave.
        local = redistribute(
            x.to_local(grad_placements=_placements(before)),
            src={name: old for name, old, _ in moves},
            dst={name: new for name, _, new in moves},
        )
        result: DTensor = _dtensor().DTensor.from_local(local, mesh, _placements(after))
    return result


def _types_of(
    sharding: TensorSharding, what: str, names: Sequence[str], ndim: int
) -> dict[str, PerMeshAxisSpmdType]:
    """A DTensor's replicas each hold the whole gradient, which makes them I."""
    if len(sharding) > ndim:
        raise ValueError(f"spmd_redistribute: `{what}` has more entries than `x` has dims ({ndim})")
    types: dict[str, PerMeshAxisSpmdType] = dict.fromkeys(names, I)
    for dim, entry in enumerate(sharding):
        for name in normalize_dim_sharding(entry):
            if types.get(name) is not I:
                problem = "twice" if name in types else f"but the mesh has {tuple(names)}"
                raise ValueError(f"spmd_redistribute: `{what}` names {name!r}, {problem}")
            types[name] = Shard(dim)
    return types


def _placements(types: dict[str, PerMeshAxisSpmdType]) -> list[Placement]:
    return [spmd_type_to_dtensor_placement(typ) for typ in types.values()]


def _require_even(x: DTensor, what: str, types: dict[str, PerMeshAxisSpmdType]) -> None:
    sizes = x.device_mesh.shape
    for dim, size in enumerate(x.shape):
        ranks = math.prod(n for n, typ in zip(sizes, types.values(), strict=True) if typ == S(dim))
        if size % ranks:
            raise ValueError(
                f"spmd_redistribute: dim {dim} of `x` has size {size}, which the {ranks} ranks "
                f"that `{what}` puts on it cannot share evenly"
            )
