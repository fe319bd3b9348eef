"""Meshes, and how a type moves from one factoring of the ranks to another."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from .axis_types import AxisType
from .diagnostics.codes import Code
from .diagnostics.errors import Conflict, refusal, verbatim
from .mesh_axis import MeshAxis, axis_label, flatten_axes, outermost_first
from .tensor_type import Spec, TensorType

Run: TypeAlias = tuple[MeshAxis, ...]


@dataclass(frozen=True)
class Mesh:
    """The axes in force. Meshes with the same axes type programs alike, and so are equal."""

    axes: tuple[MeshAxis, ...]
    """Outermost first, without those of size 1."""
    local_axes: tuple[MeshAxis, ...] = ()
    """The axes that stay local during global checking."""
    names: Mapping[str, MeshAxis] = field(default_factory=dict, compare=False)
    device_mesh: Any = field(default=None, compare=False)

    @functools.cached_property
    def key(self) -> tuple[object, ...]:
        """Equal for equal meshes, and quicker to hash."""
        return tuple(map(id, self.axes)), tuple(map(id, self.local_axes))

    def __str__(self) -> str:
        return "{" + ", ".join(f"{axis_label(axis)}: {axis.size()}" for axis in self.axes) + "}"


def require_orthogonal(axes: Collection[MeshAxis]) -> None:
    if len(axes) > 1 and not MeshAxis.isorthogonal(*axes):
        raise refusal(
            Code.OVERLAPPING_AXES,
            f"the axes {_listed(axes)} overlap, so they are not dims of one mesh",
            help="use a flattened axis or its parts, never both; "
            "reinterpret_mesh(x, mesh) moves a tensor between them",
        )


def move_to_mesh(
    typ: TensorType,
    axes: Collection[MeshAxis],
    is_global: Callable[[MeshAxis], bool],
    expected: Mapping[MeshAxis, AxisType] | None = None,
) -> TensorType:
    """`typ` on another factoring of the same ranks. Raises a `Conflict` about operand 0."""
    if expected is None and all(map(axes.__contains__, typ.axes)):
        return typ
    moved = {axis: kind for axis, kind in typ.axes.items() if axis in axes}
    foreign = outermost_first(axis for axis in typ.axes if axis not in axes)
    spec, literal, mixed = typ.spec, set(typ.literal), set(typ.mixed)
    if foreign:
        free = outermost_first(axis for axis in axes if axis not in moved)
        for source, target in _paired_runs(foreign, free):
            kinds = {typ.axes[axis] for axis in source}
            if len(kinds) > 1:
                raise _mismatch(f"its types on {_listed(source)} differ, and those axes merge")
            moved.update(dict.fromkeys(target, kinds.pop()))
            if literal.issuperset(source):
                literal.update(target)
            if not mixed.isdisjoint(source):
                mixed.update(target)
            spec = spec and _respell(spec, source, target, any(map(is_global, target)))
    for axis, kind in moved.items():
        if expected is not None and expected[axis] is not kind:
            raise _mismatch(f"it would be {kind!r} on {_listed([axis])}, not {expected[axis]!r}")
    return typ.replace(axes=moved, spec=spec, literal=literal, mixed=mixed) if foreign else typ


def _paired_runs(source: Run, target: Run) -> Iterator[tuple[Run, Run]]:
    """Cut both sides into the shortest runs that span the same ranks."""
    while source or target:
        taken, given = 1, 1
        while True:
            if taken > len(source) or given > len(target):
                raise _mismatch(f"{_listed(source)} and {_listed(target)} span different ranks")
            left, right = flatten_axes(source[:taken]), flatten_axes(target[:given])
            if left.size() == right.size():
                break
            taken, given = (taken + 1, given) if left.size() < right.size() else (taken, given + 1)
        if left is not right:
            raise _mismatch(
                f"{_listed(source[:taken])} and {_listed(target[:given])} span different ranks"
            )
        yield source[:taken], target[:given]
        source, target = source[taken:], target[given:]


def _respell(spec: Spec, source: Run, target: Run, must_keep: bool) -> Spec:
    entries = []
    for entry in spec:
        start = next((at for at, axis in enumerate(entry) if axis in source), None)
        if start is not None:
            if entry[start : start + len(source)] == source:
                entry = (*entry[:start], *target, *entry[start + len(source) :])
            elif must_keep:
                raise _mismatch(f"{_listed(source)} do not shard one dim together and in order")
            else:
                entry = entry[:start]
        entries.append(entry)
    return tuple(entries)


def _listed(axes: Iterable[MeshAxis]) -> str:
    labels: Sequence[str] = [f"`{axis_label(axis)}`" for axis in outermost_first(axes)]
    return ", ".join(labels) or "no axes"


def _mismatch(reason: str) -> Conflict:
    return Conflict(
        Code.MESH_MISMATCH,
        "{0} cannot be moved to this mesh: " + verbatim(reason),
        culprits=[0],
        help="give it one type on the axes that merge, then call reinterpret_mesh(x, mesh)",
    )
