"""What DDP, FSDP and pipeline stages share: each speaks for a module on its own axes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor

from .._checker.errors import refuse
from .._checker.mode import unchecked
from .._checker.operands import read
from .._checker.session import session_of
from .._core.axis_types import AxisType, I, P, R
from .._core.diagnostics.codes import Code
from .._core.diagnostics.errors import Conflict
from .._core.mesh_axis import MeshAxis
from .._core.tensor_type import EMPTY, TensorType
from .._runtime import memory
from .._runtime.annotations.tensors import relabel
from .._runtime.scope import Scope, current_scope
from .._runtime.tags import is_dtensor, own_type
from .._torch.arguments import tensors_in
from .._torch.patching import while_checking

Original = Callable[..., Any]


def run_unchecked(original: Original, *args: Any, **kwargs: Any) -> Any:
    scope = current_scope()
    if scope.session is None:
        return original(*args, **kwargs)
    with unchecked(scope, observed=True):
        return original(*args, **kwargs)


def trust(owner: Any, *names: str) -> None:
    """Have these methods, which are the library's bookkeeping, run unchecked."""
    for name in names:
        while_checking.wrap(owner, name)(run_unchecked)


def carry_types(before: Any, after: Any) -> None:
    """Give the tensors of `before`, which were moved or cast unchecked, their types back."""
    for old, new in zip(tensors_in(before), tensors_in(after), strict=False):
        if own_type(new) is None and (typ := read(old)) is not None:
            memory.stamp(new, typ)


def claim_axes(scope: Scope, axis: MeshAxis, values: Any) -> tuple[MeshAxis, ...]:
    """Allow a loss for each rank of `axis`, and return the axes that the program calls it by.

    Without a mesh, those are the ones on which some of `values` are typed.
    """
    session_of(scope).reduced_axes.add(axis)
    session_of(scope).wrapped_axes.add(axis)
    spoken: Iterable[MeshAxis] = scope.mesh_axes
    if scope.mesh is None:
        spoken = dict.fromkeys(a for x in tensors_in(values) for a in (own_type(x) or EMPTY).axes)
        if not spoken and session_of(scope).ambient and axis.size() > 1:
            return (axis,)  # A command checks even a script that declares nothing.
    return tuple(part for part in spoken if part <= axis)


def assume(
    tensor: Tensor, axes: Sequence[MeshAxis], kind: AxisType, what: str, *, loose: bool = False
) -> None:
    """Type `tensor` on those of `axes` on which the program has not."""
    before = memory.type_of(tensor)
    typ = (before or EMPTY).firm()
    free = [
        axis
        for axis in axes
        if (axis in typ.loose and not loose) or all(map(axis.isorthogonal, typ.axes))
    ]
    if free and not is_dtensor(tensor):
        typ = typ.with_axes(dict.fromkeys(free, kind))
        relabel(tensor, before, typ.replace(loose={*typ.loose, *free}) if loose else typ, what)


def reduced(gradient: TensorType, axes: Iterable[MeshAxis]) -> TensorType:
    """The type of a gradient once it is averaged over `axes`."""
    axes = list(axes)
    inside = [a for a, kind in gradient.axes.items() if kind is P and any(a <= b for b in axes)]
    return gradient.with_axes(dict.fromkeys(inside, R))


def unequal_axes(typ: TensorType, axis: MeshAxis) -> list[MeshAxis]:
    """The parts of `axis` on which a tensor of this type differs between ranks."""
    return [part for part, kind in typ.axes.items() if kind not in (R, I) and part <= axis]


def require_replicated(scope: Scope, parameter: Tensor, axis: MeshAxis, wrapper: str) -> None:
    typ = (own_type(parameter) or EMPTY).firm().certain()
    for part in unequal_axes(typ, axis)[:1]:
        conflict = Conflict(
            Code.PARAMETER_OVERWRITTEN,
            f"`{{op}}` treats {{0}} as the same on all ranks of `{{axis}}`, "
            f"but it is {typ.label(part)} there",
            part,
            [0],
            why="it would average the gradients of different parameters",
            help="give the wrapper a group without `{axis}`, or have it ignore this parameter",
        )
        refuse(scope, conflict, wrapper, [parameter])
