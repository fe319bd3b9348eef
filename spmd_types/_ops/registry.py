"""From the function that PyTorch hands to a mode, to its row in the tables."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .._torch.private import TensorBase
from . import (
    contractions,
    creation,
    indexing,
    inspection,
    layers,
    linalg,
    losses,
    optimizers,
    pointwise,
    reductions,
    shapes,
)
from .op import Op, Result
from .schemas import from_schemas, overloads

FAMILIES = (
    *(pointwise, reductions, contractions, shapes, indexing, creation),
    *(layers, losses, linalg, inspection, optimizers),
)
ROWS: dict[str, Op] = {op.name: op for family in FAMILIES for op in family.ROWS}
_FOREACH_ROWS = {op.name: op for op in optimizers.FOREACH_ROWS}

_OPERATORS = [
    "add",
    "sub",
    "mul",
    "div",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "matmul",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
]
_TENSOR_PROPERTIES = frozenset({"T", "mT", "H", "mH", "real", "imag", "data"})
_NAMESPACES = {"torch.nn.functional": "F", "torch._tensor": "Tensor"}

custom_rows: dict[torch._ops.OpOverload, Op] = {}
"""The rows that users have registered."""
on_change: list[Callable[[], None]] = []
"""Called when a row is registered, so that what was cached from `lookup` can be dropped."""


class Invocation(NamedTuple):
    """An operation, and the form in which a function offers it."""

    op: Op
    name: str
    """What diagnostics call the function."""
    inplace: bool = False
    """Whether it writes its first argument. The checker looks for `inplace=True` itself."""
    foreach: bool = False
    """Whether it takes lists, and applies `op` to their first items, their second, and so on."""


def lookup(func: Any) -> Invocation:
    """The row for `func`. A function with no row is linear in nothing. The checker caches this."""
    if candidates := overloads(func):
        return _operator(candidates)
    name = getattr(func, "__name__", type(func).__name__)
    if name in ("__get__", "__set__", "__delete__"):
        return _property(getattr(func.__self__, "__name__", name), name)
    module = getattr(func, "__module__", None)
    if module and module.partition(".")[0] not in ("torch", "builtins"):
        return Invocation(Op(name), name)
    is_method = getattr(func, "__objclass__", None) is TensorBase
    return _named(name, "Tensor" if is_method else _NAMESPACES.get(module or "", ""))


def _operator(candidates: list[torch._ops.OpOverload]) -> Invocation:
    namespace, _, name = candidates[0]._schema.name.partition("::")
    if namespace == "aten":
        return _named(name, namespace)
    label = f"{namespace}.{name}"
    if namespace == "profiler":
        return Invocation(Op(label, result=Result.METADATA), label)
    registered = custom_rows.get(candidates[0]) if len(candidates) == 1 else None
    return Invocation(registered or ROWS.get(label) or from_schemas(label, candidates), label)


def _property(name: str, access: str) -> Invocation:
    if name in _TENSOR_PROPERTIES and access == "__get__":
        return Invocation(ROWS[name], name)
    if name in ("real", "imag") and access == "__set__":
        return Invocation(ROWS["add"], name, inplace=True)
    return Invocation(Op(name, result=Result.METADATA), name)


def _named(name: str, namespace: str) -> Invocation:
    if name.startswith("__") and name.endswith("__"):
        return _dunder(name)
    inplace = name.endswith("_")
    base = name.removesuffix("_")
    if base in _FOREACH_ROWS:
        return Invocation(_FOREACH_ROWS[base], name, inplace, foreach=True)
    if name.startswith("_foreach_"):
        return _named(name.removeprefix("_foreach_"), "")._replace(name=name, foreach=True)
    op = ROWS.get(f"{namespace}.{base}") or ROWS.get(name) or ROWS.get(base) or _from_aten(base)
    return Invocation(op, name, inplace and op.result is not Result.METADATA)


def _dunder(name: str) -> Invocation:
    base = name.strip("_")
    has_prefix = base[:1] in ("r", "i") and base[1:] in _OPERATORS
    form, operator = (base[0], base[1:]) if has_prefix else ("", base)
    operator = "floor_divide" if operator == "floordiv" else operator
    op = ROWS.get(name) or ROWS.get(operator) or _from_aten(operator)
    if form == "r":
        op = dataclasses.replace(op, params=" ".join(op.params.split()[1::-1]))
    return Invocation(op, name, inplace=form == "i" or base == "setitem")


def _from_aten(name: str) -> Op:
    return from_schemas(name, overloads(getattr(torch.ops.aten, name, None)))
