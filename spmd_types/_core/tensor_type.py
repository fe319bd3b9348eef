"""The one immutable, interned type that a tensor carries."""

from __future__ import annotations

import enum
import functools
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any, Final, TypeAlias

from .axis_types import AxisType, P, R, Shard, V
from .mesh_axis import MeshAxis, axis_label, outermost_first

Spec: TypeAlias = tuple[tuple[MeshAxis, ...], ...]
"""For each tensor dim, the axes that shard it, outermost first."""


class Content(enum.Enum):
    """How far a tensor's values are bound by the types that it reports."""

    __hash__ = object.__hash__  # Enum's own is written in Python.

    DATA = enum.auto()
    ZERO = enum.auto()
    """All zeros, which fit any type."""
    OPAQUE = enum.auto()
    """Uninitialised, or filled by a kernel that we cannot see into. Unknown on every axis."""


class TensorType:
    """A tensor's type on every axis. Equal types are identical, so they hash by address."""

    __slots__ = (
        *("_dual", "axes", "content", "is_zero", "literal"),
        *("loose", "mixed", "open", "sharded", "spec"),
    )
    axes: Mapping[MeshAxis, AxisType]
    """What the public getters report, outermost axis first."""
    spec: Spec | None
    sharded: Mapping[MeshAxis, int]
    """The dim that each axis of the spec shards."""
    content: Content
    is_zero: bool
    open: bool
    """Whether the type on an axis that `axes` lacks is unknown, as opposed to undeclared."""
    literal: frozenset[MeshAxis]
    """R axes on which the value came from Python numbers, and so may be summed."""
    mixed: frozenset[MeshAxis]
    """P axes on which a share was added to a gradient that had been reduced already.

    Such an axis is R once that has been summed, until it is divided by the number of ranks.
    """
    loose: frozenset[MeshAxis]
    """Axes whose type is a guess. A declaration may replace it; only strict mode relies on it."""
    _dual: TensorType | None

    @staticmethod
    def of(
        axes: Mapping[MeshAxis, AxisType],
        spec: Spec | None = None,
        *,
        content: Content = Content.DATA,
        open: bool = False,
        literal: Iterable[MeshAxis] = (),
        mixed: Iterable[MeshAxis] = (),
        loose: Iterable[MeshAxis] = (),
    ) -> TensorType:
        """The type with these parts. Refinements and spec entries that `axes` rules out go."""
        if spec is not None:
            spec = tuple(tuple(axis for axis in entry if axes.get(axis) is V) for entry in spec)
        literal = frozenset(axis for axis in literal if axes.get(axis) is R)
        mixed = frozenset(axis for axis in mixed if axes.get(axis) in (P, R))
        loose = frozenset(axis for axis in loose if axis in axes)
        key = (frozenset(axes.items()), spec, content, open, literal, mixed, loose)
        if key not in _interned:
            self = object.__new__(TensorType)
            fields = {
                "axes": MappingProxyType({axis: axes[axis] for axis in outermost_first(axes)}),
                "spec": spec,
                "sharded": MappingProxyType(
                    {axis: dim for dim, entry in enumerate(spec or ()) for axis in entry}
                ),
                "content": content,
                "is_zero": content is Content.ZERO,
                "open": open,
                "literal": literal,
                "mixed": mixed,
                "loose": loose,
                "_dual": None,
            }
            for name, value in fields.items():
                object.__setattr__(self, name, value)
            _interned.setdefault(key, self)
        return _interned[key]

    def replace(self, **changes: Any) -> TensorType:
        is_hashable = changes.keys() <= _HASHABLE_FIELDS
        return (_remembered_replace if is_hashable else _replace)(self, **changes)

    def with_axes(self, changes: Mapping[MeshAxis, AxisType]) -> TensorType:
        """This type, with exactly the given types on some axes."""
        return _with_axes(self, *changes.items())

    def without_axes(self, axes: Iterable[MeshAxis]) -> TensorType:
        """This type, unknown on `axes`."""
        return _without_axes(self, frozenset(axes))

    def firm(self) -> TensorType:
        """The reported types as a promise: what a parameter or a declared tensor has."""
        if self.content is Content.DATA and not self.literal:
            return self
        loose = self.loose if self.content is Content.DATA else self.axes
        return self.replace(content=Content.DATA, literal=(), loose=loose)

    def certain(self) -> TensorType:
        """This type, unknown where it is a guess."""
        return self.without_axes(self.loose) if self.loose else self

    def dual(self) -> TensorType:
        """The type of this tensor's gradient."""
        if self._dual is None:
            axes = {axis: typ.backward_type() for axis, typ in self.axes.items()}
            dual = TensorType.of(axes, self.spec, open=self.open or not axes)
            object.__setattr__(self, "_dual", UNKNOWN if self.content is Content.OPAQUE else dual)
        assert self._dual is not None
        return self._dual

    def known(self, axis: MeshAxis) -> AxisType | None:
        """The type on `axis` that the values are known to have."""
        return None if self.content is Content.OPAQUE else self.axes.get(axis)

    def is_unknown_on(self, axis: MeshAxis) -> bool:
        return self.content is Content.OPAQUE or (self.open and axis not in self.axes)

    def label(self, axis: MeshAxis) -> str:
        """How a diagnostic writes the type on `axis`."""
        return repr(Shard(self.sharded[axis]) if axis in self.sharded else self.axes[axis])

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("a TensorType is immutable")

    def __deepcopy__(self, memo: object) -> TensorType:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        fields = {name: getattr(self, name) for name in _FIELDS}
        return _restore, (fields | {"axes": dict(self.axes)},)

    def __repr__(self) -> str:
        parts = [f"{axis_label(axis)}: {self.label(axis)}" for axis in self.axes]
        text = "{" + ", ".join(parts) + "}"
        for dim, entry in enumerate(self.spec or ()):
            if len(entry) > 1:
                text += f" with dim {dim} split by {' then '.join(map(axis_label, entry))}"
        return text


_FIELDS: Final = ("axes", "spec", "content", "open", "literal", "mixed", "loose")
_HASHABLE_FIELDS: Final = frozenset({"spec", "content", "open"})
_interned: dict[object, TensorType] = {}
_remembered: Final = functools.lru_cache(maxsize=1 << 14)


def _replace(typ: TensorType, /, **changes: Any) -> TensorType:
    return TensorType.of(**{name: getattr(typ, name) for name in _FIELDS} | changes)


_remembered_replace: Final = _remembered(_replace)


@_remembered
def _with_axes(typ: TensorType, *pairs: tuple[MeshAxis, AxisType]) -> TensorType:
    changes = dict(pairs)
    return typ.replace(
        axes={**typ.axes, **changes},
        literal=typ.literal - changes.keys(),
        mixed=typ.mixed - changes.keys(),
        loose=typ.loose - changes.keys(),
    )


@_remembered
def _without_axes(typ: TensorType, gone: frozenset[MeshAxis]) -> TensorType:
    return typ.replace(axes={a: t for a, t in typ.axes.items() if a not in gone}, open=True)


def _restore(fields: dict[str, Any]) -> TensorType:
    return TensorType.of(**fields)


EMPTY: Final = TensorType.of({})
"""Declared on no axis. An untyped operand is read as this."""
UNKNOWN: Final = TensorType.of({}, open=True)
