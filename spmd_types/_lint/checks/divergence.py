"""Collectives that only some ranks reach."""

from __future__ import annotations

import ast
import bisect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Final, NamedTuple

from ..._core.diagnostics.codes import Code
from ..source.program import Program
from ..source.scopes import LexicalScope, last_name
from ..types.axes import WORLD
from .exclusions import are_exclusive
from .rank_conditions import RankTest, RankTests
from .reach import CHECKPOINTS, Communication, Reach, Reached

_EXITS: Final = ("sys.exit", "builtins.exit", "builtins.quit", "os._exit")
_MOST_TESTS: Final = 200
_MOST_CALLS: Final = 400
"""On one side of a test. Those after them count as unknown code."""
_LOOPS: Final = (ast.For, ast.AsyncFor, ast.While)


class _Suspect(NamedTuple):
    reached: Reached
    branch: ast.If | ast.IfExp
    test: RankTest
    """Holds for the ranks that get there."""
    others: Communication
    """What the other ranks run instead."""
    scope: LexicalScope


def check_divergence(program: Program, reach: Reach) -> None:
    if not program.uses and CHECKPOINTS.isdisjoint(program.names.values()):
        return
    tests = RankTests(program)
    suspects: list[_Suspect] = []
    for scope in program.scopes:
        if scope.branches and reach.of_function(scope).collectives:
            calls = sorted(scope.calls, key=_start)
            found = [(b, test) for b in scope.branches if (test := tests.test(b.test, scope))]
            if len(found) > _MOST_TESTS:
                program.give_up(scope, "ranks", f"tests the rank more than {_MOST_TESTS} times")
            for branch, test in found[:_MOST_TESTS]:
                suspects += _one_sided(program, reach, tests, scope, calls, branch, test)
    # The others may make their call under a test of their own, as when one rank goes first.
    sides: dict[object, set[bool | None]] = defaultdict(set)
    for each in suspects:
        for key in (_neighbourhood(each), each.reached.op):
            sides[key].add(each.test.holds_for_first)
    reported = set()
    for each in suspects:
        side = (each.branch, each.test.holds_for_first)
        if side not in reported and len(sides[_neighbourhood(each)]) == 1:
            may_be_paired = len(sides[each.reached.op]) > 1
            if _report(program, each, may_be_paired):
                reported.add(side)


def _neighbourhood(suspect: _Suspect) -> tuple[LexicalScope, str]:
    scope = suspect.scope
    in_context_manager = scope.name in ("__enter__", "__exit__")
    return (scope.parent or scope) if in_context_manager else scope, suspect.reached.op


def _start(node: ast.expr | ast.stmt) -> tuple[int, int]:
    return node.lineno, node.col_offset


def _one_sided(
    program: Program,
    reach: Reach,
    tests: RankTests,
    scope: LexicalScope,
    calls: Sequence[ast.Call],
    branch: ast.If | ast.IfExp,
    test: RankTest,
) -> Iterator[_Suspect]:
    def effects(*blocks: Sequence[ast.expr | ast.stmt]) -> Communication:
        inside: list[ast.Call] = []
        for block in filter(None, blocks):
            end = (block[-1].end_lineno or 0, block[-1].end_col_offset or 0)
            first = bisect.bisect_left(calls, _start(block[0]), key=_start)
            inside += calls[first : bisect.bisect_left(calls, end, key=_start)]
        found = reach.of_calls(inside[:_MOST_CALLS], scope)
        return found._replace(opaque=found.opaque or len(inside) > _MOST_CALLS)

    if isinstance(branch, ast.IfExp):
        taken, skipped = effects([branch.body]), effects([branch.orelse])
    else:
        ends = [_ending(program, block) for block in (branch.body, branch.orelse)]
        if any(isinstance(end, ast.Raise) for end in ends):
            return
        rest = []
        if ends.count(None) == 1:
            leaves_loop_only = isinstance(ends[0] or ends[1], ast.Continue | ast.Break)
            rest = list(_following(program, branch, scope, leaves_loop_only))
        taken = effects(branch.body, *(() if ends[0] else rest))
        skipped = effects(branch.orelse, *(() if ends[1] else rest))
    for mine, others, holds in ((taken, skipped, test), (skipped, taken, test.negated())):
        seen = set()
        matched = {each.op for each in others.collectives}
        for each in mine.collectives:
            if each.op in matched or each.optional or (each.op, each.group) in seen:
                continue
            if not are_exclusive(program, tests, scope, branch, holds is not test, each.call):
                seen.add((each.op, each.group))
                yield _Suspect(each, branch, holds, others, scope)


def _ending(program: Program, block: Sequence[ast.stmt]) -> ast.stmt | None:
    """The last statement, if it leaves the block for good."""
    match block[-1] if block else None:
        case ast.Return() | ast.Continue() | ast.Break() | ast.Raise():
            return block[-1]
        case ast.Expr(ast.Call() as call) if program.names.get(call) in _EXITS:
            return block[-1]
    return None


def _following(
    program: Program, statement: ast.stmt, scope: LexicalScope, within_loop: bool
) -> Iterator[Sequence[ast.stmt]]:
    """The statements that run after `statement`, to the end of the function or of the loop."""
    for around, child in program.outline.ancestors(statement, scope):
        for field in ("body", "orelse", "finalbody"):
            block = getattr(around, field, None)
            if isinstance(block, list) and child in block:
                rest = block[block.index(child) + 1 :]
                yield rest
                if _ending(program, rest):
                    return
        if within_loop and isinstance(around, _LOOPS):
            return


def _report(program: Program, suspect: _Suspect, may_be_paired: bool) -> bool:
    reached, branch, test, others, scope = suspect
    use, group = reached.use, reached.group
    spans_the_test = group is not None and group in (WORLD, test.rank.axis)
    # One rank of the whole world cannot be all of a group, unless that has no other.
    is_alone = test.rank == (WORLD, True) and test.holds_for_first and test.splits[1]
    is_local = reached.op == "new_group" and use.flag("use_local_synchronization") is not False
    if not (spans_the_test or is_alone) or is_local:
        return False
    if program.is_meant_to_fail(reached.call, scope):
        return False
    is_direct = reached.call is use.call
    subject = f"`{use.name}`" if is_direct else f"the `{use.name}` in `{last_name(reached.call)}`"
    notes = [f"the test at {program.line(branch)} depends on the rank"]
    if not is_direct:
        notes.append(f"`{use.name}` is called at {program.line(use.call)}")
    if others.opaque:
        notes.append("the other ranks call code that is not in this file, which may make the call")
    notes.append("the ranks that get here would wait for the others, or pair with their next call")
    certain = (
        spans_the_test
        and test.rank.certain
        and test.splits[1]
        and not (others.opaque or may_be_paired)
        and reached.op != "new_group"
    )
    found = program.finding(
        Code.SKIPPED_COLLECTIVE,
        reached.call,
        f"only some ranks {'reach' if certain else 'may reach'} {subject}",
        notes=notes,
        help="make the call on every rank of the group, and test the rank only to use its result",
        certain=certain,
    )
    program.report(found)
    return True
