"""What the arguments of `assert_type` come to. A model makes the same few calls at every step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Final

from ..._core.mesh import Mesh
from ..._core.mesh_axis import MeshAxis
from ..._core.tensor_type import TensorType
from ..scope import current_scope
from ..specs import PartitionSpec, SpmdType, entry_axes, merge_parts, resolve_declaration

_MOST_KNOWN: Final = 4096
_NO_MESH: Final = Mesh(())

_known: Final[dict[tuple[Any, ...], tuple[Any, TensorType]]] = {}
"""Each type, with the names of the mesh in which it was resolved."""


def declared_type(parts: Sequence[Any], spec: PartitionSpec | None, ndim: int) -> TensorType:
    mesh = current_scope().mesh
    tokens: list[Any] = [mesh and mesh.key, ndim, type(spec), spec]
    for part in parts:
        if (kind := type(part)) is dict:
            tokens += kind, *part.items()
        elif kind is SpmdType:
            tokens += kind, *part.local_type.items(), type(part.partition_spec), part.partition_spec
        elif hasattr(part, "items"):
            return _resolve(parts, spec, ndim)[0]
        else:
            tokens += kind, part
    key, names = tuple(tokens), (mesh or _NO_MESH).names
    try:
        known = _known.get(key)
    except TypeError:  # Something is not hashable, such as a list in a spec.
        return _resolve(parts, spec, ndim)[0]
    if known is not None and known[0] == names:
        return known[1]
    typ, holds_groups = _resolve(parts, spec, ndim)
    if not holds_groups:  # A key would keep them alive.
        if len(_known) >= _MOST_KNOWN:
            _known.clear()
        _known[key] = names, typ
    return typ


def _resolve(
    parts: Sequence[Any], spec: PartitionSpec | None, ndim: int
) -> tuple[TensorType, bool]:
    """The type, and whether some axis is given as a process group."""
    if all(part is None or isinstance(part, PartitionSpec) for part in parts):
        raise TypeError("assert_type needs a type; pass {} to give only a PartitionSpec")
    if spec is not None and not isinstance(spec, PartitionSpec):
        raise TypeError(f"partition_spec must be a PartitionSpec, got {spec!r}")
    types, spec = merge_parts((*parts, spec))
    typ = resolve_declaration(types, spec, ndim)
    axes = (*types, *(axis for entry in spec or () for axis in entry_axes(entry)))
    return typ, not all(isinstance(axis, (str, MeshAxis)) for axis in axes)
