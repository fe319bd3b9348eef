"""Following a Python number through the text of one function. In doubt, it is not followed."""

from __future__ import annotations

import ast
import functools
import linecache
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import CodeType
from typing import Final, Generic, TypeVar

_Read = TypeVar("_Read")
_PURE: Final = frozenset({"abs", "bool", "float", "int", "max", "min", "pow", "round", "sum"})
_READERS: Final = ("item", "tolist", "float", "int", "bool")
_PURE_MODULES: Final = frozenset({"math", "np", "numpy"})
_DEFINITIONS: Final = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_ARITHMETIC: Final = (ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp)
_LEAVING: Final = (ast.Continue, ast.Break, ast.Return)


@functools.lru_cache(maxsize=256)
def _body_of(code: CodeType) -> Sequence[ast.stmt]:
    try:
        module = ast.parse("".join(linecache.getlines(code.co_filename)))
    except (SyntaxError, ValueError, RecursionError):
        return ()
    if code.co_name == "<module>":
        return module.body
    for node in ast.walk(module):
        if isinstance(node, _DEFINITIONS) and node.name == code.co_name:
            first = min(each.lineno for each in (node, *node.decorator_list))
            if first == code.co_firstlineno:
                return node.body
    return ()


def _spans(node: ast.expr | ast.stmt, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or node.lineno)


def _blocks(statement: ast.stmt) -> Iterator[Sequence[ast.stmt]]:
    for field in ("body", "orelse", "finalbody"):
        yield getattr(statement, field, ())


def _side_by_side(statement: ast.stmt) -> list[tuple[ast.expr, ast.expr]]:
    match statement:
        case ast.Assign([ast.Tuple(names)], ast.Tuple(values)) if len(names) == len(values):
            return list(zip(names, values, strict=True))
    return []


class Flow(Generic[_Read]):
    """What depends on the numbers that `code` has read, by the time that it reaches `line`."""

    def __init__(
        self, code: CodeType, reads: Mapping[int, _Read], line: int, callees: Iterable[str] = ()
    ) -> None:
        """`reads` are by their lines. `callees` are functions that return one of them."""
        self._reads, self._line, self._readers = reads, line, {*_READERS, *callees}
        self.names: dict[str, _Read] = {}
        self.argument: _Read | None = None
        """One on which something that is passed at `line` depends."""
        self.condition: _Read | None = None
        """One that decides whether `line` is reached."""
        self.returned: _Read | None = None
        self.rate: _Read | None = None
        """One on which an assignment to `group["lr"]` depends."""
        self._walk(_body_of(code), has_run=True)

    def _walk(self, block: Sequence[ast.stmt], has_run: bool) -> None:
        for statement in block:
            if statement.lineno > self._line:
                return
            if isinstance(statement, ast.If):
                self._branch(statement, has_run)
            elif isinstance(statement, _DEFINITIONS):
                continue
            elif hasattr(statement, "body"):
                self._assign(getattr(statement, "target", None), None)
                for inner in _blocks(statement):
                    self._walk(inner, has_run)
            elif _spans(statement, self._line):
                self._arrive(statement)
            else:
                self._run(statement, has_run)

    def _branch(self, statement: ast.If, has_run: bool) -> None:
        read = self._source(statement.test) or self._read_in(statement.test)
        for block in (statement.body, statement.orelse):
            is_here = any(_spans(each, self._line) for each in block)
            is_skip = bool(block) and isinstance(block[-1], _LEAVING)
            if read and (is_here or is_skip):
                self.condition = read
            is_seen = is_here or any(map(self._read_in, block))
            self._walk(block, is_seen or (has_run and read is not None))

    def _run(self, statement: ast.stmt, has_run: bool) -> None:
        value = getattr(statement, "value", None)
        read = self._source(value) if has_run else None
        if isinstance(statement, ast.Return):
            self.returned = self.returned or read
        elif pairs := _side_by_side(statement):
            for name, each in [(name, self._source(part)) for name, part in pairs]:
                self._assign(name, each if has_run else None)
        elif isinstance(statement, ast.AugAssign):
            self._assign(statement.target, read or self._source(statement.target))
        else:
            for target in getattr(statement, "targets", [getattr(statement, "target", None)]):
                self._assign(target, read)

    def _assign(self, target: ast.expr | None, read: _Read | None) -> None:
        if isinstance(target, ast.Name) and read is not None:
            self.names[target.id] = read
        elif isinstance(target, ast.Subscript) and getattr(target.slice, "value", None) == "lr":
            self.rate = read or self.rate
        elif isinstance(target, (ast.Name, ast.Tuple, ast.List)):
            for name in ast.walk(target):
                self.names.pop(getattr(name, "id", ""), None)

    def _arrive(self, statement: ast.stmt) -> None:
        value = getattr(statement, "value", None)
        given = [value] if isinstance(statement, ast.AugAssign) else getattr(value, "args", ())
        self.argument = next(filter(None, map(self._source, given)), None)

    def _read_in(self, node: ast.expr | ast.stmt) -> _Read | None:
        return next((read for line, read in self._reads.items() if _spans(node, line)), None)

    def _source(self, node: ast.AST | None) -> _Read | None:
        parts: Sequence[ast.AST] = ()
        if isinstance(node, ast.Name):
            return self.names.get(node.id)
        if isinstance(node, ast.Call):
            function = node.func
            module = getattr(getattr(function, "value", None), "id", None)
            is_pure = getattr(function, "id", None) in _PURE or module in _PURE_MODULES
            # Any other call may reduce a number that it is given, so it must be the read itself.
            name = getattr(function, "attr", None) or getattr(function, "id", None)
            if name in self._readers and (read := self._read_in(node)):
                return read
            parts = node.args if is_pure else ()
        elif isinstance(node, (ast.GeneratorExp, ast.ListComp)):
            parts = [node.elt]
        elif isinstance(node, _ARITHMETIC):
            parts = list(ast.iter_child_nodes(node))
        return next(filter(None, map(self._source, parts)), None)
