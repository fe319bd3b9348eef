"""Resolving and validating arguments, before any data moves."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from ..._core.axis_types import PerMeshAxisSpmdType, Shard
from ..._core.mesh import Mesh
from ..._core.mesh_axis import MeshAxis
from ..mesh.axes import Backend, DeviceMeshAxis
from ..specs import require_type, resolve_dim
from ..tags import is_dtensor
from .call import CollectiveOptions


def require_local_tensor(op: str, x: object) -> None:
    if not isinstance(x, torch.Tensor):
        found = "None" if x is None else type(x).__name__
        raise TypeError(f"{op}: `x` must be a tensor, got {found}")
    if not torch.compiler.is_compiling() and is_dtensor(x):
        raise TypeError(f"{op}: `x` is a DTensor; pass x.to_local(), or use spmd_redistribute")


def resolve_group(op: str, axis: DeviceMeshAxis, mesh: Mesh | None) -> Any:
    """The process group that an axis argument stands for."""
    if isinstance(axis, ProcessGroup):
        return axis
    if not isinstance(axis, (str, MeshAxis)):
        if Backend.dist is not torch.distributed:
            return axis
        advice = "; pass mesh.get_group()" if isinstance(axis, DeviceMesh) else ""
        raise TypeError(
            f"{op}: `axis` must be a ProcessGroup, or a name or MeshAxis of the current mesh, "
            f"got {type(axis).__name__}{advice}"
        )
    if mesh is None or mesh.device_mesh is None:
        raise RuntimeError(
            f"{op}: there is no process group for axis {axis!r}, because no DeviceMesh is set; "
            "run this under `with set_current_mesh(device_mesh):`, or pass the group"
        )
    for name, named in mesh.names.items():
        if name == axis if isinstance(axis, str) else named is axis:
            return mesh.device_mesh.get_group(name)
    known = ", ".join(map(repr, mesh.names))
    raise RuntimeError(f"{op}: unknown axis {axis!r}: the current mesh has {known}")


def resolve_type(op: str, what: str, typ: PerMeshAxisSpmdType, ndim: int) -> PerMeshAxisSpmdType:
    if not isinstance(typ, Shard):
        require_type(typ, f"{op}: `{what}`")
    elif not 0 <= typ.dim < ndim:
        return Shard(resolve_dim(typ.dim, ndim, f"{op}: {what}=S({typ.dim})"))
    return typ


def choose_dim(op: str, what: str, given: int | None, typ: PerMeshAxisSpmdType, ndim: int) -> int:
    """The dim that `typ` fixes, or else the one given, or else 0."""
    dim = typ.dim if isinstance(typ, Shard) else 0
    if given is None:
        if ndim == 0:
            raise ValueError(f"{op}: `x` has no dims, so it cannot be divided among the ranks")
        return dim
    if not isinstance(given, int) or isinstance(given, bool):
        raise TypeError(f"{op}: `{what}` must be an int, got {given!r}")
    if not -ndim <= given < ndim:
        raise IndexError(f"{op}: {what}={given} is out of range for a tensor with {ndim} dims")
    if isinstance(typ, Shard) and given % ndim != dim:
        raise ValueError(f"{op}: {what}={given} contradicts {typ!r}; leave it out")
    return given % ndim


def require_even(
    op: str, shape: Sequence[int], dim: int, ranks: int, stacked: bool, error: type[Exception]
) -> None:
    if stacked and shape[dim] != ranks:
        raise error(
            f"{op}: V gives each rank one index of dim {dim}, which must then have size {ranks}, "
            f"but `x` has shape {tuple(shape)}; to cut the dim into pieces, use S({dim})"
        )
    if shape[dim] % ranks != 0:
        raise error(
            f"{op}: dim {dim} of `x` has size {shape[dim]}, which {ranks} ranks cannot share evenly"
        )


def resolve_sizes(
    op: str, what: str, sizes: Sequence[int], ranks: int, total: int | None = None
) -> list[int]:
    """A copy of `sizes`, which the caller may change before backward runs."""
    if not isinstance(sizes, (list, tuple)) or not all(
        isinstance(size, (int, torch.SymInt)) for size in sizes
    ):
        raise TypeError(f"{op}: `{what}` must be a list of ints, got {sizes!r}")
    if len(sizes) != ranks:
        raise ValueError(f"{op}: `{what}` has {len(sizes)} entries, but the axis has {ranks} ranks")
    # Symbolic sizes may depend on data, or differ between simulated ranks.
    if not torch.compiler.is_compiling() and all(isinstance(size, int) for size in sizes):
        if min(sizes) < 0:
            raise ValueError(f"{op}: `{what}` has a negative entry: {sizes!r}")
        if isinstance(total, int) and sum(sizes) != total:
            raise ValueError(
                f"{op}: `{what}` adds up to {sum(sizes)}, but that dim of `x` has size {total}"
            )
    return list(sizes)


def resolve_options(op: str, options: CollectiveOptions) -> CollectiveOptions:
    """`options`, with a copy of `backward_options`."""
    _require_dtype(op, "op_dtype", options.op_dtype)
    _require_dtype(op, "out_dtype", options.out_dtype)
    given = options.backward_options
    if given is None:
        return options
    if not isinstance(given, Mapping):
        raise TypeError(f"{op}: `backward_options` must be a dict, got {given!r}")
    for key in given:
        if key not in CollectiveOptions._fields:
            known = ", ".join(CollectiveOptions._fields)
            raise ValueError(f"{op}: `backward_options` takes {known}; got {key!r}")
    nested = resolve_options(f"{op}, in `backward_options`", CollectiveOptions(**given))
    copy = {**given, "backward_options": nested.backward_options}
    return CollectiveOptions(options.op_dtype, options.out_dtype, options.async_op, copy)


def _require_dtype(op: str, what: str, dtype: object) -> None:
    if dtype is not None and not isinstance(dtype, torch.dtype):
        raise TypeError(f"{op}: `{what}` must be a torch.dtype, got {dtype!r}")


def require_backward_dtype(
    op: str, x: torch.Tensor, given: torch.dtype, options: CollectiveOptions
) -> None:
    """Nobody should sum gradients in low precision without having chosen to."""
    for dtype in (given, options.op_dtype, options.out_dtype):
        if dtype is not None and dtype.itemsize < 4 and x.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{op}: its backward sums {dtype} gradients over ranks; say in which dtype, "
                'such as backward_options={"op_dtype": torch.float32}'
            )


def require_divisible_dtype(op: str, dtype: torch.dtype) -> None:
    if not (dtype.is_floating_point or dtype.is_complex):
        raise ValueError(f'{op}: op="avg" cannot run in {dtype}; pass op_dtype=torch.float32')


def require_writable(x: torch.Tensor) -> None:
    # Autograd would say so too, but only after the values had been overwritten.
    if not torch.compiler.is_compiling() and x.requires_grad and torch.is_grad_enabled():
        base = x if x._base is None else x._base
        if base.is_leaf:
            raise RuntimeError(
                "all_reduce: inplace=True cannot overwrite a leaf that requires grad, "
                "or a view of one"
            )
