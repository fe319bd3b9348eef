"""A call under `if flag:` is not skipped by ranks that leave under `if not flag and ...:`."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from ..source.program import Program
from ..source.scopes import LexicalScope
from .rank_conditions import RankTests


def are_exclusive(
    program: Program,
    tests: RankTests,
    scope: LexicalScope,
    branch: ast.If | ast.IfExp,
    outcome: bool,
    call: ast.Call,
) -> bool:
    """Whether no rank can get `outcome` from the test of `branch` while another reaches `call`."""
    needed = set(_implied(branch.test, outcome, scope, tests))
    for around, child in program.outline.ancestors(call, scope) if needed else ():
        if isinstance(around, ast.If | ast.IfExp) and around is not branch:
            is_taken = child in (around.body if isinstance(around, ast.If) else [around.body])
            facts = () if child is around.test else _implied(around.test, is_taken, scope, tests)
            if any((flag, not value) in needed for flag, value in facts):
                return True
    return False


def _implied(
    test: ast.expr, outcome: bool, scope: LexicalScope, tests: RankTests
) -> Iterator[tuple[str, bool]]:
    """The flags, equal on all ranks and never set again, whose values follow from the outcome."""
    pending = [(test, outcome)]
    while pending:
        node, value = pending.pop()
        match node:
            case ast.UnaryOp(ast.Not(), inner):
                pending.append((inner, not value))
            case ast.BoolOp(op, parts) if isinstance(op, ast.And) == value:
                pending += [(part, value) for part in parts]
            case _ if not tests.test(node, scope):
                base = node
                while isinstance(base, ast.Attribute):
                    base = base.value
                if isinstance(base, ast.Name) and len(scope.bindings.get(base.id, ())) <= 1:
                    yield ast.unparse(node), value
