"""The two meshes of `parallel_state`. Neither has pipeline stages, which run different code."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..._checker.events import Observer
from ..._checker.loader import observe_every_run
from ..._core.mesh import Mesh
from ..._core.mesh_axis import MeshAxis, flatten_axes, outermost_first
from ..._runtime.mesh.axes import axis_of_group
from ..._runtime.scope import current_scope, enter
from ..._torch.patching import while_checking
from ..sdk import Original, run_unchecked
from .lookup import find

parallel_state = find("parallel_state")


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
    if not parallel_state.model_parallel_is_initialized():
        return None
    try:
        groups = (
            parallel_state.get_data_parallel_group(),
            parallel_state.get_context_parallel_group(),
            parallel_state.get_tensor_model_parallel_group(),
            parallel_state.get_expert_data_parallel_group(),
            parallel_state.get_expert_model_parallel_group(),
            parallel_state.get_expert_tensor_parallel_group(),
        )
        return Axes(*map(axis_of_group, groups))
    except (KeyError, ValueError):  # Megatron still holds groups that have been destroyed.
        return None


def _default_mesh() -> Mesh | None:
    axes = current_axes()
    return None if axes is None else axes.dense_mesh()


class _MeshObserver(Observer):
    def default_mesh(self) -> Mesh | None:
        return _default_mesh()


observe_every_run(_MeshObserver())


def _follow_parallel_state(original: Original, *args: Any, **kwargs: Any) -> None:
    """A command starts checking before the script has made its groups."""
    scope, before = current_scope(), _default_mesh()
    run_unchecked(original, *args, **kwargs)
    if scope.session is not None and scope.mesh in (None, before):
        # It lasts until the enclosing block ends, which restores the scope that it found.
        enter(scope.replace(mesh=_default_mesh())).__enter__()


while_checking.wrap(parallel_state, "initialize_model_parallel")(_follow_parallel_state)
while_checking.wrap(parallel_state, "destroy_model_parallel")(_follow_parallel_state)
