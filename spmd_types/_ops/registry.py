"""From the function that PyTorch hands to a mode, to its row in the tables."""

from __future__ import annotations

from typing import Any, NamedTuple

from .op import Op, Result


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
    name = getattr(func, "__name__", repr(func))
    if name == "__get__":
        return Invocation(Op(name, result=Result.METADATA), name)
    return Invocation(Op(name), name, inplace=name.endswith("_") and not name.endswith("__"))
