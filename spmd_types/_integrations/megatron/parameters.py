"""The types of parameters, buffers and batches, read from Megatron's attributes and conventions."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Final

from torch import Tensor, nn

from ..._core.axis_types import AxisType, I, R, V
from ..._core.mesh import Mesh
from ..._core.mesh_axis import MeshAxis
from ..._core.tensor_type import EMPTY
from .. import sdk
from .meshes import Axes
from .package import megatron

_ORIGIN: Final = "typed from Megatron's attributes"
_MoELayer: Final = megatron.find_class("transformer.moe.moe_layer:BaseMoELayer")
# With `perform_initialization=False`, their weights are given no attributes.
_WEIGHT_DIMS: Final = {
    megatron.find_class("tensor_parallel.layers:VocabParallelEmbedding"): 0,
    megatron.find_class("tensor_parallel.layers:ColumnParallelLinear"): 0,
    megatron.find_class("tensor_parallel.layers:RowParallelLinear"): 1,
}


def declare_state(root: nn.Module, axes: Axes, mesh: Mesh) -> None:
    """Type what `root` holds, on the axes on which the program has not."""
    experts = {id(module) for module in _expert_modules(root)}
    for path, module in root.named_modules():
        own_mesh = axes.expert_mesh(mesh) if id(module) in experts else mesh
        for name, parameter in module.named_parameters(recurse=False):
            if sdk.is_dtensor(parameter):
                continue
            dim = _sharded_dim(module, name, parameter)
            if id(module) in experts:
                _declare(parameter, own_mesh, {axes.ep: V, axes.etp: V}, axes.etp, dim)
            else:
                kind = _replica_kind(path, parameter) if dim is None else V
                _declare(parameter, own_mesh, {axes.tp: kind}, axes.tp, dim)
        for value in (*module._buffers.values(), *vars(module).values()):
            if (
                isinstance(value, Tensor)
                and sdk.own_type(value) is None
                and not value.requires_grad
            ):
                sdk.assume(value, own_mesh.axes, R, "taken to be replicated", loose=True)


def declare_batch(tensor: Tensor, axes: Axes, mesh: Mesh) -> None:
    """The ranks of a tensor-parallel group are given the same batch, and the others their own."""
    for axis in mesh.axes:
        sdk.assume(tensor, [axis], R if axis <= axes.tp else V, "given to a Megatron model")


def declare_stage_input(tensor: Tensor, axes: Axes, mesh: Mesh, sequence_parallel: bool) -> None:
    """The hidden states that the previous pipeline stage has sent."""
    kinds = {axes.dp: V, axes.cp: V, axes.tp: V if sequence_parallel else I}
    _declare(tensor, mesh, kinds, axes.tp, 0 if sequence_parallel else None)


def _expert_modules(root: nn.Module) -> Iterator[nn.Module]:
    for module in root.modules():
        if isinstance(module, _MoELayer) and module.experts is not None:
            yield from module.experts.modules()
        elif getattr(module, "is_expert", False) is True:
            yield module


def _sharded_dim(module: nn.Module, name: str, parameter: Any) -> int | None:
    if getattr(parameter, "tensor_model_parallel", False):
        return int(parameter.partition_dim % parameter.ndim)
    dims = (dim for cls, dim in _WEIGHT_DIMS.items() if isinstance(module, cls))
    return next(dims, None) if name == "weight" else None


def _replica_kind(path: str, parameter: Tensor) -> AxisType:
    """R if `finalize_model_grads` is to sum its gradient over `tp`; if not, it must be I."""
    is_per_head = "q_layernorm" in path or "k_layernorm" in path
    return R if is_per_head or getattr(parameter, "sequence_parallel", False) else I


def _declare(
    parameter: Tensor, mesh: Mesh, kinds: dict[MeshAxis, AxisType], split: MeshAxis, dim: int | None
) -> None:
    declared = (sdk.own_type(parameter) or EMPTY).firm().certain().axes
    for axis in mesh.axes:
        kind = next((kind for group, kind in kinds.items() if axis <= group), R)
        sdk.assume(parameter, [axis], kind, _ORIGIN)
    if dim is not None and split not in declared:
        sdk.assume_sharded(parameter, split, dim, _ORIGIN)
