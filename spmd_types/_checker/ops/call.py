"""The operands of one call, and the plan for them: from the memo, or made and remembered."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..._core.axis_types import P
from ..._core.diagnostics.codes import Code
from ..._core.diagnostics.errors import Conflict
from ..._core.tensor_type import UNKNOWN, TensorType
from ..._ops import Call, Invocation
from ..._runtime import memory
from ..._runtime.scalar import Scalar, without_scalars
from ..._runtime.scope import Phase, Scope
from ..._runtime.tags import is_dtensor, own_type
from ..._torch.frames import called_from, in_bookkeeping, makes_own_values
from ..errors import refuse
from ..memo import Unkeyed, exact_key, remember
from ..memory.segments import whole_type
from ..operands import ZERO, settled
from .fallbacks import is_null_term
from .plan import Plan, Question, plan_call

_EXCUSED_IN_BOOKKEEPING = (
    Code.MISSING_TYPE,
    Code.MESH_MISMATCH,
    Code.OVERLAPPING_AXES,
    Code.MISSING_SPEC,
    Code.NO_SHARDING_RULE,
)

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
        self.is_foreign = self.has_scalars = False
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
            and (old := self.type_in(types, self.args[0])) is not None
        ):
            return old.with_axes({conflict.axis: P}).replace(mixed={*old.mixed, conflict.axis})
        return None

    def type_in(self, types: Types, value: Any) -> TensorType | None:
        return next(typ for v, typ in zip(self.values, types, strict=True) if v is value)

    def only_views(self, outputs: Sequence[Tensor]) -> bool:
        """Indexing, `reshape` and their like may also copy, which is a read."""
        if not (self.invocation.op.view and self.values):
            return False
        return all(memory.same_storage(output, self.values[0]) for output in outputs)

    def is_plain(self, plan: Plan) -> bool:
        """Whether every call with the same key comes to the same, with nothing to report."""
        session = self.scope.session
        return (
            plan.verified
            and not (plan.conflict or plan.gap or self.has_scalars or plan.results[0].is_zero)
            and bool(plan.results[0].axes)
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
