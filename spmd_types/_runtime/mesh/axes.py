"""Axis arguments: a `MeshAxis`, a process group, or a name from the current mesh."""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Iterable
from typing import Any, TypeAlias

import torch.distributed as dist
from torch.distributed import ProcessGroup, _mesh_layout

from ..._core.diagnostics.codes import Code
from ..._core.diagnostics.errors import refusal
from ..._core.layout import Factors
from ..._core.mesh import require_orthogonal
from ..._core.mesh_axis import Host, MeshAxis, axis_from_factors, axis_from_ranks, claim_name
from ..._torch.meshes import ranks_of_groups
from ..dynamo_constants import foldable
from ..scope import current_scope

DeviceMeshAxis: TypeAlias = MeshAxis | ProcessGroup | str

_axes_of_groups: weakref.WeakKeyDictionary[Any, MeshAxis] = weakref.WeakKeyDictionary()
# By address, since a DeviceMesh compares by listing its ranks.
_axes_of_meshes: dict[int, tuple[MeshAxis, ...]] = {}


class Backend:
    """Holds what stands for `torch.distributed`."""

    dist: Any = dist


def set_dist(module: object) -> None:
    """Make direct `torch.distributed` calls go to `module` instead; `None` undoes it."""
    Backend.dist = dist if module is None else module


@foldable
def axis_of_group(group: Any) -> MeshAxis:
    try:
        return _axes_of_groups[group]
    except KeyError:
        axis = _axes_of_groups[group] = _convert_group(group)
        return axis
    except TypeError:  # It cannot be remembered weakly.
        return _convert_group(group)


def axes_of_mesh(mesh: Any) -> tuple[MeshAxis, ...]:
    """One for each dim of a `DeviceMesh`, which is slow to give its groups."""
    axes = _axes_of_meshes.get(id(mesh))
    if axes is None:
        axes = tuple(axis_of_group(mesh.get_group(dim)) for dim in range(mesh.ndim))
        _axes_of_meshes[id(mesh)] = axes
        weakref.finalize(mesh, _axes_of_meshes.pop, id(mesh), None)
    return axes


def _convert_group(group: Any) -> MeshAxis:
    if hasattr(group, "__mesh_axis__"):
        axis: MeshAxis = group.__mesh_axis__()
        return axis
    if Backend.dist is dist and not isinstance(group, ProcessGroup):
        advice = "; pass mesh.get_group()" if isinstance(group, dist.DeviceMesh) else ""
        raise TypeError(
            "an axis must be a ProcessGroup, a MeshAxis or a name from the current mesh, "
            f"got {type(group).__name__}{advice}"
        )
    axis = axis_from_ranks(Backend.dist.get_process_group_ranks(group))
    description = getattr(group, "group_desc", "")
    if description and description != "undefined":
        claim_name(axis, description)
    return axis


def _torch_layout(factors: Factors) -> Any:
    layout: Any = getattr(_mesh_layout, "_FlatLayout", _mesh_layout._MeshLayout)
    sizes, strides = zip(*(factors or ((1, 0),)), strict=True)
    return layout(sizes, strides)


Host.axis_of_group = axis_of_group
Host.axis_of_factors = foldable(axis_from_factors)
Host.torch_layout = _torch_layout


def normalize_axis(axis: DeviceMeshAxis) -> MeshAxis:
    """The `MeshAxis` that an axis argument stands for."""
    if isinstance(axis, MeshAxis):
        return axis
    if not isinstance(axis, str):
        return axis_of_group(axis)
    mesh = current_scope().mesh
    if mesh is None:
        raise refusal(
            Code.UNKNOWN_AXIS,
            f"the axis name {axis!r} means nothing here, because no mesh is set",
            help="run this under `with set_current_mesh(mesh):`, or pass the process group",
        )
    if axis not in mesh.names:
        known = ", ".join(map(repr, mesh.names)) or "no named axes"
        raise refusal(Code.UNKNOWN_AXIS, f"unknown axis {axis!r}: the current mesh has {known}")
    return mesh.names[axis]


@foldable
def normalize_mesh(axes: Iterable[DeviceMeshAxis]) -> frozenset[MeshAxis]:
    """The axes as a set, without those of size 1. They must be orthogonal."""
    resolved = frozenset(axis for axis in map(normalize_axis, axes) if axis.size() > 1)
    require_orthogonal(resolved)
    return resolved


def format_axis(axis: DeviceMeshAxis) -> str:
    """The `repr` of a name, or of the `MeshAxis` of anything else."""
    return repr(axis if isinstance(axis, str) else normalize_axis(axis))


def ranks_along(
    axis: MeshAxis, rank: int, world_size: int, destroyed: Iterable[list[int]] = ()
) -> list[int]:
    """The ranks of a group with this pattern, or else those of a grid that starts at rank 0."""
    for members in (*ranks_of_groups(), *destroyed):
        try:
            if len(members) == axis.size() and rank in members and axis_from_ranks(members) is axis:
                return list(members)
        except AssertionError:
            continue
    factors = axis._factors
    first = rank - sum(rank // stride % size * stride for size, stride in factors)
    offsets = itertools.product(*(range(0, math.prod(f), f[1]) for f in factors))
    ranks = [first + sum(parts) for parts in offsets]
    return ranks if min(ranks) >= 0 and max(ranks) < world_size else []
