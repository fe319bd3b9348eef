"""The writes of one call: decided before it runs, and recorded after."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._core.axis_types import P
from ..._core.diagnostics.errors import Conflict
from ..._core.tensor_type import UNKNOWN, Content, TensorType
from ..._ops import BoundCall
from ..._runtime import memory
from ..._torch.arguments import tensors_in
from ..._torch.functorch import requires_grad
from ..._torch.private import DisableTorchFunction
from ..errors import refuse
from ..memory.owners import note_overwritten
from ..memory.segments import Segment, cut_into_pieces, record_pieces
from ..memory.write_rules import as_part_of_shard, beside_the_rest, commit, written_type
from ..operands import ZERO
from ..own_losses import note_accumulation
from ..verdict.updates import note_write
from .call import OpCall, Types
from .plan import Plan


class PlannedWrite(NamedTuple):
    target: Tensor
    type: TensorType | None
    pieces: Sequence[tuple[Segment, TensorType | None]] = ()


class Rewrite(NamedTuple):
    """In the memo, an in-place op that changes no type, as a fused optimizer's does."""

    targets: tuple[int, ...]
    """Their places among the call's tensors."""


class Writes:
    def __init__(self, call: OpCall) -> None:
        # The call owns this. A cycle would keep its tensors until the next garbage collection.
        self.call: OpCall = weakref.proxy(call)
        self.items: list[PlannedWrite] = []
        self.plan: Plan | None = None
        """The plan for what is written, if it also serves for the call's result."""
        self._values: Plan | None = None
        self._is_refused = False
        self._check()

    def record(self) -> None:
        for target, typ, pieces in self.items:
            self._note_update(target)
            with DisableTorchFunction():  # Each attribute would go through the modes beneath ours.
                if pieces:
                    record_pieces(target, pieces)
                else:
                    commit(target, typ, f"written by `{self.call.invocation.name}`")
                    if typ is not None and P in typ.axes.values():
                        note_accumulation(target, self.call.values)

    def _note_update(self, target: Tensor) -> None:
        plan = self._values
        if plan is not None and not (torch.is_grad_enabled() and target.requires_grad):
            is_refused = self._is_refused or plan.conflict is not None
            note_write(self.call.scope, target, memory.type_of(target), plan.result(0), is_refused)

    def _check(self) -> None:
        """Decide what the call's writes will do, so that a refused one does not happen."""
        invocation, kwargs = self.call.invocation, self.call.kwargs
        op = invocation.op
        outs = tensors_in(kwargs["out"]) if kwargs.get("out") is not None else []
        targets = outs
        if not outs and (invocation.inplace or self._has_inplace_flag()):
            targets = tensors_in(
                self.call.args[0] if self.call.args else next(iter(kwargs.values()))
            )[:1]
        others = BoundCall(op, self.call.args, kwargs).written() if op.writes else []
        others = [tensor for tensor in others if not any(tensor is t for t in targets)]
        if not (targets or others) or any(out.numel() == 0 for out in outs):
            return  # An empty `out` is about to be resized, and so is as good as new.
        replaces = bool(outs) or (bool(targets) and op.overwrites)
        if len(targets) == 1 and not others and self._check_pieces(targets[0], replaces):
            return
        self.call.types = types = self._less_cleared(self.call.read(targets if replaces else ()))
        receiver = targets[0] if replaces and not outs else None
        outputs = targets or (others[:1] if op.pointwise else [])
        plan = self.call.plan(outputs, types, receiver, before_running=True)
        self.plan = plan if targets or op.pointwise else None
        if not plan.results:
            return
        self._values = plan
        for at, target in enumerate(targets):
            after = self._written(
                target, self.call.type_in(types, target), plan.result(at), replaces
            )
            self.items.append(PlannedWrite(target, after))
        for target in others:
            before = self.call.type_in(types, target)
            value = plan.result(0).replace(spec=before and before.spec, content=Content.DATA)
            if before is not None and before.is_zero and op.pointwise:
                value = value.replace(spec=plan.result(0).spec)
            self.items.append(PlannedWrite(target, self._written(target, before, value, False)))

    def _less_cleared(self, types: Types) -> Types:
        """A slot that was cleared takes the type of the next gradient, whatever it held before."""
        is_cleared = self.call.invocation.op.adds and types and types[0] and types[0].is_zero
        if is_cleared and any(map(memory.holds_gradient, self.call.values[1:])):
            return (ZERO, *types[1:])
        return types

    def _has_inplace_flag(self) -> bool:
        if "inplace" in self.call.kwargs:
            return bool(self.call.kwargs["inplace"])
        op = self.call.invocation.op
        return "inplace" in op.params and bool(
            BoundCall(op, self.call.args, self.call.kwargs)["inplace"]
        )

    def _check_pieces(self, target: Tensor, replaces: bool) -> bool:
        """An elementwise write into a bucket treats each part of it by itself."""
        op = self.call.invocation.op
        pieces = (op.pointwise or op.overwrites) and cut_into_pieces(self.call.values, target)
        if not pieces:
            return False
        receiver = target if replaces and "out" not in self.call.kwargs else None
        parts = []
        for piece in pieces:
            self.plan = self.call.plan([target], piece.types, receiver, before_running=True)
            if self._values is None or self._values.verified:
                self._values = self.plan
            before, value = self.call.type_in(piece.types, target), self.plan.result(0)
            parts.append((piece, self._written(target, before, value, replaces, piece)))
        self.items.append(PlannedWrite(target, None, parts))
        return True

    def _written(
        self,
        target: Tensor,
        before: TensorType | None,
        value: TensorType,
        replaces: bool,
        piece: Segment | None = None,
    ) -> TensorType | None:
        takes_gradient = torch.is_grad_enabled() and any(map(requires_grad, self.call.values))
        with DisableTorchFunction():
            base = target._base
        try:
            if base is not None and target.numel() < base.numel():
                others = [v for v in self.call.values if not (replaces and v is target)]
                if takes_gradient:
                    brings_gradient = any(map(requires_grad, others))
                    value = beside_the_rest(self.call.scope, base, value, brings_gradient)
                if replaces and before is not None and not self.call.scope.local:
                    value = as_part_of_shard(base, before, value, others)
            if takes_gradient and memory.tracked:
                memory.begin_history(target)
            if replaces and memory.tracked:
                sources = list(self.call.values)
                del sources[next(at for at, x in enumerate(sources) if x is target)]
                note_overwritten(target, value, sources, piece and piece.region_in(target))
            return written_type(
                self.call.scope,
                target,
                before,
                value,
                replaces=replaces,
                takes_gradient=takes_gradient,
                region=piece and piece.region_in(target),
            )
        except Conflict as conflict:
            others = [value for value in self.call.values if value is not target][:3]
            operands = [target, *(others or [target])]  # A conflict may also be about the value.
            shown, self._is_refused = (self.call.args, self.call.kwargs), True
            refuse(
                self.call.scope,
                conflict,
                self.call.invocation.name,
                operands,
                shown,
                others,
                is_traced=not takes_gradient,
            )
            return None if memory.is_parameter(target) else UNKNOWN

    def plain_rewrite(self) -> Rewrite | None:
        """None unless the call wrote its receiver, and left each target the type that it had."""
        plan, call, writes = self.plan, self.call, self.items
        if not (plan and plan.results and writes and call.args and call.types and call.types[0]):
            return None
        own, value = call.types[0], plan.results[0]
        is_plain = (
            writes[0].target is call.args[0]
            and writes[0].type is own
            and (value if value.spec else value.replace(spec=own.spec)) is own  # As in local mode.
            and all(each.type is call.type_in(call.types, each.target) for each in writes[1:])
            and not (torch.is_grad_enabled() and any(map(requires_grad, call.values)))
            and call.is_plain(plan)
        )
        if not is_plain:
            return None
        places = list(map(id, call.values))
        if len(writes) > 1 and len(set(places)) < len(places):  # The next call's may be distinct.
            return None
        return Rewrite(tuple(places.index(id(each.target)) for each in writes))
