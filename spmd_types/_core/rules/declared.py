"""The types that a declared equation or collective gives. Pure, and so memoised."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import NamedTuple

from ..axis_types import P, Shard, V, to_local_type
from ..diagnostics.codes import Code
from ..diagnostics.errors import Conflict
from ..mesh import Mesh, move_to_mesh
from ..mesh_axis import MeshAxis, outermost_first, parts_among
from ..tensor_type import UNKNOWN, Content, TensorType
from .equations import Equation, dim_map
from .local import Operand, infer_local
from .moves import Move, apply_move, locate_axis
from .sharding import DimMap, Sharding, propagate, require_specs


class Setting(NamedTuple):
    """All that a rule depends on besides its operands. Unlike a `Mesh`, it keeps no group alive."""

    mesh_axes: tuple[MeshAxis, ...] | None
    local_axes: tuple[MeshAxis, ...]
    local: bool
    strict: bool
    backward: bool

    def is_global(self, axis: MeshAxis) -> bool:
        return not self.local and axis not in self.local_axes

    def on_mesh(self, typ: TensorType, operand: int = 0) -> TensorType:
        if self.mesh_axes is None:
            return typ
        try:
            return move_to_mesh(typ, self.mesh_axes, self.is_global)
        except Conflict as conflict:
            conflict.culprits = (operand,)
            raise


@functools.lru_cache(maxsize=4096)
def infer_equation(
    equation: Equation,
    output: int,
    linear: tuple[frozenset[int], ...],
    operands: tuple[tuple[TensorType, int, bool], ...],
    setting: Setting,
    addends: frozenset[int] = frozenset(),
) -> tuple[TensorType, int]:
    """The type and ndim of one output. An operand is its type, its ndim and `takes_gradient`."""
    dims = dim_map(equation, tuple(ndim for _, ndim, _ in operands), output)
    types = [setting.on_mesh(typ, at) for at, (typ, _, _) in enumerate(operands)]
    result = infer_local(
        [Operand(typ, operand[2]) for typ, operand in zip(types, operands, strict=True)],
        linear,
        setting.mesh_axes or (),
        strict=setting.strict,
        shares_vary=setting.backward,
    )
    spec, partial = _sharding(dims._replace(addends=addends), types, setting)
    result = result.with_axes({axis: P for axis in partial if result.axes.get(axis) is V})
    return _tidy(result.replace(spec=spec)), len(dims.outputs[0])


def _sharding(dims: DimMap, types: Sequence[TensorType], setting: Setting) -> Sharding:
    def follow(types: Sequence[TensorType]) -> Sharding:
        axes = outermost_first({a for typ in types for a in typ.sharded if setting.is_global(a)})
        # What an unknown value was combined with does not say how the outcome is sharded.
        types = [t.without_axes(_unplaced(t)) if t.open else t for t in types]
        require_specs(types, axes)
        return propagate(dims, types, axes)[0]

    types = [UNKNOWN if typ.content is Content.OPAQUE else typ for typ in types]
    # Zeros report a sharding, and that is tried first, but they are not bound by it.
    with contextlib.suppress(Conflict):
        return follow(types)
    return follow([typ.replace(spec=None) if typ.is_zero else typ for typ in types])


def _unplaced(typ: TensorType) -> list[MeshAxis]:
    return [axis for axis, kind in typ.axes.items() if kind is V and axis not in typ.sharded]


@functools.lru_cache(maxsize=4096)
def infer_move(
    typ: TensorType, move: Move, ndim: int, gradless: bool, shares_vary: bool, setting: Setting
) -> tuple[TensorType, TensorType]:
    """The input's type once `src` fills its gaps, and the result's. Raises a `Conflict`.

    With `shares_vary`, a V on a local axis passes for `src=P`, as it does in a real reduction.
    """
    located = typ
    parts: tuple[MeshAxis, ...] = ()
    if move.axis.size() > 1:
        mesh = None if setting.mesh_axes is None else Mesh(setting.mesh_axes)
        if mesh is not None and parts_among(move.axis, mesh.axes):
            located = setting.on_mesh(typ)
        located, parts = locate_axis(located, move.axis, mesh, setting.is_global)
    checked = source = _with_source(located, move, parts, ndim)
    for part in parts:
        if move.src is P and source.known(part) is V and not source.is_zero:
            if not (setting.backward or (shares_vary and not setting.is_global(part))):
                raise _not_pending(source, part)
            checked = checked.with_axes({part: P})
    result = apply_move(
        checked,
        move,
        ndim,
        mesh=None,
        strict=False,
        gradless=gradless,
        # Rules maintain specs in local mode too.
        is_global=lambda axis: bool(parts) and (setting.local or setting.is_global(axis)),
        keep_spec=True,
    )
    return source if located is typ and not typ.is_zero else typ, _tidy(result)


def _with_source(typ: TensorType, move: Move, parts: Sequence[MeshAxis], ndim: int) -> TensorType:
    if typ.content is Content.OPAQUE:
        typ = UNKNOWN
    typ = typ.with_axes({part: to_local_type(move.src) for part in parts if part not in typ.axes})
    unplaced = tuple(part for part in parts if part in _unplaced(typ))
    if not (isinstance(move.src, Shard) and unplaced):
        return typ
    entries = list(typ.spec if typ.spec and len(typ.spec) == ndim else ((),) * ndim)
    entries[move.src.dim] += unplaced
    return typ.replace(spec=tuple(entries))


def _not_pending(typ: TensorType, axis: MeshAxis) -> Conflict:
    return Conflict(
        Code.WRONG_SOURCE,
        f"`{{op}}` was given src=P, but {{0}} is {typ.label(axis)} on `{{axis}}`",
        axis,
        [0],
        help="if the ranks hold shares of one sum, declare src=V",
    )


def _tidy(typ: TensorType) -> TensorType:
    return typ if typ.sharded or typ.spec is None else typ.replace(spec=None)
