"""Checking one ordinary op: read the operands, find or make a plan, run, and stamp."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Final, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from .._core.axis_types import P
from .._core.codes import Code
from .._core.errors import Conflict
from .._core.tensor_type import UNKNOWN, Content, TensorType
from .._ops import Call, Invocation
from .._runtime import memory
from .._runtime.scalar import Scalar, without_scalars
from .._runtime.scope import Phase, Scope
from .._runtime.tags import ORIGIN, TYPE, Origin, is_dtensor, origin_of, own_type
from .._runtime.tracing import Tracing, log_types
from .._runtime.wrappers import requires_grad
from .hidden_writes import note_reads, unrecorded_change
from .keys import Unkeyed, exact_key
from .memo import remember
from .null_terms import is_null_term
from .pieces import Piece, cut_into_pieces, record_pieces, whole_type
from .planning import Plan, Question, plan_call
from .reporting import called_from, in_bookkeeping, makes_own_values, refuse
from .routes import route_for, routes
from .values import ZERO, notify_watches, settled, stamp_results, tensors_in, undispatched
from .writes import as_part_of_shard, beside_the_rest, commit, written_type

_EXCUSED_IN_BOOKKEEPING = (
    Code.MISSING_TYPE,
    Code.MESH_MISMATCH,
    Code.OVERLAPPING_AXES,
    Code.MISSING_SPEC,
    Code.NO_SHARDING_RULE,
)

_REWRITE: Final = object()
"""In the memo, it stands for an in-place op that leaves its receiver's type as it is."""

Types = tuple[TensorType | None, ...]


class Write(NamedTuple):
    target: Tensor
    type: TensorType | None
    pieces: Sequence[tuple[Piece, TensorType | None]] = ()


def operate(
    scope: Scope,
    invocation: Invocation,
    func: Any,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    shortcut: Any = None,
) -> Any:
    """Check and make a call. If a stamp is all it takes, the mode will find that at `shortcut`."""
    if invocation.foreach:
        return _operate_on_lists(scope, invocation, func, args, kwargs)
    operation = Operation(scope, invocation, func, args, kwargs)
    if operation.is_foreign:
        return func(*args, **kwargs)
    if invocation.inplace and invocation.op.view:
        return _reshape_in_place(scope, invocation, func, args, kwargs)
    operation.check_writes()
    result = operation.run()
    operation.finish(result, shortcut)
    return result


def as_ordinary_op(scope: Scope, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """For a handler that finds nothing special in a call."""
    return operate(scope, (routes.get(func) or route_for(func)).invocation, func, args, kwargs)


def _operate_on_lists(
    scope: Scope, invocation: Invocation, func: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """A foreach op is one op for the first items of its lists, one for the second, and so on."""
    first = next(value for value in (*args, *kwargs.values()) if isinstance(value, (list, tuple)))
    operations = [
        Operation(
            scope,
            invocation,
            func,
            [_item(value, at) for value in args],
            {name: _item(value, at) for name, value in kwargs.items()},
        )
        for at in range(len(first))
    ]
    checked = [operation for operation in operations if not operation.is_foreign]
    for operation in checked:
        operation.check_writes()
    if any(operation.has_scalars for operation in checked):
        args, kwargs = without_scalars((args, kwargs))
    result = func(*args, **kwargs)
    is_list = isinstance(result, (list, tuple)) and len(result) == len(operations)
    for at, operation in enumerate(operations):
        if not operation.is_foreign:
            operation.finish(result[at] if is_list else None)
    return result


def _item(value: Any, at: int) -> Any:
    if isinstance(value, (list, tuple)):
        return value[at] if at < len(value) else None
    return value


def _reshape_in_place(
    scope: Scope, invocation: Invocation, func: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """Such as `t_()`: a view of the tensor as it was, which takes its place."""
    target, own = args[0], own_type(args[0])
    if own is None or own.spec is None:
        return func(*args, **kwargs)
    with undispatched():
        before = target.detach()
    view = Operation(scope, invocation._replace(inplace=False), func, (before, *args[1:]), kwargs)
    result = func(*args, **kwargs)
    plan = view.plan([target], tuple(own if v is before else own_type(v) for v in view.values))
    setattr(target, TYPE, UNKNOWN if plan.conflict else own.replace(spec=plan.result(0).spec))
    return result


class Operation:
    """One call of an op, or one item of a foreach op."""

    def __init__(
        self,
        scope: Scope,
        invocation: Invocation,
        func: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> None:
        self.scope, self.invocation, self.func = scope, invocation, func
        self.memo = scope.memo
        """The caller's, though `scope` may yet be relaxed for this one call."""
        self.args, self.kwargs = args, kwargs
        found: list[Any] = []
        self.key = exact_key(func, args, kwargs, found)
        self.values = [value for value in found if value is not Unkeyed]
        """The tensors and `Scalar`s among the arguments."""
        self.is_keyed = len(self.values) == len(found)
        self.is_foreign = self.has_scalars = False
        for value in self.values:
            if type(value) is not Tensor:
                self.is_foreign = self.is_foreign or is_dtensor(value)
                self.has_scalars = self.has_scalars or isinstance(value, Scalar)
        self.writes: list[Write] = []
        self.written_plan: Plan | None = None
        self.types: Types = ()
        self.known: Any = None
        """What the memo has for this very call, if that is all that there is to do."""

    def run(self) -> Any:
        args, kwargs = self.args, self.kwargs
        if self.has_scalars:
            args, kwargs = without_scalars((args, kwargs))
        return self.func(*args, **kwargs)

    def _read(self, ignoring: Sequence[Tensor] = ()) -> Types:
        return tuple(
            settled(value, whole_type(self.scope, self.invocation.name, value, ignoring))
            for value in self.values
        )

    def plan(
        self,
        outputs: Sequence[Tensor],
        types: Types,
        replaced: Tensor | None = None,
        before_running: bool = False,
    ) -> Plan:
        """The plan for operands of these types. It has been reported if it has a conflict."""
        plan = self._plan_in(self.scope, outputs, types, replaced, before_running)
        if plan.conflict and self._is_on_bucket(plan.conflict, outputs):
            self.scope = self.scope.replace(local=True)
            plan = self._plan_in(self.scope, outputs, types, replaced, before_running)
            plan = plan._replace(results=tuple(typ.replace(open=True) for typ in plan.results))
        if plan.conflict and (cleared := self._without_null_terms(types)) != types:
            self.is_keyed = False
            plan = self._plan_in(self.scope, outputs, cleared, replaced, before_running)
        if plan.conflict and plan.conflict.code is Code.MISSING_TYPE and makes_own_values():
            self.scope = self.scope.replace(strict=False)
            plan = self._plan_in(self.scope, outputs, types, replaced, before_running)
        if plan.conflict and _is_excused(plan.conflict):
            mesh = self.scope.mesh if plan.conflict.code is Code.MISSING_TYPE else None
            self.scope = self.scope.replace(strict=False, local=True, mesh=mesh)
            plan = self._plan_in(self.scope, outputs, types, replaced, before_running)
            if plan.conflict and plan.conflict.code in _EXCUSED_IN_BOOKKEEPING:
                return Plan((UNKNOWN,), gap="operands are typed on different meshes")
        if plan.conflict and before_running and (mixed := self._as_mixed(plan.conflict, types)):
            return Plan((mixed,))
        if plan.conflict:
            call = Call(self.invocation.op, self.args, self.kwargs)
            operands = [value for _, value in call.operands]
            shown = (self.args, self.kwargs)
            refuse(self.scope, plan.conflict, self.invocation.name, operands, shown)
        return plan

    def _without_null_terms(self, types: Types) -> Types:
        if self.invocation.op.name != "add":
            return types
        pairs = zip(self.values, types, strict=True)
        return tuple(ZERO if is_null_term(value) else typ for value, typ in pairs)

    def _is_on_bucket(self, conflict: Conflict, outputs: Sequence[Tensor]) -> bool:
        """A flat buffer of shards is no piece of a full-size tensor, so the local rules apply."""
        if conflict.code is Code.MISSING_SPEC:
            return any(map(memory.holds_gradient, self.values))
        if conflict.code is not Code.NEEDS_WHOLE_DIM or not self.invocation.op.view:
            return False
        base = self.values[0]
        if any(output.ndim != 1 or output.requires_grad for output in outputs):
            return False
        if base.ndim == 1:  # Its sharding may be that of what was packed into it.
            return not (own_type(base) or UNKNOWN).sharded
        is_state = memory.holds_gradient(base) or bool(memory.parameter_types(base))
        return is_state and all(output.numel() == base.numel() for output in outputs)

    def _plan_in(
        self,
        scope: Scope,
        outputs: Sequence[Tensor],
        types: Types,
        replaced: Tensor | None,
        before_running: bool,
    ) -> Plan:
        assert scope.memo is not None
        key = (self.key, types, before_running)
        plan: Plan | None = scope.memo.get(key)
        if plan is None:
            by_address = dict(zip(map(id, self.values), types, strict=True))
            question = Question(
                self.invocation,
                self.func,
                self.args,
                self.kwargs,
                lambda value: by_address.get(id(value)),
                outputs,
                replaced,
                before_running,
            )
            plan = plan_call(scope, question)
            # What happens to a mixed gradient depends on the exact number that divides it.
            if self.is_keyed and not any(typ and typ.mixed for typ in types):
                remember(scope, key, plan)
        return plan

    def _as_mixed(self, conflict: Conflict, types: Types) -> TensorType | None:
        """A backward that adds a share to a reduced buffer does what autograd does to `.grad`."""
        if (
            self.scope.phase is Phase.BACKWARD
            and conflict.code is Code.PARTIAL_AFFINE
            and conflict.culprits[1] == 0
            and self.invocation.op.name == "add"
            and conflict.axis is not None
            and not memory.is_parameter(self.args[0])
            and (old := self._type_in(types, self.args[0])) is not None
        ):
            return old.with_axes({conflict.axis: P}).replace(mixed={*old.mixed, conflict.axis})
        return None

    def _type_in(self, types: Types, value: Any) -> TensorType | None:
        return next(typ for v, typ in zip(self.values, types, strict=True) if v is value)

    def check_writes(self) -> None:
        """Decide what the call's writes will do, so that a refused one does not happen."""
        invocation, kwargs = self.invocation, self.kwargs
        self.known = self._recall()
        if self.known is not None:
            return
        op = invocation.op
        outs = tensors_in(kwargs["out"]) if kwargs.get("out") is not None else []
        targets = outs
        if not outs and (invocation.inplace or self._has_inplace_flag()):
            targets = tensors_in(self.args[0] if self.args else next(iter(kwargs.values())))[:1]
        others = Call(op, self.args, kwargs).written() if op.writes else []
        others = [tensor for tensor in others if not any(tensor is t for t in targets)]
        if not (targets or others) or any(out.numel() == 0 for out in outs):
            return  # An empty `out` is about to be resized, and so is as good as new.
        replaces = bool(outs) or (bool(targets) and op.overwrites)
        if len(targets) == 1 and not others and self._check_pieces(targets[0], replaces):
            return
        self.types = types = self._read(targets if replaces else ())
        receiver = targets[0] if replaces and not outs else None
        outputs = targets or (others[:1] if op.pointwise else [])
        plan = self.plan(outputs, types, receiver, before_running=True)
        self.written_plan = plan if targets or op.pointwise else None
        if not plan.results:
            return
        for at, target in enumerate(targets):
            after = self._written(target, self._type_in(types, target), plan.result(at), replaces)
            self.writes.append(Write(target, after))
        for target in others:
            before = self._type_in(types, target)
            value = plan.result(0).replace(spec=before and before.spec, content=Content.DATA)
            if before is not None and before.is_zero and op.pointwise:
                value = value.replace(spec=plan.result(0).spec)
            self.writes.append(Write(target, self._written(target, before, value, False)))

    def _recall(self) -> Any:
        assert self.scope.memo is not None
        known = self.scope.memo.get(self.key)
        if Tracing.enabled or (memory.tracked and any(map(memory.is_tracked, self.values))):
            return None
        if known is _REWRITE and type(self.args[0]) is not Parameter:
            found = memory.memory_of(self.args[0])
            # Another tensor over the same memory may have a type that the write would break.
            if found is not None and (found.retyped or found.parameters):
                return None
        return known

    def _has_inplace_flag(self) -> bool:
        if "inplace" in self.kwargs:
            return bool(self.kwargs["inplace"])
        op = self.invocation.op
        return "inplace" in op.params and bool(Call(op, self.args, self.kwargs)["inplace"])

    def _check_pieces(self, target: Tensor, replaces: bool) -> bool:
        """An elementwise write into a bucket treats each part of it by itself."""
        pieces = self.invocation.op.pointwise and cut_into_pieces(self.values, target)
        if not pieces:
            return False
        receiver = target if replaces and "out" not in self.kwargs else None
        parts = []
        for piece in pieces:
            self.written_plan = self.plan([target], piece.types, receiver, before_running=True)
            before, value = self._type_in(piece.types, target), self.written_plan.result(0)
            parts.append((piece, self._written(target, before, value, replaces, piece)))
        self.writes.append(Write(target, None, parts))
        return True

    def _written(
        self,
        target: Tensor,
        before: TensorType | None,
        value: TensorType,
        replaces: bool,
        piece: Piece | None = None,
    ) -> TensorType | None:
        takes_gradient = torch.is_grad_enabled() and any(map(requires_grad, self.values))
        try:
            if target._base is not None and target.numel() < target._base.numel():
                others = [v for v in self.values if not (replaces and v is target)]
                if takes_gradient:
                    brings_gradient = any(map(requires_grad, others))
                    value = beside_the_rest(self.scope, target._base, value, brings_gradient)
                if replaces and before is not None and not self.scope.local:
                    value = as_part_of_shard(target._base, before, value, others)
            if takes_gradient and memory.tracked:
                memory.begin_history(target)
            return written_type(
                self.scope,
                target,
                before,
                value,
                replaces=replaces,
                takes_gradient=takes_gradient,
                region=piece and piece.region_in(target),
            )
        except Conflict as conflict:
            others = [value for value in self.values if value is not target][:3]
            shown = (self.args, self.kwargs)
            refuse(self.scope, conflict, self.invocation.name, [target, *others], shown, others)
            return None if memory.is_parameter(target) else UNKNOWN

    def finish(self, result: Any, shortcut: Any = None) -> None:
        """Record the writes, and type the result."""
        session: Any = self.scope.session
        if self.known is not None:
            session.findings._ops_checked += 1
            if self.known is not _REWRITE:
                stamp_results(result, self.known)
            elif type(self.args[0]) is not Parameter and memory.memory_of(self.args[0]):
                memory.note_version(self.args[0])
            return
        outputs, name = tensors_in(result), self.invocation.name
        if memory.tracked and not self.invocation.op.view and torch.is_grad_enabled():
            self._note_reads(outputs)
        for target, typ, pieces in self.writes:
            if pieces:
                record_pieces(target, pieces)
            else:
                commit(target, typ, f"written by `{name}`")
        plan = self.written_plan
        is_view = self.invocation.op.view and self._stamp_views(outputs)
        if plan is None and not is_view:
            plan = self._stamp_new(outputs, shortcut)
        elif plan is not None and plan.results:
            for at, output in enumerate(outputs):
                if not any(output is value for value in self.values):
                    output.__dict__.setdefault(TYPE, plan.result(at))
        if memory.tracked and (
            not self.invocation.op.view or any(o.requires_grad for o in outputs)
        ):
            notify_watches(self.values, outputs)
        if self._is_plain_rewrite():
            remember(self.scope, self.key, _REWRITE)
        session.count(self.scope, plan)
        if Tracing.enabled and outputs:
            log_types(name, self.types, own_type(outputs[0]))
        if session.watches_ops:
            session.notify(self.scope, "on_op", name, self.values, outputs)

    def _note_reads(self, outputs: Sequence[Tensor]) -> None:
        targets = [write.target for write in self.writes]
        read = self.values[1:] if targets and self.invocation.op.overwrites else self.values
        fresh = [t for t in outputs if not any(t is value for value in self.values)]
        # A write through a view is recorded in the history of its base.
        note_reads(read, [*fresh, *(t if t._base is None else t._base for t in targets)])

    def _stamp_views(self, outputs: Sequence[Tensor]) -> bool:
        """A view of a tensor whose parts differ reads only its own part, and only when used."""
        base = self.values[0] if self.values else None
        if not (memory.tracked and outputs and memory.is_tracked(base)):
            return False
        assert isinstance(base, Tensor)
        if not all(memory.same_storage(output, base) for output in outputs):
            return False
        parts = memory.parts_of(base)
        if parts is None or (len({p.type for p in parts}) == 1 and not unrecorded_change(base)):
            self._stamp_new(outputs, None)
            for output in outputs:
                if output is not base:
                    memory.stamp(output, own_type(output) or UNKNOWN)
            return True
        own = own_type(base)
        for output in outputs:
            if output is not base and own is not None:
                setattr(output, TYPE, own.replace(spec=None))
            memory.inherit_epoch(output, base)
        return True

    def _stamp_new(self, outputs: Sequence[Tensor], shortcut: Any) -> Plan:
        outs = tensors_in(self.kwargs.get("out"))
        fresh = [t for t in outputs if not any(t is v for v in self.values)] + outs
        if len(fresh) == 1 and self.invocation.op.pointwise and not fresh[0].requires_grad:
            pieces = cut_into_pieces(self.values, fresh[0])
            if pieces:
                plans = [self.plan(outputs, piece.types) for piece in pieces]
                parts = zip(pieces, (plan.result(0) for plan in plans), strict=True)
                record_pieces(fresh[0], list(parts))
                return plans[0]
        self.types = types = self.types or self._read(outs)
        plan = self.plan(outputs, types)
        if not plan.results:
            return plan
        origin = self._origin(plan)
        for at, output in enumerate(outputs):
            if any(output is tensor for tensor in fresh) and not is_dtensor(output):
                setattr(output, TYPE, plan.result(at))
                if origin is not None:
                    setattr(output, ORIGIN, origin)
                if plan.result(at).is_zero and not self.invocation.op.view:
                    _vouch_for(output)
        typ = plan.results[0]
        if (
            not (outs or self.writes or P in typ.axes.values())
            and all(other is typ for other in plan.results)
            and self._is_plain(plan)
        ):
            remember(self.scope, self.key, typ)
            if shortcut is not None and plan.coarse:
                remember(self.scope, shortcut, typ)
        return plan

    def _origin(self, plan: Plan) -> Origin | None:
        """Pending sums remember where they began, since that is where a reduction is missing."""
        if plan.summed:
            return Origin(f"left as a pending sum by `{self.invocation.name}`")
        if P not in plan.results[0].axes.values():
            return None
        pending = (
            v for v, t in zip(self.values, self.types, strict=True) if t and P in t.axes.values()
        )
        return origin_of(next(pending, None))

    def _is_plain_rewrite(self) -> bool:
        """Whether the call wrote its receiver alone, with the type that it had."""
        plan, writes = self.written_plan, self.writes
        return (
            plan is not None
            and len(writes) == 1
            and bool(plan.results and self.args)
            and writes[0].target is self.args[0]
            and writes[0].type is plan.results[0] is (self.types and self.types[0])
            and not (torch.is_grad_enabled() and any(map(requires_grad, self.values)))
            and self._is_plain(plan)
        )

    def _is_plain(self, plan: Plan) -> bool:
        """Whether every call with the same key comes to the same, with nothing to report."""
        session = self.scope.session
        return (
            plan.verified
            and not (plan.conflict or plan.gap or self.has_scalars or plan.results[0].is_zero)
            and self.is_keyed
            and self.scope.memo is self.memo
            and all(
                found is own_type(value) and not (found and (found.is_zero or found.mixed))
                for value, found in zip(self.values, self.types, strict=True)
            )
            and not session.watches_ops  # type: ignore[union-attr]
        )


def _is_excused(conflict: Conflict) -> bool:
    if conflict.code is Code.NEEDS_WHOLE_DIM:
        return called_from("torch.nn.init")  # Each rank draws its own piece.
    return conflict.code in _EXCUSED_IN_BOOKKEEPING and in_bookkeeping()


def _vouch_for(zeros: Tensor) -> None:
    # Some factories fill their result with a write of their own.
    if not zeros.is_inference() and zeros._version:
        memory.note_version(zeros)
