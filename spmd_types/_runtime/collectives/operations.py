"""The public operations. V stacks and unbinds; `S(d)` concatenates and splits."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Literal

import torch

from ..._core.axis_types import I, P, PerMeshAxisSpmdType, R, Shard, V
from ..mesh.axes import DeviceMeshAxis
from ..tracebacks import api_boundary
from .call import CollectiveOptions
from .invoke import invoke
from .layouts import MeshLayout, reshard
from .preparation import GivenDims


@api_boundary
def all_reduce(
    x: torch.Tensor,
    axis: DeviceMeshAxis,
    *,
    src: PerMeshAxisSpmdType = P,
    dst: PerMeshAxisSpmdType,
    op: Literal["sum", "avg"] = "sum",
    inplace: bool = False,
    op_dtype: torch.dtype | None = None,
    out_dtype: torch.dtype | None = None,
    async_op: bool = False,
    backward_options: Mapping[str, object] | None = None,
) -> torch.Tensor:
    """Sum or average `x` over the ranks of `axis`, giving R or I.

    `op="avg"` divides by the number of ranks, in forward and in backward. `inplace` overwrites and
    returns `x`. Otherwise `async_op` returns a tensor that waits at its first use, and averaging or
    casting the result counts as a use.
    """
    options = CollectiveOptions(op_dtype, out_dtype, async_op, backward_options)
    return invoke("all_reduce", x, axis, src, dst, options, reduction=op, inplace=inplace)


@api_boundary
def all_gather(
    x: torch.Tensor,
    axis: DeviceMeshAxis,
    *,
    src: PerMeshAxisSpmdType = V,
    dst: PerMeshAxisSpmdType,
    gather_dim: int | None = None,
    split_sizes: Sequence[int] | None = None,
    op_dtype: torch.dtype | None = None,
    out_dtype: torch.dtype | None = None,
    async_op: bool = False,
    backward_options: Mapping[str, object] | None = None,
) -> torch.Tensor:
    """Stack (V) or concatenate (`S(d)`) every rank's `x`, giving R or I.

    V is stacked on `gather_dim`, which defaults to 0. With `S(d)`, `split_sizes` gives each rank's
    extent along `d`, and pieces travel padded to the longest. `async_op` is as in `all_reduce`,
    and needs even `S(d)` pieces.
    """
    options = CollectiveOptions(op_dtype, out_dtype, async_op, backward_options)
    layout = GivenDims(None, gather_dim, None, split_sizes)
    return invoke("all_gather", x, axis, src, dst, options, layout)


@api_boundary
def reduce_scatter(
    x: torch.Tensor,
    axis: DeviceMeshAxis,
    *,
    src: PerMeshAxisSpmdType = P,
    dst: PerMeshAxisSpmdType = V,
    op: Literal["sum", "avg"] = "sum",
    scatter_dim: int | None = None,
    split_sizes: Sequence[int] | None = None,
    op_dtype: torch.dtype | None = None,
    out_dtype: torch.dtype | None = None,
    async_op: bool = False,
    backward_options: Mapping[str, object] | None = None,
) -> torch.Tensor:
    """Sum or average `x` over ranks, and keep this rank's index (V) or piece (`S(d)`).

    The index is of `scatter_dim`, which defaults to 0. `op` is as in `all_reduce`, and
    `split_sizes` and `async_op` are as in `all_gather`.
    """
    options = CollectiveOptions(op_dtype, out_dtype, async_op, backward_options)
    layout = GivenDims(scatter_dim, None, split_sizes, None)
    return invoke("reduce_scatter", x, axis, src, dst, options, layout, reduction=op)


@api_boundary
def all_to_all(
    x: torch.Tensor,
    axis: DeviceMeshAxis,
    *,
    src: PerMeshAxisSpmdType = V,
    dst: PerMeshAxisSpmdType = V,
    split_dim: int | None = None,
    concat_dim: int | None = None,
    output_split_sizes: Sequence[int] | None = None,
    input_split_sizes: Sequence[int] | None = None,
    op_dtype: torch.dtype | None = None,
    out_dtype: torch.dtype | None = None,
    async_op: bool = False,
    backward_options: Mapping[str, object] | None = None,
) -> torch.Tensor:
    """Send piece k of `x` to rank k, and join the pieces that arrive.

    V to V         unbinds `split_dim`, and stacks on `concat_dim`. Both default to 0.
    S(i) to S(j)   cuts dim j, and concatenates along i.
    S(i) to V      cuts dim i, and concatenates along `concat_dim`.
    V to S(j)      cuts `split_dim`, and concatenates along j.

    `input_split_sizes` and `output_split_sizes` are the rows sent to and received from each rank.
    """
    options = CollectiveOptions(op_dtype, out_dtype, async_op, backward_options)
    layout = GivenDims(split_dim, concat_dim, input_split_sizes, output_split_sizes)
    return invoke("all_to_all", x, axis, src, dst, options, layout)


@api_boundary
def convert(
    x: torch.Tensor,
    axis: DeviceMeshAxis,
    *,
    src: PerMeshAxisSpmdType,
    dst: PerMeshAxisSpmdType,
    expert_mode: bool = False,
    op_dtype: torch.dtype | None = None,
    out_dtype: torch.dtype | None = None,
    async_op: bool = False,
    backward_options: Mapping[str, object] | None = None,
) -> torch.Tensor:
    """Change the type without communicating. The meaning stays; the local data may change.

    Types             Forward                           Backward
    I to R            nothing                           all_reduce
    R to I *          nothing                           keep on rank 0, zeros elsewhere
    I to V or S(d)    keep this rank's index or piece   all_gather
    R to V or S(d)    keep this rank's index or piece   put it among zeros
    R to P            keep on rank 0, zeros elsewhere   the same
    I to P *          keep on rank 0, zeros elsewhere   nothing
    V or S(d) to P *  put it among zeros                keep this rank's index or piece

    Pairs marked * are rarely what is meant, and need `expert_mode=True`.
    """
    options = CollectiveOptions(op_dtype, out_dtype, async_op, backward_options)
    return invoke("convert", x, axis, src, dst, options, expert_mode=expert_mode)


@api_boundary
def reinterpret(
    x: torch.Tensor,
    axis: DeviceMeshAxis,
    *,
    src: PerMeshAxisSpmdType,
    dst: PerMeshAxisSpmdType,
    expert_mode: bool = False,
    op_dtype: torch.dtype | None = None,
    out_dtype: torch.dtype | None = None,
    async_op: bool = False,
    backward_options: Mapping[str, object] | None = None,
) -> torch.Tensor:
    """Change the type without communicating. The local data stays; the meaning may change.

    Types               The value now means          Backward
    V to P              the sum over ranks           nothing
    R to V *, I to V    one copy for each rank       nothing from R; all_reduce from I
    R to P *, I to P    N times as much, on N ranks  nothing from R; all_reduce from I
    R to I *, I to R *  the same                     as `convert`

    Pairs marked * are rarely what is meant, and need `expert_mode=True`.
    """
    options = CollectiveOptions(op_dtype, out_dtype, async_op, backward_options)
    return invoke("reinterpret", x, axis, src, dst, options, expert_mode=expert_mode)


@api_boundary
def redistribute(
    x: torch.Tensor,
    axis: DeviceMeshAxis | None = None,
    *,
    src: PerMeshAxisSpmdType | MeshLayout,
    dst: PerMeshAxisSpmdType | MeshLayout,
    op_dtype: torch.dtype | None = None,
    out_dtype: torch.dtype | None = None,
    async_op: bool = False,
    backward_options: Mapping[str, object] | None = None,
) -> torch.Tensor:
    """Go from `src` to `dst` by whichever operation keeps the meaning.

    Without `axis`, each is a `PartitionSpec`, a dict of types, or both, and the move is planned
    over all their axes. An axis that only one side mentions is R on the other, and an axis that
    neither mentions is left alone.

    The plan is greedy. It slices and scatters first, exchanges where it can, gathers last, and
    all-reduces where the local tensor is smallest. Axes that move together on one dim must nest in
    the order of the mesh. No group is ever created, since every rank would have to take part.
    """
    options = CollectiveOptions(op_dtype, out_dtype, async_op, backward_options)
    if axis is None:
        return reshard(x, src, dst, options)
    return invoke("redistribute", x, axis, src, dst, options)  # type: ignore[arg-type]


@api_boundary
def shard(
    x: torch.Tensor,
    axis: DeviceMeshAxis,
    *,
    src: PerMeshAxisSpmdType,
    dst: PerMeshAxisSpmdType,
    op_dtype: torch.dtype | None = None,
    out_dtype: torch.dtype | None = None,
    async_op: bool = False,
    backward_options: Mapping[str, object] | None = None,
) -> torch.Tensor:
    """Keep this rank's piece: `convert` to `S(d)`."""
    options = CollectiveOptions(op_dtype, out_dtype, async_op, backward_options)
    if not isinstance(dst, Shard):
        raise ValueError(f"shard: `dst` must be S(d), got {dst!r}; use convert")
    return invoke("convert", x, axis, src, dst, options, expert_mode=False)


@api_boundary
def unshard(
    x: torch.Tensor,
    axis: DeviceMeshAxis,
    *,
    src: PerMeshAxisSpmdType,
    dst: PerMeshAxisSpmdType,
    op_dtype: torch.dtype | None = None,
    out_dtype: torch.dtype | None = None,
    async_op: bool = False,
    backward_options: Mapping[str, object] | None = None,
) -> torch.Tensor:
    """Concatenate every rank's piece: `all_gather` from `S(d)`."""
    options = CollectiveOptions(op_dtype, out_dtype, async_op, backward_options)
    if not isinstance(src, Shard):
        raise ValueError(f"unshard: `src` must be S(d), got {src!r}; use all_gather")
    return invoke("all_gather", x, axis, src, dst, options)


@api_boundary
def invariant_to_replicate(
    x: torch.Tensor,
    axis: DeviceMeshAxis,
    *,
    op_dtype: torch.dtype | None = None,
    out_dtype: torch.dtype | None = None,
    async_op: bool = False,
    backward_options: Mapping[str, object] | None = None,
) -> torch.Tensor:
    """`convert` from I to R: nothing in forward, and an all-reduce in backward."""
    options = CollectiveOptions(op_dtype, out_dtype, async_op, backward_options)
    return invoke("convert", x, axis, I, R, options)
