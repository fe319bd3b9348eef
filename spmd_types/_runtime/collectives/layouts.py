"""`redistribute` between two layouts over several axes."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import torch
import torch.distributed as dist

from ..._core.axis_types import PerMeshAxisSpmdType, R, V
from ..._core.diagnostics.codes import Code
from ..._core.diagnostics.errors import refusal
from ..._core.mesh import Mesh, require_orthogonal
from ..._core.mesh_axis import MeshAxis, axis_label, flatten_axes
from ..._core.rules import resharding
from ..._core.rules.resharding import Placement
from ..._core.tensor_type import TensorType
from ..control import is_checking
from ..dynamo_constants import foldable
from ..memory import type_of
from ..mesh.axes import axis_of_group, normalize_axis
from ..naming import quoted_name
from ..scope import Scope, current_scope, fail
from ..specs import PartitionSpec, SpmdType, entry_axes, merge_parts, resolve_declaration
from . import arguments
from .call import CollectiveOptions
from .invoke import cast, invoke

MeshLayout: TypeAlias = (
    PartitionSpec
    | SpmdType
    | Mapping[Any, PerMeshAxisSpmdType]
    | tuple[Mapping[Any, PerMeshAxisSpmdType], PartitionSpec | None]
)

_DYNAMO_SEES_ROOT_MESH = torch.__version__ >= "2.13"


def reshard(x: torch.Tensor, src: Any, dst: Any, options: CollectiveOptions) -> torch.Tensor:
    arguments.require_local_tensor("redistribute", x)
    options = arguments.resolve_options("redistribute", options)
    scope, shape = current_scope(), x.shape
    src, dst = _parts(src, "src"), _parts(dst, "dst")
    groups = _flattened_groups(scope.mesh)
    steps, before, after = _plan(src, dst, len(shape), tuple(groups))
    for types, spec in (src, dst):
        for axis in [*types, *(axis for entry in spec or () for axis in entry_axes(entry))]:
            groups[normalize_axis(axis)] = arguments.resolve_group("redistribute", axis, scope.mesh)
    for dim, size in enumerate(shape):
        if size * before[dim] % after[dim] != 0:
            raise ValueError(
                f"redistribute: dim {dim} has size {size * before[dim]} over all ranks, "
                f"which the {after[dim]} ranks that `dst` puts on it cannot share evenly"
            )
    if is_checking(scope):
        _check_source(scope, x, resolve_declaration(src[0], src[1], len(shape)))
    for at, (axis, old, new) in enumerate(steps):
        chosen = _options_of_step(options, first=at == 0, last=at == len(steps) - 1)
        x = invoke("redistribute", x, groups[axis], old, new, chosen)
    return x if steps else cast(x, options)


def _parts(layout: Any, what: str) -> tuple[Any, Any]:
    if isinstance(layout, PartitionSpec):
        return {}, layout
    if isinstance(layout, SpmdType):
        return layout.local_type, layout.partition_spec
    types, spec = layout if isinstance(layout, tuple) and len(layout) == 2 else (layout, None)
    if isinstance(types, Mapping) and (spec is None or isinstance(spec, PartitionSpec)):
        return types, spec
    raise TypeError(
        f"redistribute needs an `axis` to go with {what}={layout!r}; without one, `{what}` must be "
        "a PartitionSpec, a dict from axis to type, a pair of those, or an SpmdType"
    )


def _flattened_groups(mesh: Mesh | None) -> dict[MeshAxis, Any]:
    """The groups that span several dims. Creating one would need every rank to come this way."""
    if mesh is None or mesh.device_mesh is None:
        return {}
    if torch.compiler.is_compiling() and not _DYNAMO_SEES_ROOT_MESH:
        return {}
    root = mesh.device_mesh._get_root_mesh()
    groups = [flat.get_group() for flat in root._flatten_mapping.values()]
    # The default group may be one for the CPU, beside a mesh on GPUs.
    if torch.compiler.is_compiling() or dist.get_backend() == dist.get_backend(root.get_group(0)):
        groups.insert(0, dist.group.WORLD)
    return {axis_of_group(group): group for group in groups}


@foldable
def _plan(src: Any, dst: Any, ndim: int, flattened: tuple[MeshAxis, ...]) -> Any:
    """The steps, and the number of pieces into which each dim is cut before and after."""
    before, after = (resolve_declaration(*merge_parts(side), ndim) for side in (src, dst))
    mesh = current_scope().mesh
    if mesh is not None and mesh.local_axes:  # No collective may span local and global axes.
        local = flatten_axes(mesh.local_axes)
        flattened = tuple(axis for axis in flattened if axis <= local or axis.isorthogonal(local))
    return _plan_resolved(before, after, ndim, flattened)


@functools.lru_cache(maxsize=1024)
def _plan_resolved(
    src: TensorType, dst: TensorType, ndim: int, flattened: tuple[MeshAxis, ...]
) -> Any:
    require_orthogonal({*src.axes, *dst.axes})
    types = dict.fromkeys((*src.axes, *dst.axes), R)
    for axis in types:
        unplaced = [typ.axes.get(axis) is V and axis not in typ.sharded for typ in (src, dst)]
        if any(unplaced) and not all(unplaced):
            name = axis_label(axis)
            raise ValueError(
                f"redistribute: `{'src' if unplaced[0] else 'dst'}` is V on `{name}`, which does "
                "not say which dim is sharded; write S(dim)"
            )
    before, after = (Placement({**types, **t.axes}, t.spec or ((),) * ndim) for t in (src, dst))
    steps = tuple(map(tuple, resharding.plan(before, after, flattened)))
    return steps, tuple(map(_pieces, before.spec)), tuple(map(_pieces, after.spec))


def _pieces(entry: Sequence[MeshAxis]) -> int:
    return math.prod(axis.size() for axis in entry)


def _check_source(scope: Scope, x: torch.Tensor, claimed: TensorType) -> None:
    """Each step checks its own axis, but an axis that stays where it is has no step."""
    found = type_of(x)
    if found is None or found.is_zero:
        return
    for axis, dim in claimed.sharded.items():
        elsewhere = scope.is_global(axis) and found.sharded.get(axis, dim) != dim
        if found.known(axis) is not None and (found.axes[axis] is not V or elsewhere):
            message = (
                f"`redistribute` was given a `src` that is S({dim}) on `{axis_label(axis)}`, "
                f"but {quoted_name(x, 'the tensor')} is {found.label(axis)} there"
            )
            fail(scope, refusal(Code.WRONG_SOURCE, message, axis=axis))


def _options_of_step(options: CollectiveOptions, *, first: bool, last: bool) -> CollectiveOptions:
    """Every step runs in `op_dtype`; the rest concerns the final result, forward or backward."""
    backward = options.backward_options
    if backward is not None and not first:
        backward = {key: backward[key] for key in backward if key not in ("out_dtype", "async_op")}
    if last:
        return CollectiveOptions(options.op_dtype, options.out_dtype, options.async_op, backward)
    return CollectiveOptions(options.op_dtype, None, False, backward)
