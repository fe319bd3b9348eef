"""Results of collectives that are thrown away: tensors, and handles to wait for."""

from __future__ import annotations

import ast
import bisect
import operator
from collections.abc import Iterator
from typing import Final

from ..._core.diagnostics.codes import Code
from ..._core.distributed_calls import Kind
from ..source.program import Program
from ..source.scopes import LexicalScope, last_name
from ..types.collectives import CollectiveUse, Family

_MOST_READS: Final = 200
"""A variable that is read more often than this is not followed."""
_WAITS: Final = ("wait", "wait_tensor")
_MAY_WAIT_FOR_IT: Final = ("synchronize", "barrier", "wait", "wait_stream")
_GATHERERS: Final = (ast.List, ast.Tuple, ast.ListComp, ast.IfExp)


def check_results(program: Program) -> None:
    last_wait = {
        scope: max((c.lineno for c in scope.calls if last_name(c) in _MAY_WAIT_FOR_IT), default=0)
        for scope in {use.scope for use in program.uses.values()}
    }
    for use in program.uses.values():
        collective = use.collective
        if collective.family is Family.RULE or program.is_meant_to_fail(use.call, use.scope):
            continue
        if collective.family is Family.RAW:
            if use.flag("async_op") or collective.asynchronous:
                _check_handle(program, use, last_wait[use.scope])
        elif "out" not in collective.parameters and use.flag("inplace") is False:
            _check_tensor(program, use)


def _check_tensor(program: Program, use: CollectiveUse) -> None:
    for around, _ in program.outline.ancestors(use.call, use.scope):
        if isinstance(around, ast.Expr):
            break
        if last_name(around) not in _WAITS:
            return
    else:
        return
    if program.source.is_shown(around):
        return
    x = use.argument("x")
    is_named = isinstance(x, ast.Name | ast.Attribute)
    name = program.quote(x).strip("`") if x and is_named else "x"
    found = program.finding(
        Code.DROPPED_RESULT,
        use.call,
        f"the result of `{use.name}` is dropped",
        notes=["it returns a new tensor, and leaves its input as it was"],
        help=f"keep the result: {name} = {use.name}({name}, ...)",
    )
    program.report(found)


def _check_handle(program: Program, use: CollectiveUse, last_wait: int) -> None:
    ancestors = [around for around, _ in program.outline.ancestors(use.call, use.scope)]
    managers = (item for each in ancestors for item in getattr(each, "items", ()))
    if any("coalesc" in last_name(item.context_expr) for item in managers):
        return  # The manager holds the handle.
    holder = next((each for each in ancestors if not isinstance(each, _GATHERERS)), None)
    fate = _fate(program, use, holder)
    if fate is None:
        return
    what, is_lost = fate
    may_be_covered = use.collective.op in (Kind.SEND, Kind.BARRIER) or last_wait > use.call.lineno
    found = program.finding(
        Code.NEVER_WAITED,
        use.call,
        f"`{use.name}` is asynchronous, and its handle {what}",
        notes=["its tensors may be read or changed while it is still running"],
        help="call wait() on the handle before the tensors are used",
        certain=is_lost and not may_be_covered,
    )
    program.report(found)


def _fate(program: Program, use: CollectiveUse, holder: ast.AST | None) -> tuple[str, bool] | None:
    """What becomes of a handle that is not waited for, and whether that is surely a mistake."""
    scope = use.scope
    match holder:
        case ast.Expr():
            return "is dropped", True
        case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)):
            if scope.owner(name) is not scope or scope.is_class or _is_busy(scope, name):
                return None
            reads = list(_reads(scope, name))
            if not reads:
                return f"`{name}` is never waited for", name != "_"
            if reads == scope.reads[name] and _is_overwritten(program, scope, holder, name):
                return f"`{name}` is overwritten before it is waited for", False
        case ast.Call(ast.Attribute(ast.Name(name), "append" | "extend")) if not _is_busy(
            scope, name
        ):
            made, owner = scope.sole_binding(name)
            parents = program.outline.parents
            is_only_filled = all(
                last_name(parents[read]) in ("append", "extend") for read in _reads(scope, name)
            )
            if isinstance(made, ast.List) and owner is scope and is_only_filled:
                return f"goes into `{name}`, which is never waited for", True
    return None


def _is_busy(scope: LexicalScope, name: str) -> bool:
    return len(scope.reads.get(name, ())) > _MOST_READS


def _reads(scope: LexicalScope, name: str) -> Iterator[ast.Name]:
    pending = [scope]
    while pending:
        each = pending.pop()
        pending += each.children
        if each.owner(name) is scope:
            yield from each.reads.get(name, ())


def _is_overwritten(program: Program, scope: LexicalScope, statement: ast.stmt, name: str) -> bool:
    lines = sorted(map(operator.attrgetter("lineno"), scope.reads[name]))

    def is_read(first: int, last: int | None) -> bool:
        at = bisect.bisect_left(lines, first)
        return at < len(lines) and lines[at] <= (last or first)

    around = program.outline.parents[statement]
    block: list[ast.stmt] = getattr(around, "body", [])
    if statement not in block:
        return False
    for later in block[block.index(statement) + 1 :]:
        if is_read(later.lineno, later.end_lineno):
            return False
        if isinstance(later, ast.Assign) and any(last_name(t) == name for t in later.targets):
            return True
    if not isinstance(around, ast.For) or isinstance(block[-1], ast.Break | ast.Return):
        return False
    return not is_read(around.lineno, around.end_lineno)
