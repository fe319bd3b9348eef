"""What a collective or conversion does to a tensor's type."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..axis_types import AxisType, I, P, PerMeshAxisSpmdType, R, Shard, V, to_local_type
from ..diagnostics.codes import Code
from ..diagnostics.errors import Conflict, RedistributeError, verbatim
from ..mesh import Mesh, move_to_mesh
from ..mesh_axis import MeshAxis, axis_label, parts_among
from ..tensor_type import UNKNOWN, Content, Spec, TensorType
from .local import missing_type, mixed_gradient
from .transitions import REDUCTIONS, redistribution


class Move(NamedTuple):
    """One call of a collective or conversion. All dims are non-negative."""

    op: str
    axis: MeshAxis
    src: PerMeshAxisSpmdType
    dst: PerMeshAxisSpmdType
    removed_dim: int | None = None
    """The dim of the input that is unbound over the ranks."""
    inserted_dim: int | None = None
    """The dim of the output on which the ranks are stacked."""
    average: bool = False


def locate_axis(
    typ: TensorType, axis: MeshAxis, mesh: Mesh | None, is_global: Callable[[MeshAxis], bool]
) -> tuple[TensorType, tuple[MeshAxis, ...]]:
    """`typ`, moved to the mesh if need be, and the axes that make up `axis` in its terms.

    The type may lack some or all of those axes.
    """
    if axis in typ.axes:
        return typ, (axis,)
    if parts := parts_among(axis, typ.axes):
        return typ, parts
    if mesh is not None:
        typ = move_to_mesh(typ, mesh.axes, is_global)
        if parts := parts_among(axis, mesh.axes):
            return typ, parts
    if overlapping := [other for other in typ.axes if not axis.isorthogonal(other)]:
        raise Conflict(
            Code.MESH_MISMATCH,
            f"`{{op}}` runs over `{{axis}}`, but {{0}} is typed on "
            f"`{verbatim(axis_label(overlapping[0]))}`, which overlaps it",
            axis,
            [0],
            help="move it to a mesh that has this axis: reinterpret_mesh(x, mesh)",
        )
    return typ, (axis,)


def apply_move(
    typ: TensorType,
    move: Move,
    ndim: int,
    *,
    mesh: Mesh | None,
    strict: bool,
    gradless: bool,
    is_global: Callable[[MeshAxis], bool],
    keep_spec: bool,
) -> TensorType:
    """The type of the result, for an input of type `typ`. Raises a `Conflict` about operand 0."""
    parts: tuple[MeshAxis, ...] = ()
    if move.axis.size() > 1:
        typ, parts = locate_axis(typ, move.axis, mesh, is_global)
    if typ.content is Content.OPAQUE:
        typ = UNKNOWN
    if strict:
        for part in parts:
            if part not in typ.axes and not (typ.open or typ.is_zero):
                raise missing_type(0, part)
    parts = tuple(part for part in parts if part in typ.axes or typ.open or typ.is_zero)
    for part in parts:
        check_source(typ, move, part, gradless=gradless)
    spec = moved_spec(typ, move, parts, ndim, is_global) if keep_spec else None
    return typ.with_axes(dict.fromkeys(parts, to_local_type(move.dst))).replace(spec=spec)


def check_source(typ: TensorType, move: Move, axis: MeshAxis, *, gradless: bool) -> None:
    found, wanted = typ.known(axis), to_local_type(move.src)
    if axis in typ.mixed:
        raise mixed_gradient(0, axis)
    if found is None or found is wanted or typ.is_zero or (found is V and wanted is P):
        return
    if gradless and found in (R, I) and wanted in (R, I):
        return
    if move.op in REDUCTIONS and found in (R, I):
        if axis in typ.literal:
            return
        if not move.average:
            raise summed_twice(found, axis)
    raise Conflict(
        Code.WRONG_SOURCE,
        f"`{{op}}` was given src={move.src!r}, but {{0}} is {typ.label(axis)} on `{{axis}}`",
        axis,
        [0],
        help=_advice(found, move.dst),
    )


def summed_twice(found: AxisType, axis: MeshAxis) -> Conflict:
    return Conflict(
        Code.SUMMED_TWICE,
        f"`{{op}}` sums {{0}} over `{{axis}}`, where it is already the same on every rank "
        f"({found!r})",
        axis,
        [0],
        why=f"the result would be {axis.size()} times too large",
        help="drop this reduction, or check that it names the right axis",
    )


def _advice(found: AxisType, dst: PerMeshAxisSpmdType) -> str:
    if found is to_local_type(dst):
        return f"it is {found!r} already: drop this call, or check that it names the right axis"
    call = f'{redistribution(found, dst)}(x, "{{axis}}", src={found!r}, dst={dst!r})'
    return f"to get {dst!r}, call {call}"


def moved_spec(
    typ: TensorType,
    move: Move,
    parts: Sequence[MeshAxis],
    ndim: int,
    is_global: Callable[[MeshAxis], bool],
) -> Spec | None:
    """The spec of the result, where `parts` are the axes of `typ` that the move covers."""
    tracked = [part for part in parts if is_global(part)]
    if tracked and len(tracked) < len(parts):
        raise Conflict(
            Code.MESH_MISMATCH,
            "`{op}` runs over `{axis}`, which spans both local and global axes",
            move.axis,
            help="run it over each of them in turn",
        )
    if typ.spec is None and not (tracked and isinstance(move.dst, Shard)):
        return None
    if not parts and move.removed_dim != move.inserted_dim and any(map(is_global, typ.sharded)):
        raise Conflict(
            Code.WRONG_SHARD_DIM,
            "`{op}` adds or removes a dim of {0}, which is sharded but has no type on `{axis}`",
            move.axis,
            [0],
            help="use the S(d) form, which keeps the number of dims",
        )
    if tracked and not typ.is_zero:
        _check_sharding(typ, move, [part for part in tracked if part in typ.axes])
    entries = [tuple(a for a in entry if a not in parts) for entry in typ.spec or ((),) * ndim]
    if move.removed_dim is not None and (removed := entries.pop(move.removed_dim)):
        raise Conflict(
            Code.NEEDS_WHOLE_DIM,
            f"`{{op}}` unbinds dim {move.removed_dim} of {{0}}, which `{{axis}}` shards",
            removed[0],
            [0],
        )
    if move.inserted_dim is not None:
        entries.insert(move.inserted_dim, ())
    if isinstance(move.dst, Shard):
        entries[move.dst.dim] += tuple(tracked)
    return tuple(entries)


def _check_sharding(typ: TensorType, move: Move, parts: Sequence[MeshAxis]) -> None:
    for part in parts:
        if move.src is P and part in typ.sharded:
            raise Conflict(
                Code.WRONG_SOURCE,
                f"`{{op}}` was given src=P, but {{0}} is {typ.label(part)} on `{{axis}}`",
                part,
                [0],
                why="the sum would add unrelated pieces of the tensor to each other",
                help=f'to join the pieces, call all_gather(x, "{{axis}}", src={typ.label(part)}, '
                "dst=R); to sum them, pass src=V",
            )
        unsaid = typ.open and part not in typ.sharded
        if isinstance(move.src, Shard) and typ.sharded.get(part) != move.src.dim and not unsaid:
            raise Conflict(
                Code.WRONG_SHARD_DIM,
                f"`{{op}}` was given src={move.src!r}, but {{0}} is {typ.label(part)} "
                "on `{axis}`",
                part,
                [0],
                help=f"pass src={typ.label(part)}",
            )
    if isinstance(move.src, Shard) and parts and typ.spec and parts[0] in typ.sharded:
        entry = typ.spec[move.src.dim]
        if entry[-len(parts) :] != tuple(parts):
            order = verbatim(" then ".join(f"`{axis_label(axis)}`" for axis in entry))
            raise Conflict(
                Code.SHARD_ORDER,
                f"`{{op}}` takes `{{axis}}` off dim {move.src.dim} of {{0}}, "
                f"which is split by {order}",
                move.axis,
                [0],
                why="the pieces would come together out of order",
                help="take the innermost axis off first",
                error_class=RedistributeError,
            )
