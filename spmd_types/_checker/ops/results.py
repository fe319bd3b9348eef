"""Stamping the results of one call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core.axis_types import P
from ..._core.tensor_type import UNKNOWN
from ..._ops import Result
from ..._runtime import memory
from ..._runtime.scope import Phase
from ..._runtime.tags import ORIGIN, TYPE, Origin, is_dtensor, origin_of, own_type
from ..._torch.arguments import tensors_in
from ..._torch.private import DisableTorchFunction
from ..memo import remember
from ..memory.segments import cut_into_pieces, record_pieces
from ..memory.untracked import unrecorded_change
from .call import OpCall
from .plan import Plan
from .positions import note_positions


def stamp_views(call: OpCall, outputs: Sequence[Tensor]) -> bool:
    """A view of a tensor whose parts differ reads only its own part, and only when used."""
    base = call.values[0] if call.values else None
    if not (memory.tracked and outputs and memory.is_tracked(base)):
        return False
    assert isinstance(base, Tensor)
    if not call.only_views(outputs):
        return False
    is_slot = sum(map(Tensor.numel, outputs)) < base.numel() and memory.has_many_parts(base)
    parts = [] if is_slot else memory.parts_of(base)
    is_uniform = parts is None or len({part.type for part in parts}) == 1
    if is_uniform:
        stamp_new(call, outputs)
    own, is_current = own_type(base), parts is None or (is_uniform and not unrecorded_change(base))
    for output in outputs:
        if output is base:
            continue
        found = own_type(output) or UNKNOWN
        if is_current:
            memory.stamp(output, found)
            continue
        if own is not None:
            setattr(output, TYPE, own.replace(spec=found.spec))
        memory.inherit_epoch(output, base)
    return True


def stamp_new(
    call: OpCall,
    outputs: Sequence[Tensor],
    shortcut: Any = None,
    wrote: bool = False,
    is_lone: bool = False,
) -> Plan:
    """`is_lone` says that the call returned one tensor, and not a container."""
    outs = tensors_in(call.kwargs.get("out"))
    fresh = [t for t in outputs if not any(t is v for v in call.values)] + outs
    if len(fresh) == 1 and call.invocation.op.pointwise and not fresh[0].requires_grad:
        pieces = cut_into_pieces(call.values, fresh[0])
        if pieces:
            plans = [call.plan(outputs, piece.types) for piece in pieces]
            parts = zip(pieces, (plan.result(0) for plan in plans), strict=True)
            record_pieces(fresh[0], list(parts))
            return plans[0]
    call.types = types = call.types or call.read(outs)
    plan = call.plan(outputs, types)
    if not plan.results:
        if call.invocation.op.result is Result.READ and call.scope.phase is not Phase.FORWARD:
            call.scope.session.reads.note(types)  # type: ignore[union-attr]
        return plan
    origin = _origin(call, plan)
    for at, output in enumerate(outputs):
        if any(output is tensor for tensor in fresh) and not is_dtensor(output):
            setattr(output, TYPE, plan.result(at))
            if origin is not None:
                setattr(output, ORIGIN, origin)
            if plan.result(at).is_zero and not call.invocation.op.view:
                _vouch_for(output)
    if not call.scope.local and note_positions(call.invocation.op, call.args, call.kwargs, outputs):
        return plan
    typ = plan.results[0]
    if outs or wrote or any(other is not typ for other in plan.results):
        return plan
    is_pending = P in typ.axes.values()
    if not call.is_plain(plan):
        # As are most ops of a script that has no types.
        if not (is_pending or call.was_forgiven) and call.always_comes_to(plan):
            remember(call.scope, call.key, plan)
        return plan
    if not is_pending:
        remember(call.scope, call.key, typ)
    if shortcut is not None and plan.coarse and (call.scope.local or _has_plain_strides(call)):
        if not is_pending:
            remember(call.scope, shortcut, typ)
        elif origin is not None and plan.summed and is_lone and fresh:
            remember(call.scope, shortcut, (typ, origin.what))
    return plan


def _has_plain_strides(call: OpCall) -> bool:
    """The mode's key leaves strides out. What passes without an expanded dim passes with one."""
    return all(
        value.layout is torch.strided and not value.is_nested and 0 not in value.stride()
        for value in call.values
    )


def _origin(call: OpCall, plan: Plan) -> Origin | None:
    """Pending sums remember where they began, since that is where a reduction is missing."""
    if plan.summed:
        return Origin(f"left as a pending sum by `{call.invocation.name}`")
    if P not in plan.results[0].axes.values():
        return None
    pending = (
        v for v, t in zip(call.values, call.types, strict=True) if t and P in t.axes.values()
    )
    return origin_of(next(pending, None))


def _vouch_for(zeros: Tensor) -> None:
    # Some factories fill their result with a write of their own.
    with DisableTorchFunction():
        if not zeros.is_inference() and zeros._version:
            memory.note_version(zeros)
