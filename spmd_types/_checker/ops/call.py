"""The operands of one call, and the plan for them: from the memo, or made and remembered."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..._core.tensor_type import TensorType
from ..._ops import BoundCall, Invocation
from ..._runtime import memory
from ..._runtime.scalar import Scalar, without_scalars
from ..._runtime.scope import Scope
from ..._runtime.tags import is_dtensor, own_type
from ..._torch.frames import CALLER
from ..errors import refuse
from ..memo import Unkeyed, exact_key, remember
from ..memory.segments import whole_type
from ..operands import settled
from .fallbacks import FALLBACKS, Attempt
from .plan import Plan, Question, plan_call

Types = tuple[TensorType | None, ...]


class OpCall:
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
        self.is_foreign = self.has_scalars = self.was_forgiven = False
        for value in self.values:
            if type(value) is not Tensor:
                self.is_foreign = self.is_foreign or is_dtensor(value)
                self.has_scalars = self.has_scalars or isinstance(value, Scalar)
        self.types: Types = ()

    def run(self) -> Any:
        args, kwargs = self.args, self.kwargs
        if self.has_scalars:
            args, kwargs = without_scalars((args, kwargs))
        return self.func(*args, **kwargs)

    def read(self, ignoring: Sequence[Tensor] = ()) -> Types:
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
        if not plan.conflict:
            return plan
        conflict, self.was_forgiven = plan.conflict, True
        receiver = self.args[0] if before_running and self.args else None
        for fallback in FALLBACKS:
            attempt = Attempt(self.scope, self.invocation.op, self.values, types, outputs, receiver)
            retry = fallback(attempt, conflict, CALLER)
            if isinstance(retry, Plan):
                return retry
            if retry is not None:
                self.scope, self.is_keyed = retry.scope, self.is_keyed and retry.types == types
                if retry.op is not self.invocation.op:
                    self.invocation, self.is_keyed = self.invocation._replace(op=retry.op), False
                    self.key = (*self.key, None)
                plan = self._plan_in(self.scope, outputs, retry.types, replaced, before_running)
                if retry.leaves_open:
                    plan = plan._replace(results=tuple(t.replace(open=True) for t in plan.results))
            if not plan.conflict:
                return plan
            conflict = plan.conflict
        call = BoundCall(self.invocation.op, self.args, self.kwargs)
        operands = [value for _, value in call.operands]
        shown = self.args, self.kwargs
        refuse(self.scope, conflict, self.invocation.name, operands, shown, is_traced=True)
        return plan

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

    def type_in(self, types: Types, value: Any) -> TensorType | None:
        return next(typ for v, typ in zip(self.values, types, strict=True) if v is value)

    def only_views(self, outputs: Sequence[Tensor]) -> bool:
        """Indexing, `reshape` and their like may also copy, which is a read."""
        if not (self.invocation.op.view and self.values):
            return False
        return all(memory.same_storage(output, self.values[0]) for output in outputs)

    def is_plain(self, plan: Plan) -> bool:
        """Whether every call with the same key comes to the same, with nothing to report."""
        is_whole = plan.verified and not plan.gap and bool(plan.results[0].axes)
        return is_whole and self.always_comes_to(plan)

    def always_comes_to(self, plan: Plan) -> bool:
        """Whether every call with the same key has this plan, and no conflict."""
        session = self.scope.session
        return (
            not (plan.conflict or self.has_scalars or plan.results[0].is_zero)
            and self.is_keyed
            and self.scope.memo is self.memo
            and all(
                found is own_type(value) and not (found and (found.is_zero or found.mixed))
                for value, found in zip(self.values, self.types, strict=True)
            )
            and not session.watches_ops  # type: ignore[union-attr]
        )
