"""Checking calls of `torch.distributed`, raw and functional."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..._core.axis_types import I, R
from ..._core.diagnostics.codes import Code
from ..._core.diagnostics.errors import Conflict, diagnose
from ..._core.distributed_calls import REDUCING, RETURN_THEIR_INPUT, Kind
from ..._core.mesh_axis import MeshAxis
from ..._core.rules.raw import RawCall, raw_result, received
from ..._core.tensor_type import EMPTY, UNKNOWN, Content, TensorType
from ..._runtime import memory
from ..._runtime.mesh.axes import axis_of_group
from ..._runtime.naming import quoted_name
from ..._runtime.scope import Phase, Scope
from ..._runtime.tags import Origin, is_dtensor, origin_of, own_type
from ..._runtime.trace_log import Tracing, log_types
from ..._torch.arguments import tensors_in
from ..._torch.c10d import ParsedCall, parse_call
from ..._torch.frames import CALLER
from ..._torch.private import DisableTorchFunction
from ..errors import refuse
from ..events import Collective
from ..memory.owners import note_overwritten
from ..memory.segments import Segment, cut_into_pieces, record_pieces, whole_type
from ..memory.untracked import note_hidden_write, note_unfinished
from ..memory.write_rules import commit, written_type
from ..operands import is_verified, notify_watches, read, settled, stamp_result, stamp_results
from ..ops.plan import Plan
from ..routes import handles, operator_name
from ..session import session_of
from ..verdict import doubts
from ..verdict.gaps import Gap, mark, unseen
from .fallbacks import FALLBACKS, CollectiveAttempt
from .intercept import WITH_ROWS, WITHOUT_ROWS


def _parse(func: Any, args: Any, kwargs: dict[str, Any]) -> ParsedCall | None:
    """None for a call that does nothing, or that PyTorch is about to refuse."""
    call = parse_call(func, args, kwargs)
    return None if call is None or any(map(is_dtensor, (*call.inputs, *call.outputs))) else call


def _issue(scope: Scope, call: ParsedCall, func: Any, args: Any, kwargs: Any, checked: bool) -> Any:
    session = session_of(scope)
    if not session.watches_collectives:
        return func(*args, **kwargs)
    event = Collective(call.kind, call.group, call.inputs, call.outputs, call.arguments, checked)
    session.notify(scope, "before_collective", event)
    result = func(*args, **kwargs)
    event = event._replace(outputs=call.outputs or tensors_in(result))
    session.notify(scope, "after_collective", event, result)
    return result


@handles(*WITH_ROWS, paused=True)
def _unchecked(scope: Scope, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    call = _parse(func, args, kwargs)
    if call is None:
        return func(*args, **kwargs)
    result = _issue(scope, call, func, args, kwargs, checked=False)
    unseen.communicates = True
    # It makes no node, so nothing else would show that it lies on the way of a gradient.
    is_hidden = unseen.since is not None and not (call.returns_output or call.kind is Kind.SEND)
    if is_hidden and torch.is_grad_enabled():
        mark(call.inputs, Gap(doubts.UNSEEN_FORWARD))
    for target in call.outputs:
        note_overwritten(target, UNKNOWN, ())
        # It goes on reporting its type, but that is no longer relied on.
        typ = memory.type_of(target)
        if typ is not None and not _belongs_to_parameter(target):
            kept = _survives_broadcast(call, typ)
            memory.record_write(target, typ.firm() if kept else typ.replace(content=Content.OPAQUE))
    return result


def _survives_broadcast(call: ParsedCall, typ: TensorType) -> bool:
    is_equal = all(kind in (R, I) for kind in typ.axes.values())
    return call.kind is Kind.BROADCAST and is_equal and typ.content is not Content.OPAQUE


@handles(*WITH_ROWS)
def _checked(scope: Scope, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    call = _parse(func, args, kwargs)
    if call is None:
        return func(*args, **kwargs)
    axis = axis_of_group(call.group)
    batches = [([x], call.outputs[at : at + 1]) for at, x in enumerate(call.inputs)]
    batches = batches if call.itemwise else [(call.inputs, call.outputs)]
    with DisableTorchFunction():  # Each attribute would go through the modes beneath ours.
        checks = [_CollectiveCheck(scope, call, axis, *batch) for batch in batches]
    result = _issue(scope, call, func, args, kwargs, checked=True)
    returned = tensors_in(result) if call.returns_output else []
    with DisableTorchFunction():
        for at, check in enumerate(checks):
            check.finish(returned[at : at + 1])
    is_running = isinstance(result, dist.Work) and not call.is_queued
    if (
        is_running
        and call.outputs
        and scope.phase is not Phase.FORWARD
        and not CALLER.is_pytorchs_collective
    ):
        note_unfinished(result, call.outputs, call.name, scope)
    return result


class _CollectiveCheck:
    """One collective: its types are decided before it is issued, and recorded after."""

    def __init__(
        self,
        scope: Scope,
        call: ParsedCall,
        axis: MeshAxis,
        sources: list[Tensor],
        targets: list[Tensor],
    ) -> None:
        self.scope, self.call, self.axis = scope, call, axis
        self.sources, self.targets = sources, targets
        self.pieces: list[tuple[Segment, TensorType | None]] = []
        self.before: TensorType | None = None
        self.after = UNKNOWN
        self.writes: list[TensorType | None] = []
        if call.kind is Kind.SEND:
            return
        in_place = len(sources) == 1 and len(targets) == 1 and sources[0] is targets[0]
        if in_place and (pieces := cut_into_pieces(sources, sources[0])):
            for piece in pieces:
                self.before = piece.types[0]
                is_padding = self.before is not None and self.before.is_zero
                typ = None if is_padding else self._result(self.before)
                self.pieces.append((piece, typ and self._written(targets[0], typ, piece)))
            return
        if sources:
            types = [settled(x, whole_type(scope, call.name, x)) for x in sources]
            self.before = types[0] if len(set(types)) == 1 else memory.join(types)[0]
            # A gradient that is zero here has been cleared on every rank, and goes on being so.
            is_cleared = self.before and self.before.is_zero and memory.holds_gradient(sources[0])
            self.after = (
                self.before
                if in_place and is_cleared and self.before
                else self._result(self.before)
            )
            if call.dims and self.after.sharded:  # Another dim is sharded now.
                self.after = self.after.replace(spec=None, open=True)
        self.writes = [self._written(target, self._for_buffer(target)) for target in targets]

    def _result(self, typ: TensorType | None) -> TensorType:
        scope, call, reduction = self.scope, self.call, self.call.reduction
        is_differentiable = call.returns_output and torch.is_grad_enabled()
        described = RawCall(
            call.kind,
            self.axis,
            reduction and reduction.name,
            is_differentiable and self.sources[0].requires_grad,
            session_of(scope).traffic.is_averaged(self.axis),
        )
        typ = typ or EMPTY
        strict = scope.strict and not scope.follows
        typ = typ if scope.strict else typ.certain()
        typ = typ.replace(open=True) if scope.follows else typ
        found = _outcome(typ, described, scope, strict)
        for fallback in FALLBACKS:
            if isinstance(found, Conflict):
                attempt = CollectiveAttempt(scope, strict, typ, described, self.sources)
                retry = fallback(attempt, found, CALLER)
                if isinstance(retry, CollectiveAttempt):
                    found = _outcome(retry.type, described, scope, retry.strict)
                elif retry is not None:
                    found = retry
        if isinstance(found, Conflict):
            refuse(scope, found, call.name, self.sources)
            return UNKNOWN
        return found

    def _for_buffer(self, buffer: Tensor) -> TensorType:
        annotated = read(buffer)
        if not self.sources:
            return received(annotated, self.axis, self.scope.mesh, _peer_offsets(self.call))
        after, source = self.after, self.sources[0]
        spec = after.spec if buffer.ndim == source.ndim else None
        after = after.replace(spec=spec)
        if annotated is None or annotated.content is not Content.DATA:
            # The sum of gradients lands in a buffer that is made like the parameter's shard.
            if self.call.kind is Kind.REDUCE_SCATTER and annotated and not after.sharded:
                return after.replace(spec=annotated.spec or spec)
            return after
        # A buffer that was declared I, or with a sharding, says what the table leaves open.
        declared = {a: I for a, k in annotated.axes.items() if k is I and after.axes.get(a) is R}
        after = after.with_axes(declared) if declared else after
        has_own_spec = annotated.spec is not None and buffer is not source
        return after.replace(spec=annotated.spec) if has_own_spec else after

    def _written(self, target: Tensor, typ: TensorType, piece: Segment | None = None) -> Any:
        is_parameter = memory.is_parameter(target)
        before = own_type(target) if is_parameter else None
        if is_parameter and before is None:
            # A pipeline receives activations in a leaf that requires grad.
            return None if isinstance(target, torch.nn.Parameter) else typ
        try:
            self._require_whole_parameter(target)
            region = piece and piece.region_in(target)
            note_overwritten(target, typ, self.sources, region, shared_over=self.axis)
            return written_type(self.scope, target, before, typ, replaces=True, region=region)
        except Conflict as conflict:
            refuse(self.scope, conflict, self.call.name, [target])
            return None

    def _require_whole_parameter(self, target: Tensor) -> None:
        if self.call.kind not in (Kind.BROADCAST, Kind.ALL_REDUCE):
            return
        shards = [axis for axis in (own_type(target) or EMPTY).sharded if axis <= self.axis]
        if shards and _belongs_to_parameter(target):
            raise Conflict(
                Code.PARAMETER_OVERWRITTEN,
                "`{op}` gives every rank of `{axis}` the same values for {0}, "
                "a parameter that `{axis}` shards",
                shards[0],
                [0],
                why="its shards would become copies of each other",
                help="synchronise a parameter only over the axes on which it is R or I",
            )

    def finish(self, returned: Sequence[Tensor]) -> None:
        scope, name, axis = self.scope, self.call.name, self.axis
        origin = Origin("reduced" if self.call.kind in REDUCING else name, None, axis)
        session_of(scope).traffic.note(self.call.kind, axis, self.sources)
        if self.call.kind is Kind.RECV and scope.phase is Phase.PROGRAM:
            # As in a pipeline, whose last stage has a loss that no other rank has.
            kinds = received(None, axis, scope.mesh, _peer_offsets(self.call)).axes
            session_of(scope).reduced_axes.update(kinds)
        if self.pieces:
            record_pieces(self.targets[0], self.pieces)
        for target, typ in zip(self.targets, self.writes, strict=False):
            if typ is not None and not memory.is_parameter(target):
                memory.record_write(target, typ, origin)
            else:
                commit(target, typ)
        for output in returned:
            stamp_result(output, self.after, origin)
        if self.call.kind is Kind.REDUCE_SCATTER and all(map(memory.holds_gradient, self.sources)):
            for target in self.targets:
                if found := memory.memory_of(target, create=True):
                    found.holds_gradient = True
        if returned and memory.tracked:
            notify_watches(self.sources, returned)
        if scope.phase is Phase.PROGRAM and axis.size() > 1:
            self._note_autograd()
        if self.sources and self.call.kind is not Kind.SEND:
            verified = is_verified(scope, self.before or UNKNOWN)
            is_accounted_for = self.before or CALLER.is_pytorchs_collective
            gap = None if is_accounted_for else "a collective's input has no type"
            plan = Plan((self.before or UNKNOWN,), None, gap, verified)
            session_of(scope).note_collective(scope, name, plan, [*returned, *self.targets])
        if Tracing.enabled:
            log_types(name, [self.before], own_type(returned[0]) if returned else None)

    def _note_autograd(self) -> None:
        for target in self.targets:
            note_hidden_write(target, self.call.name, self.axis, self.before)
        cut = [x for x in self.sources if x.requires_grad]
        if cut and self.call.fills_buffer and torch.is_grad_enabled():
            warning = diagnose(
                Code.GRADIENT_CUT,
                f"`{self.call.name}` takes {quoted_name(cut[0], 'a tensor')}, which requires grad, "
                "but no gradient will flow back through it",
                help="use the differentiable form, such as spmd.all_gather; "
                "if no gradient is wanted, pass x.detach()",
                axis=self.axis,
            )
            session_of(self.scope).warn(warning)
            mark(cut, Gap(doubts.cut(self.call.name)))


def _outcome(typ: TensorType, call: RawCall, scope: Scope, strict: bool) -> TensorType | Conflict:
    try:
        return raw_result(typ, call, scope.mesh, strict=strict)
    except Conflict as conflict:
        # A traceback would keep the call's tensors alive until the next garbage collection.
        conflict.__context__ = None
        return conflict.with_traceback(None)


def _peer_offsets(call: ParsedCall) -> tuple[int, int] | None:
    """This rank and the one that sends to it, counted from the group's first rank."""
    if call.peer is None:
        return None
    first, peer = (dist.get_global_rank(call.group, rank) for rank in (0, call.peer))
    return dist.get_rank() - first, peer - first


@handles(*WITHOUT_ROWS)
def _unknown_call(scope: Scope, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    result = _unknown_call_unchecked(scope, func, args, kwargs)
    stamp_results(result, UNKNOWN)
    name = operator_name(func) or func.__name__
    session_of(scope).unverified(f"`{name}` may communicate, and has no rule")
    mark(tensors_in((args, kwargs, result)), Gap(doubts.not_followed(f"`{name}`")))
    session_of(scope).ledger.doubt_in_backward(doubts.not_followed(f"`{name}`"))
    return result


@handles(*WITHOUT_ROWS, paused=True)
def _unknown_call_unchecked(scope: Scope, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Any of its tensors may be a buffer: not even the operators' schemas say which."""
    result = func(*args, **kwargs)
    for tensor in tensors_in((args, kwargs)):
        if not (is_dtensor(tensor) or _belongs_to_parameter(tensor)):
            memory.record_write(tensor, UNKNOWN)
    return result


def _belongs_to_parameter(tensor: Tensor) -> bool:
    return memory.is_parameter(tensor) or bool(memory.parameter_types(tensor))


@handles(*RETURN_THEIR_INPUT)
def _hand_on(scope: Scope, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    result, typ = func(*args, **kwargs), read(args[0])
    if typ is not None and result is not args[0]:
        stamp_result(result, typ, origin_of(args[0]))
    return result
