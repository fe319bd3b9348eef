"""Following types through statements, loops and the calls within a file.

A finding must hold on every path to its statement. A loop's first two rounds and a callee's body
are also looked at for one path alone, but then only what is reached without passing a test counts:
the test may be there to rule that path out.
"""

from __future__ import annotations

import ast
import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Final

from ..._core.diagnostics.diagnostic import Diagnostic
from ..source.program import Program, decorators, expects_failure
from ..source.scopes import LexicalScope, last_name
from .calls import CallEvaluator, Given
from .collectives import argument
from .expressions import OPERATORS
from .values import UNKNOWN, State, StaticValue, join, memory_of

_DEEPEST_CALL: Final = 6
_DEEPEST_UNROLLED_LOOP: Final = 3
_PAUSES: Final = frozenset({"no_typecheck", "register_no_typecheck"})
_GRADLESS: Final = frozenset({"no_grad", "inference_mode"})
_TRANSPARENT: Final = _GRADLESS | {"staticmethod", "classmethod", "compile", "override"}
_TRY: Final = (ast.Try, getattr(ast, "TryStar", ast.Try))


@dataclass
class _Exits:
    """The states in which paths left the block that is being followed."""

    returns: list[tuple[State, StaticValue]] = field(default_factory=list)
    breaks: list[State] = field(default_factory=list)
    continues: list[State] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.returns) + len(self.breaks) + len(self.continues)


class Flow(CallEvaluator):
    def __init__(self, program: Program, scope: LexicalScope, giving: set[LexicalScope]) -> None:
        super().__init__(program, scope)
        self._giving = giving
        self._callers: list[LexicalScope] = []
        self._exits = _Exits()
        self._loops = 0

    def findings(self) -> list[Diagnostic]:
        """What is wrong in the scope, whatever it is called with."""
        self.paused = any(_PAUSES.intersection(decorators(s)) for s in self.scope.outwards())
        self._run_body()
        return [found for found, _ in self.found]

    def _run_body(self) -> tuple[State | None, StaticValue]:
        self.no_grad |= not _GRADLESS.isdisjoint(decorators(self.scope))
        body = self.scope.node.body  # type: ignore[attr-defined]
        if self._block(body if isinstance(body, list) else [ast.Return(body)]):
            self._exits.returns.append((self.state, StaticValue(constant=None)))
        result = self._exits.returns[0][1] if self._exits.returns else UNKNOWN
        for _, value in self._exits.returns:
            result = result.join(value)
        return join(state for state, _ in self._exits.returns), result

    def follow(
        self, node: ast.Call, callee: LexicalScope, implicit: int, given: Given
    ) -> StaticValue | None:
        if (
            not (callee in self._giving or any(value.is_typed for value in given.values()))
            or callee in (self.scope, *self._callers)
            or len(self._callers) >= _DEEPEST_CALL
            or callee.is_generator
            or not isinstance(callee.node, ast.FunctionDef | ast.Lambda)
            or not _TRANSPARENT.issuperset(decorators(callee))
        ):
            return None
        before, first = self.state, len(self.found)
        outer = self.scope, self._exits, self.no_grad
        self.spend_on(before)
        self.state = before.fork()
        passed = self._bind(node, callee, implicit, given)
        self._callers.append(self.scope)
        self.scope, self._exits = callee, _Exits()
        try:
            after, result = self._run_body()
        finally:
            self.scope, self._exits, self.no_grad = outer
            self._callers.pop()
        note = f"when `{last_name(node)}` is called at {self.program.line(node)}"
        self.found[first:] = [
            (dataclasses.replace(found, notes=(*found.notes, note)), conditions)
            for found, conditions in self.found[first:]
            if conditions <= before.conditions
        ]
        self.state = after or before
        self.state.conditions = before.conditions
        for name, expression in passed.items():
            value = self.state.values.get((callee, name), UNKNOWN)
            if len(callee.bindings[name]) == 1 and value.facts:
                self.relabel(expression, value)
        self.state.drop(lambda place: place[0] is callee)
        return dataclasses.replace(result, memory=result.memory or frozenset({node}))

    def _bind(
        self, node: ast.Call, callee: LexicalScope, implicit: int, given: Given
    ) -> dict[str, ast.expr]:
        """Give the parameters their values, and return the expression passed for each."""
        signature: ast.arguments = callee.node.args  # type: ignore[attr-defined]
        keyword_only = [each.arg for each in signature.kwonlyargs]
        values = dict.fromkeys(callee.parameters[:implicit], given[node.func])
        anything = StaticValue(memory_of(given.values()))
        values |= {rest.arg: anything for rest in (signature.vararg, signature.kwarg) if rest}
        passed, positional = {}, callee.parameters[implicit:]
        for name in (*positional, *keyword_only):
            expression = argument(node, name, positional, exact=True)
            default = callee.defaults.get(name)
            if expression is None and isinstance(default, ast.Constant):
                values[name] = self.evaluate(default)
            elif expression is None:
                values[name] = UNKNOWN
            else:
                values[name], passed[name] = given.get(expression, anything), expression
        self.state.values.update({(callee, name): value for name, value in values.items()})
        return passed

    def _block(self, statements: Sequence[ast.stmt]) -> bool:
        """Follow the statements, and say whether their end is reached."""
        return all(map(self._statement, statements))

    def _statement(self, node: ast.stmt) -> bool:
        match node:
            case ast.Assign(targets, value):
                result = self.evaluate(value)
                for target in targets:
                    self.assign(target, result)
            case ast.AnnAssign(target, _, value) if value is not None:
                self.assign(target, self.evaluate(value))
            case ast.AugAssign():
                self._augment(node)
            case ast.Expr(value) | ast.Assert(value):
                self.evaluate(value)
            case ast.Delete(targets):
                for target in targets:
                    self.assign(target, UNKNOWN)
            case ast.Return(value):
                result = StaticValue(constant=None) if value is None else self.evaluate(value)
                self._exits.returns.append((self.state, result))
                return False
            case ast.Break() | ast.Continue():
                is_break = isinstance(node, ast.Break)
                (self._exits.breaks if is_break else self._exits.continues).append(self.state)
                return False
            case ast.Raise():
                return False
            case ast.If(test, body, orelse):
                truth = self.truth(test)
                if truth is None:
                    return self._one_block_of([body, orelse])
                return self._block(body if truth else orelse)
            case ast.Match(subject, cases):
                self.escape([self.evaluate(subject)])
                for part in (part for case in cases for part in ast.walk(case.pattern)):
                    self._unbind(getattr(part, "name", None) or getattr(part, "rest", None))
                return self._one_block_of([*(case.body for case in cases), []])
            case ast.For() | ast.AsyncFor() | ast.While():
                return self._loop(node)
            case ast.With() | ast.AsyncWith():
                return self._with(node)
            case ast.Import(names) | ast.ImportFrom(_, names):
                for alias in names:
                    name = alias.asname or alias.name
                    self.state.values.pop((self.scope.owner(name), name), None)
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                self._unbind(name)
            case _ if isinstance(node, _TRY):
                return self._try(node)
        return True

    def _unbind(self, name: str | None) -> None:
        if name is not None:
            self.assign(ast.Name(name), UNKNOWN)

    def _augment(self, node: ast.AugAssign) -> None:
        target, other = self.operand(node.target), self.operand(node.value)
        result = UNKNOWN
        if type(node.op) in OPERATORS and target.value.items is None:
            symbol, op = OPERATORS[type(node.op)]
            result = self.apply(node, f"{symbol}=", op, [target, other])
        self.write(target.value)
        memory = target.value.memory | (other.value.memory if other.value.items else frozenset())
        self.assign(node.target, dataclasses.replace(result, memory=memory))

    def _one_block_of(self, blocks: Sequence[Sequence[ast.stmt]]) -> bool:
        before, exits, ends = self.state, len(self._exits), []
        for block in blocks:
            self.spend_on(before)
            self.state = before.fork(1)
            if self._block(block):
                ends.append(self.state)
        return self._continue_from(ends, before.conditions + (len(self._exits) > exits))

    def _continue_from(self, ends: Sequence[State | None], conditions: int) -> bool:
        after = join(ends)
        if after is not None:
            self.state = State(after.values, conditions)
        return after is not None

    def _with(self, node: ast.With | ast.AsyncWith) -> bool:
        for item in node.items:
            value = self.evaluate(item.context_expr)
            if item.optional_vars is not None:
                self.assign(item.optional_vars, StaticValue(value.memory))
        contexts = {last_name(item.context_expr) for item in node.items}
        before, outer = self.state.fork(), (self.paused, self.no_grad)
        self.spend_on(before)
        self.paused |= expects_failure(node) or not _PAUSES.isdisjoint(contexts)
        self.no_grad |= not _GRADLESS.isdisjoint(contexts)
        ends = self._block(node.body)
        self.paused, self.no_grad = outer
        if expects_failure(node) or "suppress" in contexts:
            return self._continue_from([before, self.state], before.conditions)
        return ends

    def _try(self, node: ast.Try) -> bool:
        conditions, exits, first = self.state.conditions, len(self._exits), len(self.found)
        interrupted, reached = self.state.fork(), True
        for statement in node.body:
            self.spend_on(interrupted)
            reached = self._statement(statement)
            interrupted = join([interrupted, self.state]) or interrupted
            if not reached:
                break
        if any(each.type and last_name(each.type) == "SpmdTypeError" for each in node.handlers):
            del self.found[first:]
        ends = [self.state] if reached and self._block(node.orelse) else []
        for handler in node.handlers:
            self.state = interrupted.fork(1)
            self._unbind(handler.name)
            if self._block(handler.body):
                ends.append(self.state)
        reached = self._continue_from(ends, conditions + (len(self._exits) > exits))
        if not reached:
            self.state = interrupted
        return self._block(node.finalbody) and reached

    def _loop(self, node: ast.For | ast.AsyncFor | ast.While) -> bool:
        items = UNKNOWN if isinstance(node, ast.While) else self.evaluate(node.iter)
        entry, returns = self.state, len(self._exits.returns)
        with self._inside_loop():
            types_made = self.types_made
            first, anywhere = len(self.found), entry.fork(1)
            while True:
                del self.found[first:], self._exits.returns[returns:], self._exits.breaks[:]
                widened = join([anywhere, self._round(node, anywhere, items)])
                assert widened
                if widened == anywhere:
                    break
                anywhere = State(widened.values, anywhere.conditions)
            breaks = list(self._exits.breaks)
            if self._loops <= _DEEPEST_UNROLLED_LOOP and self._may_differ(entry, types_made):
                self._first_rounds(node, entry, items)
        self.state = anywhere
        is_endless = isinstance(node, ast.While) and self.truth(node.test) is True
        finished = self.state if not is_endless and self._block(node.orelse) else None
        may_return = len(self._exits.returns) > returns
        return self._continue_from([finished, *breaks], entry.conditions + may_return)

    def _may_differ(self, entry: State, types_made: int) -> bool:
        """Whether single rounds may have types, which need not hold in all of them."""
        return self.types_made > types_made or any(v.is_typed for v in entry.values.values())

    def _first_rounds(
        self, node: ast.For | ast.AsyncFor | ast.While, entry: State, items: StaticValue
    ) -> None:
        first, returns = len(self.found), len(self._exits.returns)
        self._exits.breaks = []
        after = self._round(node, entry, items)
        second = len(self.found)
        is_single = items.items is not None and len(items.items) < 2
        if after is not None and not self._exits.breaks and not is_single:
            self._round(node, State(after.values, entry.conditions), items)
        note = f"from the second round of the loop at {self.program.line(node)}"
        for at, (found, conditions) in enumerate(self.found[second:], second):
            self.found[at] = dataclasses.replace(found, notes=(*found.notes, note)), conditions
        self.found[first:] = [each for each in self.found[first:] if each[1] <= entry.conditions]
        del self._exits.returns[returns:]

    def _round(
        self, node: ast.For | ast.AsyncFor | ast.While, start: State, items: StaticValue
    ) -> State | None:
        """The state in which the next round would start."""
        self.spend_on(start)
        self.state, self._exits.continues = start.fork(), []
        if not isinstance(node, ast.While):
            self.assign(node.target, StaticValue(items.memory))
        elif self.truth(node.test) is False:
            return None
        reached = self._block(node.body)
        return join([self.state if reached else None, *self._exits.continues])

    @contextlib.contextmanager
    def _inside_loop(self) -> Iterator[None]:
        outer = self._exits
        self._exits = _Exits(outer.returns)
        self._loops += 1
        try:
            yield
        finally:
            self._exits = outer
            self._loops -= 1
