"""Tensors as a report shows them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Final

from torch import Tensor

from ..._core.mesh_axis import axis_label
from ..._core.tensor_type import Content, TensorType
from ..._runtime.memory import type_of
from ..._runtime.naming import describe
from ..._runtime.scope import current_scope
from ..._runtime.tags import is_dtensor
from ..records import Value

_MOST_LISTED: Final = 4


def local_part(tensor: Tensor) -> Tensor:
    """What holds the memory of a DTensor, or of the result of an asynchronous collective."""
    part = getattr(tensor, "_local_tensor", getattr(tensor, "elem", None))
    return local_part(part) if isinstance(part, Tensor) else tensor


class TensorLabels:
    """A model has few different ones, so each is worked out once."""

    def __init__(self) -> None:
        self._layouts: dict[object, str] = {}
        self._values: dict[object, Value] = {}
        self._texts: dict[object, str] = {}

    def layout(self, tensor: Tensor) -> str:
        key = tensor.dtype, None if tensor.is_nested else tensor.shape
        if key not in self._layouts:
            self._layouts[key] = describe(tensor).partition("] ")[0] + "]"
        return self._layouts[key]

    def of(self, tensor: Tensor) -> Value:
        if is_dtensor(tensor):
            return Value(self.layout(local_part(tensor)), _placements(tensor))
        return self._typed(self.layout(tensor), type_of(tensor))

    def of_gradient(self, tensor: Tensor) -> Value:
        typ = type_of(tensor)
        return self._typed(self.layout(tensor), typ and typ.dual())

    def _typed(self, layout: str, typ: TensorType | None) -> Value:
        if typ is None or typ.content is Content.OPAQUE or not typ.axes:
            is_unknown = typ is not None and (typ.open or typ.content is Content.OPAQUE)
            return Value(layout, remark="unknown" if is_unknown else "untyped")
        key = layout, typ, current_scope().mesh
        if key not in self._values:
            kinds = {axis: typ.label(axis) + "?" * (axis in typ.loose) for axis in typ.axes}
            axes = tuple((axis_label(axis), kind) for axis, kind in kinds.items())
            self._values[key] = Value(layout, axes)
        return self._values[key]

    def text(self, inputs: Iterable[Any], outputs: Iterable[Any] = ()) -> str:
        """Such as `f32[4] {tp: P} → f32[4] {tp: R}`."""
        key = self._first_few(inputs), self._first_few(outputs)
        if key not in self._texts:
            self._texts[key] = " → ".join(", ".join(map(str, side)) for side in key if side)
        return self._texts[key]

    def _first_few(self, values: Iterable[Any]) -> tuple[object, ...]:
        tensors = [value for value in values if isinstance(value, Tensor)]
        more = ("…",) if len(tensors) > _MOST_LISTED else ()
        return (*map(self.of, tensors[:_MOST_LISTED]), *more)


def _placements(tensor: Any) -> tuple[tuple[str, str], ...]:
    mesh = tensor.device_mesh
    names = mesh.mesh_dim_names or [f"dim {at}" for at in range(mesh.ndim)]
    return tuple(
        (name, f"S({each.dim})" if hasattr(each, "dim") else "P" if each.is_partial() else "R")
        for name, each in zip(names, tensor.placements, strict=True)
    )
