"""Names for the axes of a program that has process groups, but no mesh."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any, Final, NamedTuple

import torch.distributed as dist

from .._core.diagnostics.locations import is_library
from .._core.mesh_axis import MeshAxis, axis_from_factors, flatten_axes
from .._runtime.mesh.axes import axis_of_group
from .._runtime.scope import Scope
from .._torch.frames import module_of, stack
from .profile import WORLD

_REST: Final = "rest"
_UNDESCRIBED: Final = ("", "undefined", "default_pg")


class Groups:
    """A group is named by its `group_desc`, or else by the place that made it: `group_1`."""

    def __init__(self) -> None:
        self._places: dict[object, str] = {}
        self._names: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()

    def made(self, group: Any, description: str | None) -> None:
        """Every rank hears of every group, in one order, even if it is no member."""
        if description is None:
            name = self._places.setdefault(_place(), f"group_{len(self._places) + 1}")
            if isinstance(group, dist.ProcessGroup):
                self._names[group] = name

    def axes(self, scope: Scope) -> dict[str, MeshAxis]:
        """Axes of more than one rank, by name. They are the dims of one mesh."""
        if scope.mesh is not None and scope.mesh.names:
            return {name: axis for name, axis in scope.mesh.names.items() if axis.size() > 1}
        if not dist.is_initialized():
            return {}
        size, chosen = dist.get_world_size(), dict[str, MeshAxis]()
        for name, axis in sorted(self._candidates(), key=lambda each: each[1].size()):
            if name not in chosen and _remainder([*chosen.values(), axis], size):
                chosen[name] = axis
        rest = _remainder(chosen.values(), size)
        if rest is not None and rest.size() > 1:
            chosen[_REST if chosen else WORLD] = rest
        return chosen

    def _candidates(self) -> Iterable[tuple[str, MeshAxis]]:
        for group in list(dist.distributed_c10d._world.pg_map):
            description = "" if group.group_desc in _UNDESCRIBED else group.group_desc
            name = self._names.get(group) or description.removeprefix("mesh_")
            if name and (axis := axis_or_none(group)):
                yield name, axis


def axis_or_none(group: Any) -> MeshAxis | None:
    """None for a group of one rank, or one whose ranks form no grid."""
    try:
        axis: MeshAxis = axis_of_group(group)
    except AssertionError:
        return None
    return axis if axis.size() > 1 else None


def coordinate(rank: int, axis: MeshAxis) -> int:
    """The place of `rank` among its peers on `axis`."""
    place = 0
    for size, stride in axis._factors:
        place = place * size + rank // stride % size
    return place


class RunningStage(NamedTuple):
    axis: MeshAxis | None
    number: int
    total: int


def running_stage() -> RunningStage | None:
    """The stage of `torch.distributed.pipelining` that makes the current call."""
    for frame in stack():
        if module_of(frame) == "torch.distributed.pipelining.stage":
            stage: Any = frame.f_locals.get("self")
            if hasattr(stage, "stage_index") and stage.num_stages > 1:
                axis = axis_or_none(stage.group or dist.group.WORLD)
                return RunningStage(axis, stage.stage_index, stage.num_stages)
    return None


def _remainder(axes: Iterable[MeshAxis], world_size: int) -> MeshAxis | None:
    """The axis that makes `axes` a mesh of all ranks, if there is one."""
    axes = list(axes)
    if axes and not MeshAxis.isorthogonal(*axes):
        return None
    gaps, reach = [], 1
    for size, stride in (*reversed(flatten_axes(axes)._factors), (1, world_size)):
        if stride % reach:
            return None
        gaps.append((stride // reach, reach))
        reach = size * stride
    return axis_from_factors(gaps)


def _place() -> object:
    """The whole stack, since one helper may make the groups of several axes."""
    return tuple((frame.f_code, frame.f_lineno) for frame in stack() if not is_library(frame))
