"""Which mesh axis an expression names, as far as the text says."""

from __future__ import annotations

import ast
import re
from typing import Final, NamedTuple

from ..source.scopes import LexicalScope, last_name


class Axis(NamedTuple):
    """Equal ones are the same axis. Unequal ones may be too, unless both are names in a mesh."""

    label: str
    identity: object = None
    """None for a name in a mesh."""
    is_prose: bool = False
    """Whether the label describes it in words, and is no code."""

    def member(self, suffix: str) -> Axis | None:
        """What `.name` or `()` of the same object names."""
        is_short = len(self.label) < _LONGEST_LABEL
        return Axis(self.label + suffix, (self, suffix), self.is_prose) if is_short else None


WORLD: Final = Axis("the default group", "world", is_prose=True)
EVERY_AXIS: Final = Axis("every axis", "every", is_prose=True)
_GETTER: Final = re.compile(r"group|axis|mesh|pg$")
_LONGEST_CHAIN: Final = 16
_LONGEST_LABEL: Final = 200


def mesh_name(node: ast.AST) -> str | None:
    """`tp` for `"tp"`, `mesh.get_group("tp")`, `mesh["tp"]` and `mesh["tp"].get_group()`."""
    if isinstance(node, ast.Call) and last_name(node) == "get_group":
        given = [*node.args, *(keyword.value for keyword in node.keywords)]
        node = given[0] if given else getattr(node.func, "value", node)
    if isinstance(node, ast.Subscript) and "mesh" in last_name(node.value):
        node = node.slice
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None


def fixed_axis(node: ast.AST | None, scope: LexicalScope, depth: int = 0) -> Axis | None:
    """The axis that `node` names wherever in its scope it is evaluated."""
    if node is None or (isinstance(node, ast.Constant) and node.value is None):
        return WORLD
    if depth > _LONGEST_CHAIN:
        return None
    if name := mesh_name(node):
        return Axis(name)
    if isinstance(node, ast.Name):
        binding, owner = scope.sole_binding(node.id)
        if isinstance(binding, ast.AST) and (axis := fixed_axis(binding, owner, depth + 1)):
            return axis
        return Axis(node.id, (scope.owner(node.id), node.id))
    if isinstance(node, ast.Attribute):
        if node.attr == "WORLD" and scope.qualify(node).startswith("torch.distributed."):
            return WORLD
        cls = scope.class_of(node.value)
        base = Axis("self", cls) if cls else fixed_axis(node.value, scope, depth + 1)
        return base and base.member(f".{node.attr}")
    if is_getter(node):
        assert isinstance(node, ast.Call)
        getter = fixed_axis(node.func, scope, depth + 1)
        return getter and getter.member("()")
    return None


def is_getter(node: ast.AST) -> bool:
    """Whether it is a call such as `get_tensor_parallel_group()`, which always gives one group."""
    if not isinstance(node, ast.Call) or node.args or node.keywords:
        return False
    name = last_name(node)
    return bool(_GETTER.search(name)) and not re.search("new|next|create|make|pop", name)
