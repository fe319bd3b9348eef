"""Which arguments a Triton kernel may write to, as read from its source."""

from __future__ import annotations

import ast
import functools
import inspect
import textwrap
from collections.abc import Callable, Iterator
from typing import Any, Final

_STORES: Final = ("store", "scatter", "store_tensor_descriptor", "_experimental_descriptor_store")
_LOADS: Final = ("load", "gather", "load_tensor_descriptor", "_experimental_descriptor_load")
_ABOUT_A_POINTER: Final = ("dtype", "type", "shape")


@functools.cache
def written_parameters(kernel: Callable[..., Any]) -> frozenset[str]:
    """The parameters from which the address of a store may be computed, on any branch."""
    parameters = inspect.signature(kernel).parameters.keys()
    try:
        nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(kernel)))))
    except (OSError, SyntaxError):
        return frozenset(parameters)
    calls = (node for node in nodes if isinstance(node, ast.Call))
    found = {name for call in calls for x in _addresses(call, kernel) for name in _names(x)}
    assignments = [pair for node in nodes for pair in _assignments(node)]
    while more := {name for to, names in assignments if to & found for name in names} - found:
        found |= more
    return frozenset(found & parameters)


def _addresses(call: ast.Call, kernel: Callable[..., Any]) -> list[ast.expr]:
    """Those of its arguments through which a call may write."""
    callee = _resolve(call.func, kernel)
    helper = getattr(callee, "fn", None)
    if inspect.isfunction(helper) and helper is not kernel:
        given: dict[Any, ast.expr] = dict(zip(inspect.signature(helper).parameters, call.args))  # noqa: B905
        given.update((each.arg, each.value) for each in call.keywords)
        return [value for name, value in given.items() if name in written_parameters(helper)]
    name = getattr(callee, "__name__", None) or getattr(call.func, "attr", "")
    if name not in _STORES and not name.startswith("atomic_"):
        return []
    if callee is None and isinstance(call.func, ast.Attribute):
        return [call.func.value, *call.args[:1]]  # Likely a method of a descriptor or a pointer.
    return call.args[:1] or [x.value for x in call.keywords if x.arg in ("pointer", "desc")]


def _resolve(node: ast.expr, kernel: Callable[..., Any]) -> Any:
    """What a dotted name means around the kernel, or None if it is a local value."""
    if isinstance(node, ast.Attribute):
        return getattr(_resolve(node.value, kernel), node.attr, None)
    if not isinstance(node, ast.Name):
        return None
    cells = dict(zip(kernel.__code__.co_freevars, kernel.__closure__ or (), strict=True))
    return cells[node.id].cell_contents if node.id in cells else kernel.__globals__.get(node.id)


def _assignments(node: ast.AST) -> Iterator[tuple[set[str], set[str]]]:
    if isinstance(node, (ast.AugAssign, ast.AnnAssign)) and node.value:
        yield _names(node.target), _names(node.value)
    elif isinstance(node, ast.Assign):
        for target in node.targets:
            if isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple):
                yield from zip(map(_names, target.elts), map(_names, node.value.elts), strict=False)
            else:
                yield _names(target), _names(node.value)


def _names(node: ast.AST) -> set[str]:
    """The names whose addresses an expression may hold. What is loaded holds none."""
    if isinstance(node, ast.Name):
        return {node.id}
    if isinstance(node, ast.Attribute) and node.attr in _ABOUT_A_POINTER:
        return set()
    if isinstance(node, ast.Call) and getattr(node.func, "attr", None) in _LOADS:
        return set()
    return set().union(*map(_names, ast.iter_child_nodes(node)))
