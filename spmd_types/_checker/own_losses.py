"""A loss that is a pending sum is also this rank's own loss, which it may log or test."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Final

from torch import Tensor

from .._core.axis_types import P, V
from .._core.diagnostics.codes import Code
from .._core.tensor_type import TensorType
from .._runtime import memory
from .._runtime.tags import ORIGIN, Origin, origin_of, own_type

MISUSES_OF_P: Final = (Code.PARTIAL_NONLINEAR, Code.PARTIAL_AFFINE, Code.PARTIAL_VARYING)


def _is_pending(value: Any) -> bool:
    typ = own_type(value)
    return isinstance(value, Tensor) and typ is not None and P in typ.axes.values()


def note_loss(root: Any) -> None:
    """What is made from a pending sum shares its origin, so this marks its copies too."""
    if _is_pending(root) and root.numel() == 1:
        origin = origin_of(root) or Origin("used as a loss")
        origin.is_of_loss = True
        setattr(root, ORIGIN, origin)


def note_accumulation(target: Tensor, operands: Sequence[Any]) -> None:
    """As in `total += loss.detach()`."""
    if _is_pending(target) and target.numel() == 1 and not memory.holds_gradient(target):
        origins = (origin_of(each) for each in operands if each is not target and _is_pending(each))
        if origin := next(filter(None, origins), None):
            setattr(target, ORIGIN, origin)


def is_own_loss(value: Any, is_differentiated: bool = False, is_test: bool = False) -> bool:
    """Before backward, a number that takes a gradient is taken for a loss if it is only read."""
    if not _is_pending(value) or value.numel() != 1 or memory.holds_gradient(value):
        return False
    origin = origin_of(value)
    is_known = origin is not None and origin.is_of_loss
    return is_known or is_test or (value.requires_grad and not is_differentiated)


def as_own(typ: TensorType, is_differentiated: bool) -> TensorType:
    """A gradient that came back through the result would not be that of a pending sum."""
    pending = [axis for axis, kind in typ.axes.items() if kind is P]
    if is_differentiated:
        return typ.without_axes(pending)
    return typ.with_axes(dict.fromkeys(pending, V)).replace(open=True)
