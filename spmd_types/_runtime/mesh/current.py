"""The mesh in which axis names are looked up and results are typed."""

from __future__ import annotations

import contextlib
import dataclasses
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeAlias

from torch.compiler import is_dynamo_compiling
from torch.distributed.device_mesh import DeviceMesh

from ..._core.mesh import Mesh
from ..._core.mesh_axis import MeshAxis, outermost_first
from ..dynamo_constants import foldable
from ..scope import current_scope, enter
from .axes import DeviceMeshAxis, axis_of_group, normalize_axis, normalize_mesh

MeshLike: TypeAlias = DeviceMesh | Mapping[str, MeshAxis] | Iterable[DeviceMeshAxis]

# By address, since a DeviceMesh compares by listing its ranks.
_names_of_meshes: dict[int, dict[str, MeshAxis]] = {}


@contextlib.contextmanager
def set_current_mesh(
    axes: MeshLike | None = None, *, local_axes: Iterable[DeviceMeshAxis] = ()
) -> Iterator[None]:
    """Make `axes` the current mesh of this thread; by default, keep the enclosing one.

    `local_axes`, which must be the outermost ones, stay local during global checking.
    """
    scope = current_scope()
    mesh = scope.mesh if axes is None else to_mesh(axes)
    if mesh is None:
        raise RuntimeError("set_current_mesh() needs `axes` here: there is no enclosing mesh")
    if local_axes or mesh.local_axes:
        mesh = dataclasses.replace(mesh, local_axes=_local_axes(mesh, local_axes))
    with enter(scope.replace(mesh=mesh)):
        yield


def to_mesh(axes: MeshLike) -> Mesh:
    if isinstance(axes, DeviceMesh):
        names = _names_of(axes)
        return Mesh(_in_order(tuple(names.values())), (), names, axes)
    if isinstance(axes, Mapping):
        names = {name: normalize_axis(axis) for name, axis in axes.items()}
        return Mesh(_in_order(tuple(names.values())), (), names)
    if isinstance(axes, str) or not isinstance(axes, Iterable):
        raise TypeError(
            "a mesh is a DeviceMesh, a dict from name to MeshAxis, or a collection of axes; "
            f"got {type(axes).__name__}"
        )
    return Mesh(_in_order(tuple(axes)))


@foldable
def _in_order(axes: tuple[DeviceMeshAxis, ...]) -> tuple[MeshAxis, ...]:
    return outermost_first(normalize_mesh(axes))


def _names_of(mesh: DeviceMesh) -> dict[str, MeshAxis]:
    if mesh.mesh_dim_names is None:
        raise ValueError("the DeviceMesh has no dim names; create it with mesh_dim_names=(...)")
    if is_dynamo_compiling() or id(mesh) not in _names_of_meshes:
        names = {name: axis_of_group(mesh.get_group(name)) for name in mesh.mesh_dim_names}
        if is_dynamo_compiling():
            return names
        _names_of_meshes[id(mesh)] = names
        weakref.finalize(mesh, _names_of_meshes.pop, id(mesh), None)
    return _names_of_meshes[id(mesh)]


def _local_axes(mesh: Mesh, given: Iterable[DeviceMeshAxis]) -> tuple[MeshAxis, ...]:
    if isinstance(given, str):
        raise TypeError(f"local_axes takes a tuple of axes; write local_axes=({given!r},)")
    chosen: list[MeshAxis] = []
    for argument in given:
        axis = mesh.names.get(argument) if isinstance(argument, str) else normalize_axis(argument)
        shown = repr(argument if isinstance(argument, str) else axis)
        if axis is None or axis not in mesh.axes:
            raise ValueError(f"local_axes: {shown} is not an axis of the mesh with size above 1")
        if axis in chosen:
            raise ValueError(f"local_axes: {shown} is given twice")
        chosen.append(axis)
    outermost = mesh.axes[: len(chosen)]
    if set(chosen) != set(outermost):
        names = {axis: name for name, axis in mesh.names.items()}
        raise ValueError(
            "local_axes must be the outermost axes of the mesh, which are, in order: "
            + ", ".join(repr(names.get(axis, axis)) for axis in mesh.axes)
        )
    return outermost


def current_mesh() -> frozenset[MeshAxis] | None:
    """The axes of the current mesh, without those of size 1."""
    mesh = current_scope().mesh
    return None if mesh is None else frozenset(mesh.axes)


def current_mesh_names() -> dict[str, MeshAxis] | None:
    """The named axes of the current mesh, without those of size 1."""
    names = current_mesh_all_names()
    return names and {name: axis for name, axis in names.items() if axis.size() > 1}


def current_mesh_all_names() -> dict[str, MeshAxis] | None:
    """The named axes of the current mesh, with those of size 1."""
    mesh = current_scope().mesh
    return None if mesh is None else dict(mesh.names)
