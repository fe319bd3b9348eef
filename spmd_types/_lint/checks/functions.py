"""Autograd Functions whose collectives contradict their declaration, or each other."""

from __future__ import annotations

import ast
from typing import Final

from ..._core.diagnostics.codes import Code
from ..._core.rules.transitions import REDUCTIONS, TRANSITIONS, find_transition, is_identity
from ..source.program import Program
from ..source.scopes import LexicalScope, last_name
from ..types.declarations import Declaration, declaration, declared_local, is_function
from .reach import Communication, Reach, Reached

_SILENT: Final = ("convert", "reinterpret")
_MOVES: Final = frozenset(row.op for row in TRANSITIONS.values()).difference(_SILENT)
_SLICES: Final = ("chunk", "split", "tensor_split", "narrow", "select", "unbind", "index_select")
_COMPUTES: Final = ("matmul", "mm", "bmm", "addmm", "linear", "einsum", "sum", "mean")


def check_functions(program: Program, reach: Reach) -> None:
    local = declared_local(program)
    for cls in program.scopes:
        if not is_function(program, cls):
            continue
        forward, backward = (program.method(cls, name) for name in ("forward", "backward"))
        if forward is None or backward is None:
            continue
        function = _Function(program, reach, cls, forward, backward)
        if declared := declaration(program, cls):
            function.check_declared(declared)
        elif cls in local:
            function.check_local()
        elif not program.method(cls, "spmd_typecheck"):
            function.check_duals()


class _Function:
    def __init__(
        self,
        program: Program,
        reach: Reach,
        cls: LexicalScope,
        forward: LexicalScope,
        backward: LexicalScope,
    ) -> None:
        self._program, self._reach, self._name = program, reach, cls.name
        self._forward, self._backward = forward, backward

    def check_declared(self, declared: Declaration) -> None:
        op, src, dst = declared.op, declared.src, declared.dst
        if is_identity(op, src, dst):
            return
        try:
            row = find_transition(op, src, dst)
        except ValueError:
            return  # The call itself is reported.
        claim = f"`{self._name}` is declared as {op} from {src!r} to {dst!r}"
        note = f"{claim} at {self._program.line(declared.call)}"
        self._compare(Code.BAD_DECLARATION, self._forward, row.op, note)
        if self._returns_gradient():
            self._compare(Code.BAD_BACKWARD, self._backward, row.backward, note)

    def _compare(self, code: Code, method: LexicalScope, wanted: str, note: str) -> None:
        effects = self._reach.of_function(method)
        ops = {each.op for each in effects.collectives}
        sums = _sums(effects)
        subject = f"`{self._name}.{method.name}`"
        node: ast.expr | ast.stmt = method.node  # type: ignore[assignment]
        if wanted in _SILENT and sums:
            node = sums[0].call
            message = f"{subject} sums over ranks, but its declaration needs no communication there"
            advice = "drop the reduction, or correct the declaration"
            is_plain = not sums[0].optional and not self._reach.is_conditional(node, method)
            certain = is_plain and not effects.opaque and not _rescales(method)
        elif wanted in _SILENT or effects.opaque or wanted in ops:
            return
        elif not ops:
            message = f"{subject} does not communicate, but its declaration needs {wanted} there"
            advice, certain = f"call {wanted} in {method.name}, or correct the declaration", True
        elif wanted in REDUCTIONS and not (ops & REDUCTIONS) and not _computes(method):
            node = effects.collectives[0].call
            message = f"{subject} calls {_listed(ops)}, but its declaration needs {wanted} there"
            advice, certain = f"call {wanted} instead, or correct the declaration", ops <= _MOVES
        elif (wanted, ops) in (
            ("all_gather", {"reduce_scatter"}),
            ("all_to_all", {"reduce_scatter"}),
        ):
            node = effects.collectives[0].call
            message = f"{subject} calls {_listed(ops)}, but its declaration needs {wanted} there"
            advice, certain = f"call {wanted} instead, or correct the declaration", False
        else:
            return  # One collective can be built from another.
        self._program.report(
            self._program.finding(code, node, message, notes=[note], help=advice, certain=certain)
        )

    def check_local(self) -> None:
        for method, code in (
            (self._forward, Code.BAD_DECLARATION),
            (self._backward, Code.BAD_BACKWARD),
        ):
            for each in _sums(self._reach.of_function(method))[:1]:
                found = self._program.finding(
                    code,
                    each.call,
                    f"`{self._name}` is declared local, but its {method.name} sums over ranks",
                    notes=["its types would say that the sum is still to be taken"],
                    help="declare the collective in a `spmd_typecheck`, or move it out",
                    certain=False,
                )
                self._program.report(found)

    def check_duals(self) -> None:
        forward, backward = map(self._reach.of_function, (self._forward, self._backward))
        there, back = ({each.op for each in side.collectives} for side in (forward, backward))
        if len(there) != 1 or not (there | back) <= _MOVES or (backward.opaque and not back):
            return
        if _computes(self._forward) or _computes(self._backward) or not self._returns_gradient():
            return
        (op,) = there
        duals = {row.backward for row in TRANSITIONS.values() if row.op == op}
        # A reduce-scatter is often written as an all-reduce and a slice.
        fitting = duals | ({"all_reduce"} if "reduce_scatter" in duals else set())
        if op == "all_reduce" and _slices(self._forward):
            fitting |= {row.backward for row in TRANSITIONS.values() if row.op == "reduce_scatter"}
        if back & fitting or (not back and not duals.isdisjoint(_SILENT)):
            return
        did = f"calls {_listed(back)}" if back else "does not communicate"
        node = backward.collectives[0].call if back else self._backward.node
        found = self._program.finding(
            Code.BAD_BACKWARD,
            node,  # type: ignore[arg-type]
            f"`{self._name}.forward` calls {op}, but its backward {did}",
            notes=[f"{op} is called at {self._program.line(forward.collectives[0].call)}"],
            help=f"the backward of {op} is {_listed(duals - set(_SILENT))}"
            + ("" if duals.isdisjoint(_SILENT) else ", or no communication if its result is I"),
            certain=False,
        )
        self._program.report(found)

    def _returns_gradient(self) -> bool:
        values = (each.value for each in self._backward.returns if each.value)
        parts = (part for value in values for part in getattr(value, "elts", [value]))
        return any(not isinstance(part, ast.Constant) for part in parts)


def _sums(effects: Communication) -> list[Reached]:
    return [each for each in effects.collectives if each.use.reduction == "sum"]


def _listed(ops: set[str]) -> str:
    return " and ".join(sorted(ops))


def _has_operator(method: LexicalScope, *operators: type) -> bool:
    return any(isinstance(getattr(node, "op", None), operators) for node in ast.walk(method.node))


def _computes(method: LexicalScope) -> bool:
    """Whether it does more than move a tensor, so that its collectives may serve another end."""
    words = {
        last_name(call) for call in method.calls if method.qualify(call.func) != "builtins.sum"
    }
    return not words.isdisjoint(_COMPUTES) or _has_operator(method, ast.MatMult)


def _slices(method: LexicalScope) -> bool:
    """Whether it may keep only a part of what it has reduced."""
    words = {last_name(call) for call in method.calls}
    indexed = (
        node.value
        for node in ast.walk(method.node)
        if isinstance(node, ast.Subscript) and not isinstance(node.slice, ast.Constant)
    )
    return not words.isdisjoint(_SLICES) or any(last_name(each) != "shape" for each in indexed)


def _rescales(method: LexicalScope) -> bool:
    """Whether a sum of equal values may be undone, by a division or by zeroing all but one."""
    words = {last_name(call).removesuffix("_") for call in method.calls}
    by_call = not words.isdisjoint(("div", "mul", "zero", "zeros", "zeros_like"))
    return by_call or _has_operator(method, ast.Div, ast.Mult)
