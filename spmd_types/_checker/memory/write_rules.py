"""What a write may do to the type of its target, and of the target's aliases."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core.axis_types import I, P, R, V
from ..._core.diagnostics.codes import Code
from ..._core.diagnostics.errors import Conflict
from ..._core.mesh_axis import MeshAxis
from ..._core.regions import Region
from ..._core.rules.local import Operand
from ..._core.tensor_type import EMPTY, Content, TensorType
from ..._runtime import memory
from ..._runtime.scope import Phase, Scope, current_scope
from ..._runtime.tags import Origin, own_type
from ..operands import on_mesh, settled
from ..ops.plan import infer
from ..verdict.trails import leaves_around
from .owners import is_own_share, note_share_written
from .untracked import changes_gradient


def written_type(
    scope: Scope,
    target: Tensor,
    before: TensorType | None,
    value: TensorType,
    *,
    replaces: bool,
    takes_gradient: bool = False,
    region: Region | None = None,
    rebinds: bool = False,
) -> TensorType | None:
    """The type of `target` once `value` is written to it, or None if it is bound to a parameter's.

    `replaces` says that the old values play no part, and `rebinds` that `target` gets other memory.
    Raises a `Conflict` about operand 0.
    """
    if memory.is_parameter(target):
        if before is None:
            return value.firm()
        for whole in () if rebinds else leaves_around(target):  # As a ZeRO optimizer's shard is.
            _less_own_share(scope, target, memory.parameter_types(target, whole), value, region)
        value = _less_own_share(scope, target, [] if rebinds else [before], value, region)
        return _parameter_type(scope, before, value)
    if parameters := memory.parameter_types(target, region):
        shared = _less_own_share(scope, target, parameters, value, region)
        kept = [_parameter_type(scope, typ, shared, same_dims=False) is typ for typ in parameters]
        if before is not None and before.content is Content.DATA:
            for axis in before.sharded:  # The alias has dims of its own.
                _require_same_shard(before, value, axis)
        if all(kept):
            return None
    if before is None or before is value:
        return value
    try:
        old = on_mesh(scope, before)
    except Conflict:
        if replaces:
            return value
        raise
    after = _changed_type(scope, target, old, value, replaces, takes_gradient)
    return before if after is old else after


def _less_own_share(
    scope: Scope,
    target: Tensor,
    parameters: Iterable[TensorType],
    value: TensorType,
    region: Region | None,
) -> TensorType:
    """`value`, as if it were R where it is an owner's update, which is judged later."""
    owned = {
        axis: _overwritten(typ, value, axis)
        for typ in parameters
        if typ is not value and typ.content is value.content is Content.DATA
        for axis, kind in typ.certain().axes.items()
        if kind in (R, I) and value.axes.get(axis) is V and is_own_share(scope, target, axis)
    }
    for conflict in owned.values():
        note_share_written(scope, target, region, conflict)
    return value.with_axes(dict.fromkeys(owned, R)) if owned else value


def beside_the_rest(
    scope: Scope, base: Tensor, value: TensorType, brings_gradient: bool
) -> TensorType:
    """`value`, as a part of `base`. A tensor has one gradient, so its parts are all R or all I."""
    around = settled(base, memory.type_of(base))
    if around is None or around.content is not Content.DATA or value.is_zero:
        return value
    around = on_mesh(scope, around)
    axes = [axis for axis, kind in value.axes.items() if I in (kind, around.axes.get(axis))]
    if not axes:
        return value
    pair = [
        Operand(TensorType.of({a: t.axes[a] for a in axes if a in t.axes}), takes_gradient)
        for t, takes_gradient in ((around, base.requires_grad), (value, brings_gradient))
    ]
    joined = infer(scope.replace(strict=False), pair, [frozenset({0, 1})])
    return value.with_axes({a: k for a, k in joined.axes.items() if {k, value.axes[a]} == {R, I}})


def as_part_of_shard(
    base: Tensor, before: TensorType, value: TensorType, sources: Sequence[Any]
) -> TensorType:
    """What replaces a part of a sharded tensor is sharded alike, or broadcast along that dim."""
    tensors = [source for source in sources if isinstance(source, Tensor)]
    if before.spec is None or value.content is not Content.DATA:
        return value
    for axis in (own_type(base) or EMPTY).sharded:
        if axis in before.sharded and value.sharded.get(axis, -1) not in (-1, before.sharded[axis]):
            raise Conflict(
                Code.SHARDINGS_DISAGREE,
                f"`{{op}}` writes a value that is {value.label(axis)} on `{{axis}}` into {{0}}, "
                f"a part of a tensor, where it is {before.label(axis)}",
                axis,
                [0],
                help='shard them alike with redistribute(x, "{axis}", src=..., dst=...)',
            )
    spec = list(value.spec or [()] * len(before.spec))
    for dim, entry in enumerate(before.spec, -len(before.spec)):
        is_broadcast = all(x.ndim < -dim or x.shape[dim] == 1 for x in tensors)
        if is_broadcast and not spec[dim] and all(value.axes.get(a) in (R, I) for a in entry):
            spec[dim], value = entry, value.with_axes(dict.fromkeys(entry, V))
    return value.replace(spec=tuple(spec)) if any(spec) else value


def _changed_type(
    scope: Scope,
    target: Tensor,
    old: TensorType,
    value: TensorType,
    replaces: bool,
    takes_gradient: bool,
) -> TensorType:
    if value.is_zero:
        return old.replace(content=Content.ZERO, mixed=()) if old.axes else value
    kept, guessed = {}, set(value.loose)
    for axis, was in old.axes.items():
        now = value.axes.get(axis)
        if {was, now} == {R, I}:
            if not takes_gradient and old.content is Content.DATA:
                kept[axis] = was
        elif now is None or now is was or old.content is not Content.DATA:
            continue
        elif replaces:
            # Equal values are varying ones too, so the target may be declared V again.
            guessed |= {axis} if was is V else set()
        elif not _may_become(scope, target, old, value, axis):
            raise Conflict(
                Code.WRITE_CHANGES_TYPE,
                f"`{{op}}` would change {{0}} from {was!r} to {now!r} on `{{axis}}` in place",
                axis,
                [0],
                help="use the out-of-place form",
            )
    if kept or guessed != value.loose:
        value = value.replace(axes={**value.axes, **kept}, loose=guessed)
    # The local rules know nothing of specs, and a write moves no dims.
    return value.replace(spec=old.spec) if value.spec is None and not replaces else value


def _may_become(
    scope: Scope, target: Tensor, old: TensorType, value: TensorType, axis: MeshAxis
) -> bool:
    was, now = old.axes[axis], value.axes[axis]
    if axis in old.loose or axis in value.mixed:
        return True
    if now is V:
        return was is not P and (scope.follows or not target.requires_grad)
    return (was, now) == (V, P) and (scope.phase is Phase.BACKWARD or not scope.local)


def _parameter_type(
    scope: Scope, own: TensorType, value: TensorType, *, same_dims: bool = True
) -> TensorType:
    """`own`, unless the write settles an axis on which that was only a guess."""
    if value is own or value.content is not Content.DATA:
        return own
    try:
        typ = on_mesh(scope, own)
    except Conflict:
        return own
    settled = {}
    for axis, was in typ.axes.items():
        now = value.axes.get(axis)
        if now is None or (now is not P and was is V) or {was, now} <= {R, I} or was is now:
            if same_dims:
                _require_same_shard(typ, value, axis)
        elif axis in typ.loose or own.content is not Content.DATA:
            settled[axis] = now
        else:
            raise _overwritten(typ, value, axis)
    return typ.with_axes(settled).replace(spec=value.spec or typ.spec) if settled else own


def _require_same_shard(typ: TensorType, value: TensorType, axis: MeshAxis) -> None:
    if (
        typ.spec is None
        or value.spec is None
        or not (axis in typ.sharded and axis in value.sharded)
    ):
        return
    dim, both = typ.sharded[axis], typ.sharded.keys() & value.sharded.keys()
    if dim != value.sharded[axis] or (
        [a for a in typ.spec[dim] if a in both] != [a for a in value.spec[dim] if a in both]
    ):
        raise _overwritten(typ, value, axis)


def _overwritten(typ: TensorType, value: TensorType, axis: MeshAxis) -> Conflict:
    is_replica = typ.axes[axis] in (R, I)
    return Conflict(
        Code.PARAMETER_OVERWRITTEN,
        f"`{{op}}` writes a value that is {value.label(axis)} on `{{axis}}` into {{0}}, "
        f"a parameter that is {typ.label(axis)}",
        axis,
        [0],
        why="the ranks of `{axis}` would write different values, and their copies would drift apart"
        if is_replica
        else None,
        help="reduce what is written over `{axis}` first, or declare the parameter V there;\n"
        "to update it shard by shard, write only this rank's part of it, and then all-gather that"
        if is_replica
        else 'redistribute what is written: redistribute(x, "{axis}", src=..., dst=...)',
    )


def commit(target: Tensor, after: TensorType | None, what: str | None = None) -> None:
    """Record a write that `written_type` has allowed. `what` names it if it changes the type."""
    before = own_type(target)
    if after is None:
        return
    if memory.is_parameter(target):
        if after is not before:
            memory.stamp(target, after)
            memory.pin(target, after)
        return
    changed = what is not None and after is not before and (not before or before.axes != after.axes)
    record(target, after, Origin(what) if what and changed else None)


def record(target: Tensor, after: TensorType, origin: Origin | None) -> None:
    """A tensor that is changed behind autograd's back keeps its own type, as its history does."""
    if (
        not torch.is_grad_enabled()
        and target.requires_grad
        and current_scope().phase is Phase.PROGRAM
        and changes_gradient(own_type(target), after) is not None
    ):
        memory.log_region(target, memory.region_of(target), after)
    else:
        memory.record_write(target, after, origin)
