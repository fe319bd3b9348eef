"""The checker's rules, applied to types that are only partly known."""

from __future__ import annotations

import ast
import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..._core.axis_types import AxisType, I, P, PerMeshAxisSpmdType, R, Shard, V, to_local_type
from ..._core.diagnostics.codes import Code
from ..._core.diagnostics.diagnostic import Diagnostic
from ..._core.diagnostics.errors import Conflict
from ..._core.distributed_calls import COPYING, REDUCING
from ..._core.rules.axis import AxisValue, combine
from ..._core.rules.transitions import find_transition, is_identity, redistribution
from ..source.program import Program
from ..source.scopes import last_name
from .axes import EVERY_AXIS, Axis
from .collectives import CollectiveUse, Family
from .ops import KnownOp
from .values import Fact, StaticValue

Facts = Mapping[Axis, Fact]


class TypedExpression(NamedTuple):
    node: ast.AST
    value: StaticValue


class Objection(Exception):
    """A rule does not hold, so nothing is known of the result."""

    def __init__(self, finding: Diagnostic) -> None:
        self.finding = finding


class Rules:
    """Each method gives the types of a result, or raises an `Objection`."""

    def __init__(self, program: Program) -> None:
        self._program = program

    def operation(
        self,
        node: ast.expr | ast.stmt,
        name: str,
        op: KnownOp,
        operands: Sequence[TypedExpression],
        *,
        in_backward: bool,
    ) -> Facts:
        result = {}
        for axis in {axis: None for operand in operands for axis in operand.value.facts}:
            facts = [operand.value.on(axis) for operand in operands]
            kinds = {fact.kind for fact in facts if fact}
            if op.contracts and V in kinds and (P not in kinds or len(operands) > 2):
                continue
            values = [_axis_value(o.value, fact) for o, fact in zip(operands, facts, strict=True)]
            try:
                kind = combine(values, op.linear, shares_vary=in_backward)
            except Conflict as conflict:
                names = [self._program.quote(operand.node) for operand in operands]
                notes = [self._origin(operands[at], axis) for at in conflict.culprits if facts[at]]
                where = self._program.source.span(node)
                found = conflict.diagnostic(name, names, notes, where, axis.label)
                raise Objection(_reworded(found, axis)) from None
            # Which of R and I wins depends on which takes a gradient.
            if kind is not None and not (kind is R and I in kinds):
                deciding = [fact for fact in facts if fact and fact.kind is kind]
                result[axis] = max(deciding, key=lambda fact: fact.raw is not None)
        return result

    def pair(
        self,
        use: CollectiveUse,
        src: PerMeshAxisSpmdType,
        dst: PerMeshAxisSpmdType,
        *,
        expert_mode: bool,
    ) -> None:
        op, name = use.collective.op, self._program.names[use.call].rpartition(".")[2]
        op = redistribution(src, dst) if op == "redistribute" else op
        gated = use.collective.family is Family.TYPED and name in ("convert", "reinterpret")
        try:
            if name == "shard" and not isinstance(dst, Shard):
                raise ValueError(f"shard needs dst=S(d), not {dst!r}; use convert")
            if name == "unshard" and not isinstance(src, Shard):
                raise ValueError(f"unshard needs src=S(d), not {src!r}; use all_gather")
            # S(-1) and S(1) may be one dim.
            may_be_equal = isinstance(src, Shard) and isinstance(dst, Shard)
            if may_be_equal and op == "convert" and (src.dim < 0) != (dst.dim < 0):  # type: ignore[union-attr]
                return
            if not is_identity(op, src, dst):
                find_transition(op, src, dst, expert_mode=expert_mode or not gated)
        except ValueError as error:
            message, _, advice = str(error).partition("; ")
            found = self._program.finding(Code.BAD_TRANSITION, use.call, message, help=advice)
            raise Objection(found) from None

    def source(
        self,
        call: ast.Call,
        x: TypedExpression,
        axis: Axis | None,
        src: PerMeshAxisSpmdType,
        dst: PerMeshAxisSpmdType | None,
        *,
        reduction: str | None,
    ) -> None:
        fact, wanted = x.value.on(axis), to_local_type(src)
        if axis is None or fact is None or fact.kind is wanted or (fact.kind, wanted) == (V, P):
            return
        if fact.kind in (R, I) and wanted in (P, V) and reduction is not None:
            return self.summed(call, x, axis) if reduction == "sum" else None
        only_gradients_differ = fact.kind in (R, I) and wanted in (R, I)
        if only_gradients_differ and (x.value.gradless or fact.raw):
            return
        notes = [self._origin(x, axis)]
        if only_gradients_differ:
            notes.append("R and I stand for each other only where no gradient flows")
        advice = None
        if dst is not None and fact.kind is to_local_type(dst):
            advice = f"it is {fact.kind!r} already: drop this call, or check its axis"
        elif dst is not None:
            advice = f"to get {dst!r}, call {_call(fact.kind, dst, axis)}"
        message = (
            f"`{last_name(call)}` takes src={src!r}, but {self._program.quote(x.node)} is "
            f"{fact.kind!r} on {_named(axis)}"
        )
        certain = not (only_gradients_differ or fact.raw)
        raise self._objection(Code.WRONG_SOURCE, call, message, axis, notes, advice, certain)

    def untyped_collective(self, use: CollectiveUse, x: TypedExpression, axis: Axis | None) -> None:
        fact, op = x.value.on(axis), use.collective.op
        if axis is None or fact is None:
            return
        if use.reduction == "sum" and fact.kind in (R, I):
            self.summed(use.call, x, axis)
        if fact.kind is P and op in REDUCING and use.reduction not in ("sum", "avg", None):
            code, what = Code.PARTIAL_NONLINEAR, f"takes the {use.reduction} of"
        elif fact.kind is P and op in COPYING:
            code, what = Code.WRONG_SOURCE, "sends"
        else:
            return
        message = (
            f"`{use.name}` {what} {self._program.quote(x.node)}, which is a pending sum (P) on "
            f"{_named(axis)}"
        )
        advice = f"sum it first: {_call(P, R, axis)}"
        raise self._objection(code, use.call, message, axis, [self._origin(x, axis)], advice)

    def summed(self, call: ast.Call, x: TypedExpression, axis: Axis) -> None:
        fact = x.value.on(axis)
        assert fact
        message = (
            f"`{last_name(call)}` sums {self._program.quote(x.node)} over {_named(axis)}, "
            f"where it is already the same on every rank ({fact.kind!r})"
        )
        notes = [self._origin(x, axis), "the result would be multiplied by the number of ranks"]
        advice = "drop this reduction, or check that it names the right axis"
        # Benchmarks and warm-ups repeat one collective on a buffer whose values do not matter.
        certain = fact.raw is None or (fact.raw == "sum" and fact.origin is not call)
        raise self._objection(Code.SUMMED_TWICE, call, message, axis, notes, advice, certain)

    def assertion(
        self, call: ast.Call, x: TypedExpression, declared: Mapping[Axis, AxisType]
    ) -> None:
        for declared_axis, wanted in declared.items():
            for axis in x.value.facts if declared_axis == EVERY_AXIS else [declared_axis]:
                fact = x.value.on(axis)
                if not fact or fact.raw or fact.kind is wanted or (fact.kind, wanted) == (V, P):
                    continue
                message = (
                    f"{self._program.quote(x.node)} is {fact.kind!r} on {_named(axis)}, "
                    f"but is asserted to be {wanted!r}"
                )
                advice = "if the assertion is right, a call is missing before it: " + _call(
                    fact.kind, wanted, axis
                )
                notes = [self._origin(x, axis)]
                raise self._objection(Code.ASSERTION_FAILED, call, message, axis, notes, advice)

    def loss(self, call: ast.Call, loss: TypedExpression) -> None:
        for axis, fact in loss.value.facts.items():
            if fact.kind in (I, P) or fact.raw:
                continue
            why, advice = (
                (
                    "each rank would start from the whole gradient, and the ranks' shares "
                    "would add up to a multiple of the right one",
                    "reduce the loss with dst=I, or leave it a pending sum (P)",
                )
                if fact.kind is R
                else (
                    "nothing says how the ranks' losses combine",
                    f"if they add up, say so: reinterpret(loss, {_argument(axis)}, src=V, dst=P)",
                )
            )
            message = (
                f"backward starts from {self._program.quote(loss.node)}, "
                f"which is {fact.kind!r} on {_named(axis)}"
            )
            notes = [self._origin(loss, axis), why]
            raise self._objection(Code.BAD_LOSS, call, message, axis, notes, advice)

    def _origin(self, operand: TypedExpression, axis: Axis) -> str:
        fact = operand.value.on(axis)
        assert fact
        return (
            f"{self._program.quote(operand.node)} is {fact.kind!r} because of "
            f"`{last_name(fact.origin)}` at {self._program.line(fact.origin)}"
        )

    def _objection(
        self,
        code: Code,
        call: ast.Call,
        message: str,
        axis: Axis,
        notes: Sequence[str],
        advice: str | None,
        certain: bool = True,
    ) -> Objection:
        label = None if axis == EVERY_AXIS else axis.label
        found = self._program.finding(
            code, call, message, notes=notes, help=advice, axis=label, certain=certain
        )
        return Objection(found)


def retyped(facts: Facts, axis: Axis | None, new: Fact | None) -> Facts:
    """`facts` after a collective on `axis`, which may be another name for any axis in them."""
    if axis is None:
        return {}
    old = facts.get(axis)
    kept = {
        other: fact
        for other, fact in facts.items()
        if old is not None
        and other not in (axis, EVERY_AXIS)
        and (fact.kind is not old.kind or (axis.identity is None and other.identity is None))
    }
    return {**kept, axis: new} if new else kept


def _axis_value(value: StaticValue, fact: Fact | None) -> AxisValue:
    if isinstance(value.constant, int | float):
        return AxisValue(None, zero=value.constant == 0, number=True)
    return AxisValue(fact.kind) if fact else AxisValue(None, unknown=True)


def _named(axis: Axis) -> str:
    return axis.label if axis.is_prose else f"`{axis.label}`"


def _argument(axis: Axis) -> str:
    """How the user's code would name `axis`."""
    return f'"{axis.label}"' if axis.identity is None else "axis" if axis.is_prose else axis.label


def _call(src: AxisType, dst: PerMeshAxisSpmdType, axis: Axis) -> str:
    return f"{redistribution(src, dst)}(x, {_argument(axis)}, src={src!r}, dst={dst!r})"


def _reworded(found: Diagnostic, axis: Axis) -> Diagnostic:
    """The core's texts take an axis for a name in a mesh."""
    return dataclasses.replace(
        found,
        message=found.message.replace(f"on `{axis.label}`", f"on {_named(axis)}"),
        help=found.help and found.help.replace(f'"{axis.label}"', _argument(axis)),
        axis=None if axis == EVERY_AXIS else found.axis,
    )
