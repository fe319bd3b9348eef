"""Python numbers with a declared type."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, Protocol, cast, overload

from torch import Tensor
from torch.utils import _pytree as pytree
from typing_extensions import TypeVar

from .._core.axis_types import AxisType, R, V
from .._core.diagnostics.errors import Conflict
from .._core.mesh_axis import MeshAxis
from .._core.rules.axis import LinearGroups
from .._core.rules.local import Operand, infer_local
from .._core.tensor_type import UNKNOWN, TensorType
from .control import is_type_checking
from .dynamo_constants import foldable
from .scope import current_scope, fail
from .specs import PerMeshAxisSpmdTypesArg, normalize_local_type

_SUM = [frozenset({0, 1})]
_FIRST = [frozenset({0})]
_EITHER = [frozenset({0}), frozenset({1})]

_Value = TypeVar("_Value", bound=complex, default=float, covariant=True)
_Result = TypeVar("_Result")


class _Arithmetic(Protocol):
    """With checking off, arithmetic on a `Scalar` gives a plain number."""

    @overload
    def __call__(self, other: Tensor, /) -> Tensor: ...
    @overload
    def __call__(self, other: Scalar | float, /) -> Scalar | float: ...
    @overload
    def __call__(self, other: Scalar[complex] | complex, /) -> Scalar[complex] | complex: ...


def _binary(
    apply: Callable[[Any, Any], Any], linear: LinearGroups = ()
) -> tuple[_Arithmetic, _Arithmetic]:
    def forward(self: Scalar, other: object) -> object:
        return _compute(apply, linear, self, other)

    def reflected(self: Scalar, other: object) -> object:
        return _compute(apply, linear, other, self)

    return cast(_Arithmetic, forward), cast(_Arithmetic, reflected)


def _comparison(apply: Callable[[Any, Any], Any]) -> Callable[[object, object], bool]:
    def compare(self: object, other: object) -> object:
        if not isinstance(other, (Scalar, int, float, complex)):
            return NotImplemented
        return apply(plain(self), plain(other))

    return cast(Callable[[object, object], bool], compare)


@foldable
def _declared(spmd_type: PerMeshAxisSpmdTypesArg) -> TensorType:
    return TensorType.of(normalize_local_type(spmd_type))


class Scalar(Generic[_Value]):
    """A Python number that is not simply equal on all ranks, such as a local token count."""

    __slots__ = ("_spmd_type", "_value")

    def __init__(self, value: _Value, spmd_type: PerMeshAxisSpmdTypesArg) -> None:
        if isinstance(value, bool) or not isinstance(value, (int, float, complex)):
            raise TypeError(f"Scalar: `value` must be an int, float or complex, got {value!r}")
        if not hasattr(spmd_type, "items"):
            raise TypeError(f"Scalar: `spmd_type` must be a dict of types, got {spmd_type!r}")
        self._value: Any = value
        self._spmd_type = _declared(spmd_type)

    @property
    def value(self) -> _Value:
        value: _Value = self._value
        return value

    @property
    def local_type(self) -> dict[MeshAxis, AxisType]:
        return dict(self._spmd_type.axes)

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., _Result],
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> _Result:
        return func(*without_scalars(args), **without_scalars(kwargs or {}))

    __add__, __radd__ = _binary(operator.add, _SUM)
    __sub__, __rsub__ = _binary(operator.sub, _SUM)
    __mul__, __rmul__ = _binary(operator.mul, _EITHER)
    __truediv__, __rtruediv__ = _binary(operator.truediv, _FIRST)
    __floordiv__, __rfloordiv__ = _binary(operator.floordiv)
    __mod__, __rmod__ = _binary(operator.mod)
    __pow__, __rpow__ = _binary(operator.pow)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)

    def __neg__(self) -> Scalar[_Value] | _Value:
        return cast("Scalar[_Value] | _Value", _compute(operator.neg, _FIRST, self))

    def __pos__(self) -> Scalar[_Value] | _Value:
        return cast("Scalar[_Value] | _Value", _compute(operator.pos, _FIRST, self))

    def __abs__(self) -> Scalar[_Value] | _Value:
        return cast("Scalar[_Value] | _Value", _compute(operator.abs, (), self))

    def __hash__(self) -> int:
        return hash(self._value)

    def __int__(self) -> int:
        return int(self._value)

    def __float__(self) -> float:
        return float(self._value)

    def __bool__(self) -> bool:
        return bool(self._value)

    def __repr__(self) -> str:
        return f"Scalar({self._value!r}, {self.local_type!r})"


def plain(value: Any) -> Any:
    if isinstance(value, slice):
        return slice(plain(value.start), plain(value.stop), plain(value.step))
    return value.value if isinstance(value, Scalar) else value


def without_scalars(tree: Any) -> Any:
    """`tree`, with each `Scalar` replaced by its value."""
    return pytree.tree_map(plain, tree)


def _compute(apply: Callable[..., Any], linear: LinearGroups, *operands: Any) -> Any:
    if not all(isinstance(operand, (Scalar, int, float, complex)) for operand in operands):
        return NotImplemented
    value = apply(*map(plain, operands))
    if not is_type_checking():
        return value
    types = [operand._spmd_type for operand in operands if isinstance(operand, Scalar)]
    first, last = types[0].axes, types[-1].axes
    if UNKNOWN not in types and (
        first.keys() != last.keys()
        or any(first[a] is not last[a] and {first[a], last[a]} != {R, V} for a in first)
    ):
        raise TypeError(f"cannot combine Scalars of types {types[0]!r} and {types[-1]!r}")
    typed = [Operand(getattr(o, "_spmd_type", None), zero_number=o == 0) for o in operands]
    result = Scalar(value, {})
    try:
        result._spmd_type = infer_local(typed, linear, (), strict=False).firm()
        return result
    except Conflict as conflict:
        error = conflict.error(apply.__name__, [repr(operand) for operand in operands])
    fail(current_scope(), error)
    result._spmd_type = UNKNOWN
    return result
