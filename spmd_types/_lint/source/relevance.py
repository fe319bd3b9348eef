"""Where types can arise. Following them costs far more than parsing, so the rest is skipped."""

from __future__ import annotations

import ast
from collections import defaultdict
from typing import Final

from ..._core.distributed_calls import REPLICATING
from ..types.collectives import Family
from ..types.declarations import declaration
from .program import Program
from .scopes import LexicalScope

_ANNOTATIONS: Final = tuple(
    f"spmd_types.{name}" for name in ("assert_type", "assert_local_type", "mutate_type")
)
_LOOPS: Final = (ast.For, ast.AsyncFor, ast.While)


class Relevance:
    def __init__(self, program: Program) -> None:
        self._program = program
        self.giving: set[LexicalScope] = set()
        """The functions that may return a typed value, or give a type to an argument."""
        self._sources: dict[LexicalScope, list[ast.Call]] = defaultdict(list)
        callers = defaultdict(list)
        pending = []
        for scope in program.scopes:
            for call in scope.calls:
                name, use = program.names[call], program.uses.get(call)
                if name in _ANNOTATIONS or (use and self._gives_type(call)):
                    pending.append((scope, call))
                elif not name and (callee := program.callee(call, scope)):
                    callers[callee[0]].append((scope, call))
        for cls in program.scopes:
            forward = cls.is_class and declaration(program, cls) and program.method(cls, "forward")
            if forward:
                pending += callers.pop(forward, ())
        while pending:
            scope, call = pending.pop()
            self._sources[scope].append(call)
            if scope not in self.giving and self._may_leave(call, scope):
                self.giving.add(scope)
                pending += callers[scope]

    def may_have_findings(self, scope: LexicalScope) -> bool:
        """One raw collective, run once, has nothing to contradict."""
        sources = self._sources.get(scope, [])
        if any(not self._program.names[call].startswith("torch.") for call in sources):
            return True
        uses = [call for call in scope.calls if call in self._program.uses]
        return bool(sources) and (
            len(uses) > 1
            or any(self._program.callee(call, scope) for call in scope.calls)
            or any(
                isinstance(around, _LOOPS)
                for around, _ in self._program.outline.ancestors(sources[0], scope)
            )
        )

    def _gives_type(self, call: ast.Call) -> bool:
        collective = self._program.uses[call].collective
        if collective.family in (Family.TYPED, Family.RULE):
            return True
        return collective.op in REPLICATING and "out" not in collective.parameters

    def _may_leave(self, call: ast.Call, scope: LexicalScope) -> bool:
        returned = [each.value for each in scope.returns if each.value]
        is_dropped = isinstance(self._program.outline.parents[call], ast.Expr)
        use = self._program.uses.get(call)
        given = [use.argument("x")] if use else [*call.args, *(k.value for k in call.keywords)]
        names = {
            part.id
            for each in given
            for part in getattr(each, "elts", [each])
            if isinstance(part, ast.Name)
        }
        is_typed = not self._program.names[call].startswith("torch.")
        return (
            isinstance(scope.node, ast.Lambda)
            or bool(returned and (is_typed or not is_dropped))
            or not names.isdisjoint(scope.parameters)
            or any(getattr(part, "id", "") in names for each in returned for part in ast.walk(each))
        )
