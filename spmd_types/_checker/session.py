"""One run of the checker, and the checking of this package's own collectives."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._core.diagnostics.diagnostic import Diagnostic
from .._core.diagnostics.errors import Conflict
from .._core.diagnostics.findings import Findings, UnverifiedKind
from .._core.diagnostics.locations import Location, Site
from .._core.diagnostics.verdict import Doubt, ParameterVerdict, Standing, WantOfTypes
from .._core.mesh_axis import MeshAxis
from .._core.rules.moves import Move, apply_move
from .._core.rules.sharding import require_specs
from .._core.rules.transitions import REDUCTIONS, is_identity
from .._core.tensor_type import UNKNOWN, TensorType
from .._runtime import memory
from .._runtime.scope import Memo, OnError, Phase, Scope, Session, current_scope
from .._runtime.tags import ORIGIN, TYPE, Origin
from .._runtime.trace_log import Tracing, log_types
from .._torch.frames import CALLER, in_bookkeeping, own_code_location
from .._torch.functorch import requires_grad
from .._torch.private import in_transform
from .errors import refuse
from .events import Listeners, Observer, Update, of_integrations
from .memo import remember, table_for
from .memory.segments import whole_type
from .memory.untracked import note_reads
from .memory.write_rules import record
from .mode import pop_mode, push_mode, unchecked
from .numbers.reads import Reads
from .operands import is_verified, notify_watches, settled, stamp_result, untyped
from .ops.plan import Plan
from .traffic import Traffic
from .verdict import doubts
from .verdict.gaps import Gap, mark, unseen
from .verdict.ledger import Ledger

if TYPE_CHECKING:
    from .schedule.schedule import Schedule

_VERBS = dict.fromkeys(REDUCTIONS, "summed")
_OF_COLLECTIVES = ("before_move", "after_move", "before_collective", "after_collective")
_OWN_FRAMES = 3  # `move`, `invoke` and the public function.


class CheckingSession(Session):
    def __init__(self, on_error: OnError = "raise") -> None:
        super().__init__(on_error, Findings(), check_backward=True)
        self._own = Listeners()
        self.watches_ops = False
        self.watches_collectives = False
        self.ambient = False
        """Whether a command made it, so that the script's own blocks count as outermost."""
        self.reduced_axes: set[MeshAxis] = set()
        """Axes over which DDP or FSDP reduces gradients. Each rank may have its own loss there."""
        self.ledger = Ledger()
        self.keeps_verdict = False
        """Whether anyone could read it. Finding the parameters' names takes time."""
        self.traffic, self.reads = Traffic(), Reads()
        self.schedule: Schedule | None = None

    @property
    def has_returned(self) -> bool:
        return self.schedule is not None and self.schedule.has_returned

    def start_afresh(self) -> None:
        """Checking has come back, and the last step that it saw is long over."""
        self.ledger.start_afresh()
        self.reads.of_scaler = ()

    def memo_for(self, scope: Scope) -> Memo:
        return table_for(scope, self.watches_ops, self.ambient, self.has_returned)

    @property
    def observers(self) -> tuple[Observer, ...]:
        """Those that the enclosing blocks have added, outermost first."""
        return self._own.observers

    def with_observers(self, observers: Iterable[Observer]) -> CheckingSession:
        """A copy that has these in place of `self.observers`, and the same findings."""
        session = copy.copy(self)
        session._set_observers(observers)
        return session

    def drop_observers(self, ended: Sequence[Observer]) -> None:
        self._set_observers([each for each in self.observers if each not in ended])

    def ask_again(self) -> None:
        """An observer has heard enough of some events. Enclosing blocks may still send them."""
        self._set_observers(self.observers)

    def _set_observers(self, observers: Iterable[Observer]) -> None:
        self._own = Listeners(observers)
        self.watches_ops = bool(self.listeners("on_op") or self.listeners("on_op_call"))
        self.watches_collectives = any(map(self.listeners, _OF_COLLECTIVES))

    def listeners(self, event: str) -> tuple[Observer, ...]:
        return of_integrations[event] + self._own[event]

    def notify(self, scope: Scope, event: str, *arguments: Any) -> None:
        if of_integrations[event] or self._own[event]:
            with unchecked(scope):
                for observer in self.listeners(event):
                    getattr(observer, event)(*arguments)

    def declared(self, scope: Scope, tensor: Tensor, before: TensorType | None) -> None:
        if scope.phase is not Phase.FORWARD:
            self.notify(scope, "on_declare", tensor, before)

    def found(self, diagnostic: Diagnostic) -> bool:
        self.notify(current_scope(), "on_finding", diagnostic)
        self.ledger.found(diagnostic)
        return super().found(diagnostic)

    def updated(self, scope: Scope, update: Update) -> None:
        self.findings._add_update(update.key, update.verdict)
        self.notify(scope, "on_update", update)

    def lose_sight(self, scope: Scope, doubt: Doubt) -> None:
        """A CUDA graph may have written to any gradient or parameter, so none is verified."""
        self.notify(scope, "on_lost_sight", doubt)  # It may end a script that has done its steps.
        self.unverified(doubt.reason, kind=UnverifiedKind.GRAPH)
        # What the first steps have shown stands, if it is their absence that hides the graph.
        doubt = WantOfTypes(*doubt) if self.has_returned else doubt
        doubt = self.ledger.blind_spot or doubt._replace(location=own_code_location())
        self.ledger.blind_spot = doubt
        for key, each in () if self.has_returned else list(self.findings._updated.items()):
            self.findings._add_update(key, ParameterVerdict(each.name, Standing.UNKNOWN, doubt))

    def note_pause(self, scope: Scope) -> None:
        super().note_pause(scope)
        unseen.begin()

    def note_resumption(self) -> None:
        unseen.end()

    def note_collective(self, scope: Scope, name: str, plan: Plan, results: Iterable[Any]) -> None:
        """Count a call that communicates. No gradient through it is followed unless it was."""
        self.count(scope, plan)
        if scope.phase is Phase.FORWARD:
            return
        if plan.conflict:
            mark(results, Gap(code=self.ledger.error))
        elif not plan.verified:
            doubt = doubts.unverified_collective(name)
            mark(results, Gap(doubt))
            if scope.phase is Phase.BACKWARD and not CALLER.is_pytorchs_collective:
                self.ledger.doubt_in_backward(doubt)

    def count(self, scope: Scope, plan: Plan | None) -> None:
        if plan is None or scope.phase is Phase.FORWARD:
            return
        if plan.verified and not plan.gap:
            self.findings._ops_checked += bool(plan.results and plan.results[0].axes)
        elif not in_bookkeeping(optimizers=False):
            self.findings._ops_unverified += 1
            if self.watches_ops:
                where = own_code_location()
                self.findings._unverified_ops[where and Location(where.file, where.line)] += 1
            if plan.gap:
                self.unverified(plan.gap)

    def move(self, scope: Scope, x: Tensor, move: Move, run: Callable[[], Tensor]) -> Tensor:
        memo = scope.memo
        if memo is None or self.watches_collectives or Tracing.enabled or not pop_mode():
            return self._check_move(scope, x, move, run, None)
        try:
            takes_gradient = x.requires_grad and torch.is_grad_enabled()
            shortcut = (getattr(x, TYPE, None), id(move), takes_gradient)
            known = memo.get(shortcut)
            if known is None or (memory.tracked and memory.is_tracked(x)) or in_transform():
                return self._check_move(scope, x, move, run, shortcut)
            result, after = run(), known[0]
            origin = Origin(_VERBS.get(move.op, move.op), Site.here(_OWN_FRAMES), move.axis)
            if result is x:
                record(x, after, origin)
            elif type(result) is Tensor:
                result.__dict__[TYPE], result.__dict__[ORIGIN] = after, origin
            else:
                stamp_result(result, after, origin)
            self.findings._ops_checked += 1
            return result
        finally:
            push_mode()

    def _check_move(
        self, scope: Scope, x: Tensor, move: Move, run: Callable[[], Tensor], shortcut: Any
    ) -> Tensor:
        """If a stamp is all that it takes, the next such call will find that at `shortcut`."""
        with unchecked(scope, observed=True):
            if scope.memo is None:
                return run()
            before = settled(x, whole_type(scope, move.op, x))
            gradless = not (requires_grad(x) and torch.is_grad_enabled())
            key = (move, before, x.ndim, gradless)
            plan: Plan | None = scope.memo.get(key)
            if plan is None:
                plan = _plan_move(scope, before, move, x.ndim, gradless)
                remember(scope, key, plan)
            if plan.conflict:
                refuse(scope, plan.conflict, move.op, [x], is_traced=True)
            self.traffic.note(move.op, move.axis, [x])
            self.notify(scope, "before_move", move, x)
            result, after = run(), plan.results[0]
            origin = Origin(_VERBS.get(move.op, move.op), None, move.axis)
            if result is x and move.op not in REDUCTIONS and before and before.axes != after.axes:
                result = x.view_as(x)  # Nothing to do, but `x` must keep its own type.
            if memory.tracked:
                note_reads([x], [result])
            if result is not x:
                stamp_result(result, after, origin)
                if memory.allows_more(before, after) and memory.same_storage(x, result):
                    memory.note_retyped(result)
            elif move.op in REDUCTIONS and not memory.is_parameter(x):
                record(x, after, origin)
            if memory.tracked:
                notify_watches([x], [result])
            self.note_collective(scope, move.op, plan, [result])
            if (
                shortcut is not None
                and plan.verified
                and before is shortcut[0]
                and not self.traffic.must_hear(move.op, gradless)
                and not (is_identity(move.op, move.src, move.dst) or in_transform())
                and not (memory.allows_more(before, after) or after.is_zero or scope.follows)
            ):
                remember(scope, shortcut, (after, move))  # Which keeps its address in use.
            if Tracing.enabled:
                log_types(move.op, [before], after)
            self.notify(scope, "after_move", move, x, result)
        return result


def _plan_move(
    scope: Scope, before: TensorType | None, move: Move, ndim: int, gradless: bool
) -> Plan:
    def moved(typ: TensorType) -> TensorType:
        if not (scope.local or scope.follows or typ.open):
            require_specs([typ], filter(scope.is_global, typ.axes))
        return apply_move(
            typ.replace(open=True) if scope.follows else typ,
            move,
            ndim,
            mesh=scope.mesh,
            strict=scope.strict,
            gradless=gradless,
            is_global=scope.is_global,
            keep_spec=not scope.local,
        )

    typ = before or untyped(scope)
    try:
        try:
            after = moved(typ)
        except Conflict:
            if scope.strict or not typ.loose:
                raise
            after = moved(typ.certain())
    except Conflict as conflict:
        conflict.__context__ = None
        return Plan((UNKNOWN,), conflict.with_traceback(None), verified=False)
    gap = None if before else "a collective's input has no type"
    return Plan((after,), gap=gap, verified=is_verified(scope, typ))


def session_of(scope: Scope) -> CheckingSession:
    assert isinstance(scope.session, CheckingSession)
    return scope.session
