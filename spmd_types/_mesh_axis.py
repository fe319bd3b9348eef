"""PyTorch's FSDP imports `flatten_axes` from this path."""

from ._core.mesh_axis import flatten_axes
from .types import MeshAxis

__all__ = ["MeshAxis", "flatten_axes"]
