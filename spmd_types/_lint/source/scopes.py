"""The scopes of a file, and what their names stand for."""

from __future__ import annotations

import ast
import builtins
import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import Final, TypeAlias

from ..._core.distributed_calls import SPELLINGS

Function: TypeAlias = ast.FunctionDef | ast.AsyncFunctionDef
Binding: TypeAlias = str | ast.AST | None
"""The dotted name imported, the definition or the expression assigned. None for any other."""

_LONGEST_ALIAS_CHAIN: Final = 8
_HOLD_NO_CODE: Final = ("ctx", "op", "ops", "annotation", "returns", "id", "attr", "type_comment")
_SAME_NAMES: Final = {
    "torch.distributed.distributed_c10d.": "torch.distributed.",
    "torch.distributed.nn.functional.": "torch.distributed.nn.",
    "torch.autograd.function.": "torch.autograd.",
    "spmd_types.types.": "spmd_types.",
    "spmd_types.runtime.": "spmd_types.",
    "spmd_types.checker.": "spmd_types.",
}


class LexicalScope:
    """A module, class, function or lambda, without those nested in it."""

    def __init__(self, node: ast.AST, parent: LexicalScope | None) -> None:
        self.node, self.parent = node, parent
        self.name: str = getattr(node, "name", "")
        self.is_class = isinstance(node, ast.ClassDef)
        self.bindings: dict[str, list[Binding]] = defaultdict(list)
        self.attributes: dict[str, list[tuple[Binding, LexicalScope]]] = defaultdict(list)
        """For a class, what its methods assign to `self.<name>`."""
        self.reads: dict[str, list[ast.Name]] = defaultdict(list)
        self.calls: list[ast.Call] = []
        self.branches: list[ast.If | ast.IfExp] = []
        self.returns: list[ast.Return] = []
        self.children: list[LexicalScope] = []
        self.outer_names: set[str] = set()
        self.star_imports: list[str] = []
        self.is_generator = False

    @functools.cached_property
    def parameters(self) -> list[str]:
        """Those that can be given by position."""
        arguments = getattr(self.node, "args", None)
        return [each.arg for each in (*arguments.posonlyargs, *arguments.args)] if arguments else []

    @functools.cached_property
    def defaults(self) -> dict[str, ast.expr | None]:
        given: ast.arguments = self.node.args  # type: ignore[attr-defined]
        return {
            **dict(zip(self.parameters[::-1], given.defaults[::-1], strict=False)),
            **dict(zip((each.arg for each in given.kwonlyargs), given.kw_defaults, strict=True)),
        }

    def outwards(self) -> Iterator[LexicalScope]:
        scope: LexicalScope | None = self
        while scope is not None:
            yield scope
            scope = scope.parent

    def owner(self, name: str) -> LexicalScope | None:
        """The scope in which Python would find `name`."""
        scope: LexicalScope | None = self
        while scope is not None:
            if name in scope.bindings and (scope is self or not scope.is_class):
                return scope
            scope = scope.parent
        return None

    def sole_binding(self, name: str) -> tuple[Binding, LexicalScope]:
        """What `name` is bound to, if that happens in one place only, and where."""
        owner = self.owner(name)
        if owner is None or len(owner.bindings[name]) != 1:
            return None, self
        return owner.bindings[name][0], owner

    def class_of(self, node: ast.expr) -> LexicalScope | None:
        """The enclosing class, if `node` is `self` or `cls`."""
        if isinstance(node, ast.Name) and node.id in ("self", "cls"):
            method = self.owner(node.id)
            if method is not None and method.parent is not None and method.parent.is_class:
                return method.parent
        return None

    def qualify(self, node: ast.AST, depth: int = 0) -> str:
        """The imported or built-in thing that `node` names, such as `torch.add`, or else ''."""
        suffix = ""
        while isinstance(node, ast.Attribute):
            suffix = f".{node.attr}{suffix}"
            node = node.value
        if not isinstance(node, ast.Name) or depth > _LONGEST_ALIAS_CHAIN:
            return ""
        owner = self.owner(node.id)
        root = self._unbound(node.id) if owner is None else owner._imported(node.id, depth)
        name = root and root + suffix
        for long, short in _SAME_NAMES.items():
            if name.startswith(long):
                return short + name[len(long) :]
        return name

    def _imported(self, name: str, depth: int) -> str:
        bindings = self.bindings[name]
        if len(bindings) > _LONGEST_ALIAS_CHAIN:
            imports = {binding if isinstance(binding, str) else "" for binding in bindings}
            return imports.pop() if len(imports) == 1 else ""
        found = None
        for binding in bindings:
            if isinstance(binding, ast.Constant) and binding.value is None:
                continue  # The fallback of an optional import.
            if isinstance(binding, ast.AST):
                # Several assignments may each name the others, so they are followed only once.
                binding = self.qualify(binding, depth + (1 if len(bindings) == 1 else 5))
            if not binding or (found and current_name(found) != current_name(binding)):
                return ""
            found = binding
        return found or ""

    def _unbound(self, name: str) -> str:
        if hasattr(builtins, name):
            return f"builtins.{name}"
        *_, module = self.outwards()
        return f"{module.star_imports[0]}.{name}" if len(module.star_imports) == 1 else ""


def current_name(name: str) -> str:
    """One name for a collective that PyTorch has renamed."""
    spelling = SPELLINGS.get(name)
    return name if spelling is None else spelling.api.value + spelling.current_name


def last_name(node: ast.AST) -> str:
    """`c` for `a.b.c` and for `a.b.c()`."""
    node = node.func if isinstance(node, ast.Call) else node
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", "")


@functools.cache
def _holding_code(fields: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(field for field in reversed(fields) if field not in _HOLD_NO_CODE)


class Outline:
    """One pass over a file's tree. It does not recurse, so any depth will do."""

    def __init__(self, tree: ast.Module) -> None:
        self.scopes: dict[ast.AST, LexicalScope] = {tree: LexicalScope(tree, None)}
        self.parents: dict[ast.AST, ast.AST] = {}
        self._unread = [self.scopes[tree]]
        while self._unread:
            self._read(self._unread.pop())
        for scope in self.scopes.values():
            for name in scope.outer_names if scope.parent else ():
                bound = scope.bindings.pop(name, [])
                *_, module = scope.outwards()
                (scope.owner(name) or module).bindings[name] += [None] * len(bound)

    def ancestors(self, node: ast.AST, scope: LexicalScope) -> Iterator[tuple[ast.AST, ast.AST]]:
        """Each node around `node` up to the scope's own, with its child that leads there."""
        while node is not scope.node and node in self.parents:
            yield self.parents[node], node
            node = self.parents[node]

    def _read(self, scope: LexicalScope) -> None:
        body = scope.node.body  # type: ignore[attr-defined]
        pending: list[ast.AST] = body[::-1] if isinstance(body, list) else [body]
        parents = self.parents
        parents.update(dict.fromkeys(pending, scope.node))
        while pending:
            node = pending.pop()
            if type(node) is ast.Name:
                if type(node.ctx) is ast.Load:
                    scope.reads[node.id].append(node)
                else:
                    scope.bindings[node.id].append(self._assigned(node))
                continue
            fields = _holding_code(node._fields)
            if type(node) is ast.Call:
                scope.calls.append(node)
            elif type(node) is ast.Attribute:
                if type(node.ctx) is not ast.Load and (cls := scope.class_of(node.value)):
                    cls.attributes[node.attr].append((self._assigned(node), scope))
            elif isinstance(
                node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.Lambda
            ):
                self._open(node, scope)
                fields = tuple(field for field in fields if field != "body")
            else:
                _note(node, scope)
            for field in fields:
                value = getattr(node, field, None)
                for child in reversed(value) if type(value) is list else (value,):
                    if isinstance(child, ast.AST) and type(child) is not ast.Constant:
                        parents[child] = node
                        pending.append(child)

    def _assigned(self, target: ast.AST) -> Binding:
        parent = self.parents[target]
        if isinstance(parent, ast.Assign | ast.AnnAssign | ast.NamedExpr):
            return parent.value
        if isinstance(parent, ast.Tuple) and len(parent.elts) <= _LONGEST_ALIAS_CHAIN:
            values = getattr(self.parents[parent], "value", None)
            if isinstance(values, ast.Tuple) and len(values.elts) == len(parent.elts):
                return next(v for t, v in zip(parent.elts, values.elts, strict=True) if t is target)
        return None

    def _open(self, node: Function | ast.ClassDef | ast.Lambda, outer: LexicalScope) -> None:
        scope = self.scopes[node] = LexicalScope(node, outer)
        outer.children.append(scope)
        self._unread.append(scope)
        if scope.name:
            outer.bindings[scope.name].append(node)
        if not isinstance(node, ast.ClassDef):
            given = node.args
            for each in (*given.posonlyargs, *given.args, *given.kwonlyargs):
                scope.bindings[each.arg].append(None)
            for rest in filter(None, (given.vararg, given.kwarg)):
                scope.bindings[rest.arg].append(None)


def _note(node: ast.AST, scope: LexicalScope) -> None:
    if isinstance(node, ast.If | ast.IfExp):
        scope.branches.append(node)
    elif isinstance(node, ast.Return):
        scope.returns.append(node)
    elif not isinstance(node, _RARE):
        return
    elif isinstance(node, ast.Import):
        for alias in node.names:
            top = alias.name.partition(".")[0]
            scope.bindings[alias.asname or top].append(alias.name if alias.asname else top)
    elif isinstance(node, ast.ImportFrom):
        module = "." * node.level + (node.module or "")
        for alias in node.names:
            if alias.name == "*":
                scope.star_imports.append(module)
            else:
                scope.bindings[alias.asname or alias.name].append(f"{module}.{alias.name}")
    elif isinstance(node, ast.Global | ast.Nonlocal):
        scope.outer_names.update(node.names)
    elif isinstance(node, ast.Yield | ast.YieldFrom):
        scope.is_generator = True
    elif name := getattr(node, "name", None) or getattr(node, "rest", None):
        scope.bindings[name].append(None)


_RARE: Final = (
    ast.Import,
    ast.ImportFrom,
    ast.Global,
    ast.Nonlocal,
    ast.Yield,
    ast.YieldFrom,
    ast.ExceptHandler,
    ast.pattern,
)
