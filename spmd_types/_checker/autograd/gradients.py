"""The types of gradients: what they must be, and what accumulates in `.grad`."""

from __future__ import annotations

import weakref
from typing import Any, Final, NamedTuple

import torch
from torch import Tensor

from ..._core.axis_types import AxisType, I, P, R, V
from ..._core.diagnostics.errors import Conflict
from ..._core.mesh import move_to_mesh
from ..._core.mesh_axis import MeshAxis
from ..._core.rules.axis import gradient_fits
from ..._core.tensor_type import UNKNOWN, Content, TensorType
from ..._runtime import memory
from ..._runtime.scope import Scope
from ..._runtime.tags import Origin, is_dtensor, own_type
from ..._torch.private import DisableTorchFunction
from ..operands import read, relied_on, settled


class Pending(NamedTuple):
    leaf: Tensor
    type: TensorType
    origin: Origin


pending: Final[dict[int, Pending]] = {}
"""What the `.grad` of some leaves will be once autograd, which we cannot follow there, has added
to it."""

unreduced: Final[weakref.WeakValueDictionary[int, Tensor]] = weakref.WeakValueDictionary()
"""The gradients that have been pending sums, and may still be."""


def gradient_type(scope: Scope, typ: TensorType | None) -> TensorType:
    """The type of the gradient of a value of type `typ`."""
    return relied_on(scope, typ).dual()


def gradient_of(tensor: Any) -> Tensor | None:
    with DisableTorchFunction():
        grad: Tensor | None = tensor.grad
    return grad


def stamp_gradient(grad: Tensor, typ: TensorType, origin: Origin | None = None) -> None:
    """Say what a `.grad` holds. Other views of its bucket see that too."""
    with DisableTorchFunction():
        found = memory.memory_of(grad, create=True)
        if own_type(grad) is None and (found is None or found.log is None):
            memory.stamp(grad, typ, origin)
        else:
            memory.record_write(grad, typ, origin)
        if P in typ.axes.values():
            unreduced[id(grad)] = grad
        if found is not None:
            found.holds_gradient = True
            memory.note_version(grad)


def settle(leaf: Tensor) -> None:
    waiting = pending.pop(id(leaf), None)
    if waiting is not None and (grad := gradient_of(leaf)) is not None:
        stamp_gradient(grad, waiting.type, waiting.origin)


def current_gradient(leaf: Tensor) -> TensorType | None:
    """The type of `leaf.grad`, or None if there is none or it was last written out of sight."""
    settle(leaf)
    grad = gradient_of(leaf)
    if grad is None or is_dtensor(grad):
        return None
    typ = memory.type_of(grad)
    with DisableTorchFunction():
        if typ is None or (grad.layout is torch.strided and memory.written_unseen(grad)):
            return None
        return settled(grad, typ)


def accumulated(old: TensorType | None, share: TensorType) -> TensorType:
    """The type of a gradient after `share` is added to it."""
    if old is None or old is share or old.content is not Content.DATA:
        return share
    old = aligned(old, share)
    axes, mixed = {}, set(old.mixed)
    for axis, new in share.axes.items():
        kinds = {old.axes.get(axis, new), new}
        axes[axis] = P if P in kinds else V if V in kinds else new
        if P in kinds and kinds & {R, I}:
            mixed.add(axis)
    return share.replace(axes=axes, mixed=mixed)


def aligned(typ: TensorType, like: TensorType) -> TensorType:
    """`typ` on the axes of `like`, if it is on another factoring of them."""
    if typ.axes.keys() <= like.axes.keys():
        return typ
    try:
        return move_to_mesh(typ, like.axes, lambda _: False)
    except Conflict:
        return typ


class Misfit(NamedTuple):
    axis: MeshAxis
    expected: AxisType
    found: AxisType

    @property
    def why(self) -> str:
        if self.expected is P:
            return "it is already the whole gradient, and would be counted once for each rank"
        return "it is only this rank's share of the gradient, and nothing would sum the shares"


def misfits(scope: Scope, expected: TensorType, grad: Tensor) -> list[Misfit] | None:
    """Where `grad` cannot stand for a gradient of type `expected`; None if that is unknown."""
    with DisableTorchFunction():
        found = aligned(relied_on(scope, read(grad)), expected)
    if found.is_zero:
        return []
    shared = [axis for axis in expected.axes if axis in found.axes]
    wrong = [
        Misfit(axis, expected.axes[axis], found.axes[axis])
        for axis in shared
        if not gradient_fits(expected.axes[axis], found.axes[axis])
    ]
    return wrong if wrong or len(shared) == len(expected.axes) else None


def after_hook(scope: Scope, expected: TensorType, grad: Tensor) -> TensorType:
    """The type of a leaf's gradient once a hook has made it `grad`."""
    wrong = misfits(scope, expected, grad)
    if wrong is not None:
        return expected.with_axes({misfit.axis: misfit.found for misfit in wrong})
    with DisableTorchFunction():
        found = aligned(relied_on(scope, read(grad)), expected)
    # Whatever was out of sight may have reduced it.
    unseen = [axis for axis, kind in expected.axes.items() if kind is P and axis not in found.axes]
    return expected.without_axes(unseen) if expected.axes else UNKNOWN
