"""Mesh axes: patterns of ranks, with no communicator attached."""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, Protocol

from . import layout
from .layout import Factors

_SHOW_LAYOUTS = os.environ.get("MESH_AXIS_DEBUG") == "1"
_WORLD_NAME = "default_pg"
_MOST_PARTS_IN_A_NAME = 4
_MOST_RANKS_IN_A_NAME = 4


class RankLayout(Protocol):
    """PyTorch's mesh layout, whose class is private and differs between its versions."""

    @property
    def sizes_and_strides(self) -> Iterable[tuple[int, int]]: ...
    def numel(self) -> int: ...
    def all_ranks_from_zero(self) -> list[int]: ...


class Host:
    """What axes need from PyTorch and from the current mesh. The runtime fills these in."""

    axis_of_group: ClassVar[Callable[[Any], MeshAxis]]
    axis_of_factors: ClassVar[Callable[[Factors], MeshAxis]]
    torch_layout: ClassVar[Callable[[Factors], RankLayout]]
    mesh_names: ClassVar[Callable[[], Mapping[str, MeshAxis]]] = dict


class _StableHash:
    """Apart from `MeshAxis`, since Dynamo 2.11 refuses a dict key whose own class has a hash."""

    __slots__ = ("_hash",)
    _hash: int

    def __hash__(self) -> int:
        # Not the address: every rank must iterate over a set of axes in the same order.
        return self._hash


class MeshAxis(_StableHash):
    """One axis of a device mesh, identified by the offsets between its ranks.

    Every `tp` group of a mesh is the same axis. Axes are interned, so equal ones are identical.
    """

    __slots__ = ("_factors", "_size")
    _factors: Factors
    _size: int

    def __new__(cls, layout: RankLayout) -> MeshAxis:
        if not hasattr(layout, "sizes_and_strides"):
            raise TypeError(
                f"MeshAxis(layout) takes a mesh layout, got {type(layout).__name__}; "
                "use MeshAxis.of(group) or MeshAxis.of(size, stride)"
            )
        return axis_from_factors(layout.sizes_and_strides)

    @staticmethod
    def of(size_or_pg: object, stride: int | None = None) -> MeshAxis:
        """The axis of a process group, or the one with this size and stride."""
        if isinstance(size_or_pg, int):
            if not isinstance(stride, int):
                raise TypeError(f"MeshAxis.of({size_or_pg}) needs an int stride, got {stride!r}")
            if size_or_pg < 1 or (stride < 1 < size_or_pg):
                raise ValueError(
                    f"size and stride must be positive, got size {size_or_pg}, stride {stride}"
                )
            return Host.axis_of_factors(((size_or_pg, stride),))
        if stride is not None:
            raise TypeError("MeshAxis.of(group) takes no stride: the group's ranks give it")
        return Host.axis_of_group(size_or_pg)

    def size(self) -> int:
        """The number of ranks."""
        return self._size

    @property
    def layout(self) -> RankLayout:
        """PyTorch's mesh layout for this pattern of ranks."""
        return Host.torch_layout(self._factors)

    @property
    def names(self) -> frozenset[str]:
        """The descriptions of the groups that were converted to this axis."""
        return frozenset(
            f"{name}[{self._pattern()}]" if self._size > 1 and _contested(axes) else name
            for name, axes in tuple(_claims.items())
            if self in axes
        )

    def isorthogonal(self, *others: MeshAxis) -> bool:
        """Whether these axes can be dims of one mesh."""
        return layout.orthogonal(f for axis in (self, *others) for f in axis._factors)

    def __le__(self, other: MeshAxis) -> bool:
        if not isinstance(other, MeshAxis):
            return NotImplemented
        return self is other or layout.within(self._factors, other._factors)

    def __lt__(self, other: MeshAxis) -> bool:
        if not isinstance(other, MeshAxis):
            return NotImplemented
        return self is not other and self <= other

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("a MeshAxis is immutable")

    def __reduce__(self) -> tuple[object, ...]:
        return axis_from_factors, (self._factors,)

    def __repr__(self) -> str:
        names = sorted(self.names, key=lambda name: (name.startswith(_WORLD_NAME), name))
        if self._size == 1:
            return f"{names[0] if names else 'MeshAxis'}(trivial)"
        if names:
            return f"{'/'.join(names)}{{{self._pattern()}}}" if _SHOW_LAYOUTS else names[0]
        if parts := _named_parts(self):
            return "{" + ",".join(map(repr, parts)) + "}"
        return f"MeshAxis({self._pattern()})"

    def _pattern(self) -> str:
        if len(self._factors) == 1:
            return "{}:{}".format(*self._factors[0])
        return "{}:{}".format(*zip(*self._factors, strict=True))


_interned: dict[Factors, MeshAxis] = {}
_claims: dict[str, frozenset[MeshAxis]] = {}


def axis_from_factors(factors: Iterable[tuple[int, int]]) -> MeshAxis:
    normal = layout.coalesce(factors)
    if normal not in _interned:
        axis = object.__new__(MeshAxis)
        object.__setattr__(axis, "_factors", normal)
        object.__setattr__(axis, "_hash", hash(normal))
        object.__setattr__(axis, "_size", layout.size(normal))
        _interned.setdefault(normal, axis)
    return _interned[normal]


Host.axis_of_factors = axis_from_factors


def axis_from_ranks(ranks: Iterable[int]) -> MeshAxis:
    ordered = sorted(ranks)
    factors = layout.from_ranks(ordered)
    if factors is None:
        shown = ", ".join(map(str, ordered[:16])) + (", ..." if len(ordered) > 16 else "")
        raise AssertionError(f"ranks {shown} form no regular grid, so they are not a mesh axis")
    return axis_from_factors(factors)


def claim_name(axis: MeshAxis, name: str) -> None:
    _claims[name] = _claims.get(name, frozenset()) | {axis}


def _contested(axes: frozenset[MeshAxis]) -> bool:
    return sum(axis.size() > 1 for axis in axes) > 1


def _named_parts(axis: MeshAxis) -> tuple[MeshAxis, ...]:
    return parts_among(axis, {named for axes in tuple(_claims.values()) for named in axes})


def flatten_axes(axes: Iterable[MeshAxis]) -> MeshAxis:
    """The one axis that spans the ranks of several orthogonal ones."""
    return axis_from_factors(factor for axis in axes for factor in axis._factors)


@functools.lru_cache(maxsize=4096)
def spans_world(axes: frozenset[MeshAxis], world_size: int) -> bool:
    """Whether steps along these axes, which may overlap, lead from any rank to any other."""
    reach = 1
    for stride, size in sorted((stride, size) for axis in axes for size, stride in axis._factors):
        if stride <= reach:
            reach = max(reach, size * stride)
    return reach >= world_size


def remainder(whole: MeshAxis, part: MeshAxis) -> MeshAxis | None:
    """The axis that flattens with `part` to `whole`, if there is one."""
    if not part < whole:
        return None
    gaps = []
    for size, reach in whole._factors:
        end = size * reach
        for count, stride in (*reversed(part._factors), (1, end)):
            if reach <= stride <= end and (stride < end or count == 1):
                gaps.append((stride // reach, reach))
                reach = count * stride
    rest = axis_from_factors(gaps)
    return rest if rest.isorthogonal(part) and flatten_axes([rest, part]) is whole else None


def outermost_first(axes: Iterable[MeshAxis]) -> tuple[MeshAxis, ...]:
    return tuple(sorted(axes, key=lambda axis: [(-s, -n) for n, s in axis._factors]))


def parts_among(axis: MeshAxis, candidates: Iterable[MeshAxis]) -> tuple[MeshAxis, ...]:
    """The fewest `candidates` that flatten to `axis`, outermost first; none if there are none."""
    inside = outermost_first(part for part in candidates if part.size() > 1 and part <= axis)
    if flatten_axes(inside) is axis:
        return inside
    for count in range(1, _MOST_PARTS_IN_A_NAME + 1):
        for parts in itertools.combinations(inside, count):
            if flatten_axes(parts) is axis:
                return parts
    return ()


def axis_label(axis: MeshAxis) -> str:
    """What a diagnostic calls `axis`: its name in the current mesh, where it has one."""
    label = _label_in_mesh(axis)
    return _label_by_groups(axis) if label is None else label


def axis_key(axis: MeshAxis) -> str:
    """The `axis` of a finding, which programs compare."""
    label = _label_in_mesh(axis)
    return repr(axis) if label is None else label


def _label_by_groups(axis: MeshAxis) -> str:
    if _SHOW_LAYOUTS or axis.size() == 1:
        return repr(axis)
    if _descriptions(axis) - {_WORLD_NAME}:
        return repr(axis)
    if _is_world(axis):
        return "world"
    if len(parts := _named_parts(axis)) > 1:
        return "(" + ", ".join(map(_label_by_groups, parts)) + ")"
    steps = (range(0, size * stride, stride) for size, stride in axis._factors)
    first = map(sum, itertools.islice(itertools.product(*steps), _MOST_RANKS_IN_A_NAME))
    last = sum((size - 1) * stride for size, stride in axis._factors)
    ranks = list(map(str, first))
    if axis.size() > _MOST_RANKS_IN_A_NAME:
        ranks[-1:] = "...", str(last)
    return f"ranks ({', '.join(ranks)})"


def _descriptions(axis: MeshAxis) -> set[str]:
    return {name for name, axes in tuple(_claims.items()) if axis in axes}


def _is_world(axis: MeshAxis) -> bool:
    """Not if the process has been in worlds of several sizes."""
    return _claims.get(_WORLD_NAME) == frozenset({axis})


def axis_argument(axis: MeshAxis) -> str:
    """How advice spells `axis` as an argument of this package's functions."""
    return group_argument(axis) if _name_in_mesh(axis) is None else f'"{axis_label(axis)}"'


def group_argument(axis: MeshAxis) -> str:
    """How advice spells the process group of `axis`."""
    if (name := _name_in_mesh(axis)) is not None:
        return f'mesh.get_group("{name}")'
    return "dist.group.WORLD" if _is_world(axis) else "group"


def _name_in_mesh(axis: MeshAxis) -> str | None:
    names = (name for name, named in Host.mesh_names().items() if named is axis)
    return next(map(str.__str__, names), None)


def _label_in_mesh(axis: MeshAxis) -> str | None:
    names = {named: name for name, named in reversed(list(Host.mesh_names().items()))}
    if axis in names:
        return str.__str__(names[axis])
    if parts := parts_among(axis, names):
        return "(" + ", ".join(str.__str__(names[part]) for part in parts) + ")"
    for whole, name in names.items():
        if axis < whole and len(axis._factors) == len(whole._factors) == 1:
            # As a slice of its ranks: `dp[:8]` inside a node, and `dp[::8]` across nodes.
            step = axis._factors[0][1] // whole._factors[0][1]
            end = "" if axis.size() * step == whole.size() else axis.size() * step
            return f"{str.__str__(name)}[:{end}{f':{step}' * (step > 1)}]"
    return None


def axis_name(ranks: list[int]) -> str | None:
    """What the user calls the axis that these ranks make up, if it has a name."""
    try:
        axis = axis_from_ranks(ranks)
    except AssertionError:
        return None
    if (label := _label_in_mesh(axis)) is not None:
        return label
    groups = _descriptions(axis)
    is_named = groups - {_WORLD_NAME} if groups else axis.size() > 1 and _named_parts(axis)
    return repr(axis) if is_named else None
