"""One file under analysis: its outline, what its calls mean, and what was found in it."""

from __future__ import annotations

import ast
import dataclasses
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Final

from ..._core.diagnostics.codes import Code
from ..._core.diagnostics.diagnostic import Diagnostic
from ..._core.diagnostics.errors import diagnose
from ..types.collectives import CollectiveUse, collective_named
from .reading import Source
from .scopes import LexicalScope, Outline, last_name

_LONGEST_QUOTE: Final = 48
_LONGEST_ANCESTRY: Final = 16


class Program:
    def __init__(self, source: Source, tree: ast.Module) -> None:
        self.source = source
        self.outline = Outline(tree)
        self.scopes = list(self.outline.scopes.values())
        self.names = {
            call: scope.qualify(call.func) for scope in self.scopes for call in scope.calls
        }
        self.uses = {
            call: CollectiveUse(collective, call, scope)
            for scope in self.scopes
            for call in scope.calls
            if (collective := collective_named(self.names[call]))
        }
        self.findings: dict[tuple[str, object], Diagnostic] = {}
        self._overridden = Counter(
            (base, name)
            for scope in self.scopes
            if scope.is_class
            for base in list(self.ancestry(scope))[1:]
            for name in scope.bindings
        )

    def ancestry(self, cls: LexicalScope) -> Iterator[LexicalScope]:
        """`cls` and its first bases, as far as they are in this file."""
        for _ in range(_LONGEST_ANCESTRY):
            yield cls
            assert isinstance(cls.node, ast.ClassDef) and cls.parent
            base = self.definition(cls.node.bases[0], cls.parent) if cls.node.bases else None
            if base is None or not base.is_class:
                return
            cls = base

    def definition(self, node: ast.AST, scope: LexicalScope) -> LexicalScope | None:
        """The function or class of this file that a plain name stands for."""
        binding = scope.sole_binding(node.id)[0] if isinstance(node, ast.Name) else None
        return self.outline.scopes.get(binding) if isinstance(binding, ast.AST) else None

    def method(self, cls: LexicalScope, name: str) -> LexicalScope | None:
        for each in self.ancestry(cls):
            if name in each.bindings:
                binding = each.sole_binding(name)[0]
                return self.outline.scopes.get(binding) if isinstance(binding, ast.AST) else None
        return None

    def callee(self, call: ast.Call, scope: LexicalScope) -> tuple[LexicalScope, int] | None:
        """The function of this file that `call` runs, and how many arguments it gets for free."""
        target, implicit = call.func, 0
        if not isinstance(target, ast.Attribute):
            found = self.definition(target, scope)
        elif cls := scope.class_of(target.value):
            is_replaced = (cls, target.attr) in self._overridden or target.attr in cls.attributes
            found = None if is_replaced else self.method(cls, target.attr)
            implicit = int(found is not None and "staticmethod" not in decorators(found))
        elif (cls := self.definition(target.value, scope)) and cls.is_class:
            found = self.method(cls, "forward" if target.attr == "apply" else target.attr)
            takes_context = found is not None and not self.method(cls, "setup_context")
            is_bound = found is not None and "classmethod" in decorators(found)
            implicit = int(takes_context if target.attr == "apply" else is_bound)
        else:
            return None
        return None if found is None or found.is_class else (found, implicit)

    def quote(self, node: ast.AST) -> str:
        """How a message refers to an expression."""
        if isinstance(node, ast.expr) and node.lineno == node.end_lineno:
            where = self.source.span(node)
            assert where.column and where.end_column and where.text
            if where.end_column - where.column <= _LONGEST_QUOTE:
                return f"`{where.text[where.column - 1 : where.end_column - 1]}`"
        return f"the result of `{last_name(node)}`" if isinstance(node, ast.Call) else "the value"

    def line(self, node: ast.expr | ast.stmt) -> str:
        where = self.source.location(node.lineno)
        return f"cell {where.cell}, line {where.line}" if where.cell else f"line {where.line}"

    def finding(
        self,
        code: Code,
        node: ast.expr | ast.stmt,
        message: str,
        *,
        notes: Iterable[str] = (),
        help: str | None = None,
        axis: str | None = None,
        certain: bool = True,
    ) -> Diagnostic:
        """What is not `certain` is only a warning."""
        severity = code.severity if certain else "warning"
        where = self.source.span(node)
        return Diagnostic(code.id, severity, message, where, tuple(notes), help, axis)

    def report(self, found: Diagnostic) -> None:
        """Keep one finding for each code and place: the first of the most severe."""
        key = (found.code, found.location and dataclasses.replace(found.location, text=None))
        first = self.findings.setdefault(key, found)
        if first.severity != "error" and found.severity == "error":
            self.findings[key] = found

    def give_up(self, scope: LexicalScope, what: str, why: str) -> None:
        """Say that a check was not made."""
        where = f"`{scope.name}`" if scope.name else "this code"
        found = diagnose(
            Code.TOO_COMPLEX,
            f"{what} were not followed through {where}, which {why}",
            help="split it into smaller functions",
            location=self.source.location(getattr(scope.node, "lineno", 1)),
        )
        self.report(found)

    def give_up_on_file(self, first: LexicalScope) -> None:
        found = diagnose(
            Code.TOO_COMPLEX,
            "types were not followed through the rest of this file, which is too large",
            help="split it into smaller files",
            location=self.source.location(getattr(first.node, "lineno", 1)),
        )
        self.report(found)

    def is_meant_to_fail(self, node: ast.AST, scope: LexicalScope) -> bool:
        return any(
            isinstance(around, ast.With) and expects_failure(around)
            for around, _ in self.outline.ancestors(node, scope)
        )


def decorators(scope: LexicalScope) -> list[str]:
    return [last_name(each) for each in getattr(scope.node, "decorator_list", ())]


def expects_failure(block: ast.With | ast.AsyncWith) -> bool:
    """Whether it is a test's `with pytest.raises(...)` or `with self.assertRaises(...)`."""
    return any("raises" in last_name(item.context_expr).lower() for item in block.items)
