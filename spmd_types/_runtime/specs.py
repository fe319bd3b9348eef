"""Types as users write them, and their normal forms."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias, TypeVar

from .._core.axis_types import AxisType, PerMeshAxisSpmdType, Shard, V, to_local_type
from .._core.diagnostics.codes import Code
from .._core.diagnostics.errors import SpmdTypeError, refusal
from .._core.mesh import require_orthogonal
from .._core.mesh_axis import MeshAxis, axis_label
from .._core.tensor_type import Spec, TensorType
from .mesh.axes import DeviceMeshAxis, format_axis, normalize_axis
from .scope import current_scope

PartitionSpecEntry: TypeAlias = DeviceMeshAxis | tuple[DeviceMeshAxis, ...] | None
LocalSpmdType: TypeAlias = dict[DeviceMeshAxis, AxisType]
PerMeshAxisSpmdTypes: TypeAlias = dict[DeviceMeshAxis, PerMeshAxisSpmdType]
_Axis = TypeVar("_Axis", bound=DeviceMeshAxis)


class PerMeshAxisSpmdTypesArg(Protocol):
    """Anything that lists a type for each of some axes, as a dict does."""

    def items(self) -> Iterable[tuple[DeviceMeshAxis, PerMeshAxisSpmdType]]: ...


class HasItems(Protocol):
    """A dict of types. Static checkers take the values of `{"dp": R, "tp": S(0)}` for objects."""

    def items(self) -> Iterable[tuple[object, object]]: ...


class PartitionSpec(tuple[PartitionSpecEntry, ...]):
    """For each tensor dim: None, the axis that shards it, or several, outermost first."""

    def __new__(cls, *entries: PartitionSpecEntry) -> PartitionSpec:
        return super().__new__(cls, entries)

    def __getnewargs__(self) -> tuple[PartitionSpecEntry, ...]:
        return tuple(self)

    def __repr__(self) -> str:
        return f"PartitionSpec({', '.join(map(_format_entry, self))})"

    def axes_with_partition_spec(self) -> set[MeshAxis]:
        """The axes that shard some dim."""
        return {axis for entry in resolve_spec(self) for axis in entry}


def _format_entry(entry: PartitionSpecEntry) -> str:
    if isinstance(entry, tuple):
        return f"({', '.join(map(_format_entry, entry))})"
    try:
        return "None" if entry is None else format_axis(entry)
    except (TypeError, ValueError, KeyError):  # Construction checks nothing.
        return repr(entry)


@dataclass
class SpmdType:
    """A type and a spec, kept as written so that they can be made before there is a mesh."""

    local_type: PerMeshAxisSpmdTypes
    partition_spec: PartitionSpec | None = None

    def __post_init__(self) -> None:
        for axis, typ in self.local_type.items():
            require_type(typ, f"the type of axis {axis!r}")
            if isinstance(typ, Shard) and self.partition_spec is not None:
                raise _shard_beside_spec(typ)
        for entry in self.partition_spec or ():
            for axis in entry_axes(entry):
                if self.local_type.get(axis, V) is not V:
                    raise _spec_axis_not_varying(format_axis(axis), self.local_type[axis])


def require_type(value: object, what: str) -> None:
    if not isinstance(value, (AxisType, Shard)):
        raise TypeError(f"{what} must be R, I, V, P or S(dim), got {value!r}")


def _shard_beside_spec(shard: Shard) -> SpmdTypeError:
    return refusal(
        Code.BAD_ANNOTATION,
        f"{shard!r} cannot be given together with a PartitionSpec",
        help="name the axis in the spec instead",
    )


def _spec_axis_not_varying(axis: str, typ: object) -> SpmdTypeError:
    return refusal(
        Code.BAD_ANNOTATION,
        f"axis {axis} shards a dim in the PartitionSpec, so it must be V, not {typ!r}",
    )


def entry_axes(entry: PartitionSpecEntry) -> Sequence[DeviceMeshAxis]:
    if isinstance(entry, (tuple, list)):
        if not entry:
            raise ValueError("a PartitionSpec entry cannot be (); write None for an unsharded dim")
        return entry
    return () if entry is None else (entry,)


def resolve_spec(spec: Iterable[PartitionSpecEntry]) -> Spec:
    resolved = tuple(
        tuple(axis for axis in map(normalize_axis, entry_axes(entry)) if axis.size() > 1)
        for entry in spec
    )
    axes = [axis for entry in resolved for axis in entry]
    for axis in axes:
        if axes.count(axis) > 1:
            raise refusal(
                Code.BAD_ANNOTATION, f"axis `{axis_label(axis)}` appears twice in a PartitionSpec"
            )
    require_orthogonal(axes)
    return resolved


def public_spec(spec: Spec) -> PartitionSpec:
    return PartitionSpec(*(e if len(e) > 1 else e[0] if e else None for e in spec))


def resolve_dim(dim: int, ndim: int, what: str) -> int:
    if not -ndim <= dim < ndim:
        raise refusal(Code.BAD_ANNOTATION, f"{what} is out of range for a tensor with {ndim} dims")
    return dim % ndim


def resolve_types(types: PerMeshAxisSpmdTypesArg, ndim: int | None) -> dict[MeshAxis, Any]:
    """The types by `MeshAxis`, without axes of size 1, and with `S(d)` resolved for `ndim`."""
    resolved: dict[MeshAxis, PerMeshAxisSpmdType] = {}
    for key, typ in types.items():
        axis = normalize_axis(key)
        if not isinstance(typ, AxisType):
            require_type(typ, f"the type of axis `{axis_label(axis)}`")
        if axis.size() == 1:
            continue
        if isinstance(typ, Shard) and ndim is not None and not 0 <= typ.dim < ndim:
            typ = Shard(resolve_dim(typ.dim, ndim, repr(typ)))
        if resolved.setdefault(axis, typ) != typ:
            raise refusal(
                Code.BAD_ANNOTATION,
                f"axis `{axis_label(axis)}` is given twice, as {resolved[axis]!r} and as {typ!r}",
            )
    return resolved


def resolve_declaration(
    types: PerMeshAxisSpmdTypesArg, spec: PartitionSpec | None, ndim: int
) -> TensorType:
    """What a declaration says of a tensor with `ndim` dims."""
    resolved = tuple(resolve_types(types, ndim).items())
    if spec is None:
        return _declared_type(resolved, None, ndim)
    entries = (tuple(map(normalize_axis, entry_axes(entry))) or None for entry in spec)
    return _declared_type(resolved, PartitionSpec(*entries), ndim)


@functools.lru_cache(maxsize=4096)
def _declared_type(
    types: tuple[tuple[MeshAxis, PerMeshAxisSpmdType], ...], spec: PartitionSpec | None, ndim: int
) -> TensorType:
    resolved = dict(types)
    shards = [typ for typ in resolved.values() if isinstance(typ, Shard)]
    if shards:
        if spec is not None:
            raise _shard_beside_spec(shards[0])
        spec = shard_types_to_partition_spec(resolved, ndim)
    axes = {axis: to_local_type(typ) for axis, typ in resolved.items()}
    if spec is None:
        return TensorType.of(axes)
    if len(spec) != ndim:
        raise refusal(
            Code.BAD_ANNOTATION,
            f"the PartitionSpec has {len(spec)} entries, but the tensor has {ndim} dims",
            help="write None for each dim that is not sharded",
        )
    entries = resolve_spec(spec)
    for entry in entries:
        for axis in entry:
            if axes.setdefault(axis, V) is not V:
                raise _spec_axis_not_varying(f"`{axis_label(axis)}`", axes[axis])
    return TensorType.of(axes, entries)


def merge_parts(parts: Iterable[object]) -> tuple[PerMeshAxisSpmdTypes, PartitionSpec | None]:
    """Gather dicts, `SpmdType`s, specs and a bare type into one dict and one spec."""
    types: PerMeshAxisSpmdTypes = {}
    spec, bare = None, None
    for part in parts:
        if isinstance(part, SpmdType):
            _merge_dict(types, part.local_type)
            part = part.partition_spec
        if isinstance(part, PartitionSpec):
            if spec is not None and resolve_spec(spec) != resolve_spec(part):
                raise refusal(Code.BAD_ANNOTATION, f"two different specs: {spec!r} and {part!r}")
            spec = part if spec is None else spec
        elif isinstance(part, AxisType):
            if bare is not None:
                raise TypeError(f"at most one bare type can be given, got {bare!r} and {part!r}")
            bare = part
        elif isinstance(part, Shard):
            raise TypeError(f'{part!r} needs an axis: write {{"tp": {part!r}}}')
        elif hasattr(part, "items"):
            _merge_dict(types, part)
        elif part is not None:
            raise TypeError(
                "a type is a dict from axis to type, an SpmdType, a PartitionSpec or one of "
                f"R, I, V, P; got {part!r}"
            )
    if bare is not None:
        mesh = current_scope().mesh
        if mesh is None:
            raise refusal(
                Code.UNKNOWN_AXIS,
                f"a bare {bare!r} stands for every axis of the current mesh, but no mesh is set",
                help="run this under `with set_current_mesh(mesh):`, or pass a dict",
            )
        named = [normalize_axis(axis) for axis in types]
        named += [axis for entry in resolve_spec(spec or ()) for axis in entry]
        types.update({axis: bare for axis in mesh.axes if axis not in named})
    return types, spec


def _merge_dict(types: PerMeshAxisSpmdTypes, more: PerMeshAxisSpmdTypesArg) -> None:
    for axis, typ in more.items():
        if types.setdefault(axis, typ) != typ:
            raise refusal(
                Code.BAD_ANNOTATION,
                f"axis {format_axis(axis)} is given twice, as {types[axis]!r} and as {typ!r}",
            )


def merge_types(*types: object) -> SpmdType:
    """Combine dicts, `SpmdType`s, specs and at most one bare type, which fills the other axes."""
    return SpmdType(*merge_parts(types))


def normalize_local_type(spmd_type: PerMeshAxisSpmdTypesArg) -> dict[MeshAxis, AxisType]:
    """A new dict keyed by `MeshAxis`, without axes of size 1."""
    for axis, typ in spmd_type.items():
        if not isinstance(typ, AxisType):
            raise TypeError(f"the type of axis {format_axis(axis)} must be R, I, V or P: {typ!r}")
    resolved = resolve_types(spmd_type, None)
    require_orthogonal(resolved)
    return resolved


def normalize_partition_spec(spec: PartitionSpec) -> PartitionSpec:
    """The spec with its axes resolved, and without those of size 1."""
    return public_spec(resolve_spec(spec))


def partition_spec_to_shard_types(spec: PartitionSpec) -> dict[MeshAxis, Shard]:
    """`S(d)` for each axis that shards a dim."""
    return {axis: Shard(dim) for dim, entry in enumerate(resolve_spec(spec)) for axis in entry}


def partition_spec_get_shard(spec: PartitionSpec | None, axis: DeviceMeshAxis) -> Shard | None:
    """`S(d)` if `axis` shards dim `d`, and otherwise None."""
    return None if spec is None else partition_spec_to_shard_types(spec).get(normalize_axis(axis))


def shard_types_to_partition_spec(
    types: Mapping[_Axis, PerMeshAxisSpmdType],
    ndim: int,
    axis_order: Sequence[DeviceMeshAxis] | None = None,
) -> PartitionSpec:
    """The spec that the `S(d)` values describe. Axes that share a dim follow `axis_order`."""
    dims: list[list[Any]] = [[] for _ in range(ndim)]
    for axis, typ in types.items():
        if isinstance(typ, Shard):
            dims[resolve_dim(typ.dim, ndim, repr(typ))].append(axis)
    order = list(axis_order or ())
    for dim, axes in enumerate(dims):
        if len(axes) > 1:
            if any(axis not in order for axis in axes):
                shown = [axis_label(a) if isinstance(a, MeshAxis) else format_axis(a) for a in axes]
                raise refusal(
                    Code.BAD_ANNOTATION,
                    f"{' and '.join(shown)} both shard dim {dim}, in no stated order",
                    help="use a PartitionSpec, whose entry lists them outermost first",
                )
            axes.sort(key=order.index)
    return public_spec(tuple(tuple(axes) for axes in dims))
