"""The two meshes of `parallel_state`. Neither has pipeline stages, which run different code."""

from __future__ import annotations

from typing import Any, Final, NamedTuple

from ..._core.mesh import Mesh
from ..._core.mesh_axis import MeshAxis, flatten_axes, outermost_first
from .. import sdk
from ..sdk import Original
from .package import megatron

_is_initialized: Final = megatron.find("parallel_state:model_parallel_is_initialized")
_stages: Final = megatron.find("parallel_state:get_pipeline_model_parallel_group")
_GROUPS: Final = [
    megatron.find(f"parallel_state:get_{name}_parallel_group")
    for name in ("data", "context", "tensor_model", "expert_data", "expert_model", "expert_tensor")
]
"""What gives the group of each of `Axes`."""


class Axes(NamedTuple):
    dp: MeshAxis
    cp: MeshAxis
    tp: MeshAxis
    edp: MeshAxis
    ep: MeshAxis
    etp: MeshAxis

    def dense_mesh(self) -> Mesh:
        # Each data-parallel rank has its own loss, and no one tensor spans them.
        return self._mesh("dp", "cp", "tp", local=(self.dp, self.cp))

    def expert_mesh(self, around: Mesh) -> Mesh:
        """The experts' factoring of the ranks of `around`, or itself if it spans other ranks."""
        mesh = self._mesh("edp", "ep", "etp")
        return mesh if flatten_axes(mesh.axes) is flatten_axes(around.axes) else around

    def _mesh(self, *names: str, local: tuple[MeshAxis, ...] = ()) -> Mesh:
        named = {name: getattr(self, name) for name in names}
        axes = outermost_first(axis for axis in named.values() if axis.size() > 1)
        return Mesh(axes, tuple(axis for axis in axes if axis in local), named)


def current_axes() -> Axes | None:
    """None until `initialize_model_parallel` has been called."""
    if not (all(_GROUPS) and _is_initialized and _is_initialized()):
        return None
    try:
        return Axes(*(sdk.axis_of_group(group()) for group in _GROUPS))
    except (KeyError, ValueError):  # Megatron still holds groups that have been destroyed.
        return None


def pipeline_group() -> Any:
    """None until `initialize_model_parallel` has been called."""
    return _stages() if _stages and current_axes() else None


def _default_mesh() -> Mesh | None:
    axes = current_axes()
    return None if axes is None else axes.dense_mesh()


class _MeshObserver(sdk.Observer):
    def default_mesh(self) -> Mesh | None:
        return _default_mesh()


megatron.observe(_MeshObserver())


@megatron.patch("parallel_state", "initialize_model_parallel", "destroy_model_parallel")
def _follow_parallel_state(original: Original, *args: Any, **kwargs: Any) -> None:
    """A command starts checking before the script has made its groups."""
    scope, before = sdk.current_scope(), _default_mesh()
    sdk.run_unchecked(original, *args, **kwargs)
    if scope.session is not None and scope.mesh in (None, before):
        # It lasts until the enclosing block ends, which restores the scope that it found.
        sdk.enter(scope.replace(mesh=_default_mesh())).__enter__()
