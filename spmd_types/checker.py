"""Turning the checker on."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any, TypeVar, overload

from ._checker.context import Checking, SpmdTypeMode, StrictMode
from ._checker.observers import Observer
from ._runtime.control import is_type_checking, local_map, no_typecheck
from ._runtime.scope import OnError

__all__ = ["SpmdTypeMode", "is_type_checking", "local_map", "no_typecheck", "typecheck"]

_F = TypeVar("_F", bound=Callable[..., Any])


@overload
def typecheck(
    strict_mode: StrictMode | None = None,
    local: bool | None = None,
    *,
    on_error: OnError | None = None,
    backward: bool | None = None,
    audit: Any = None,
    profile: Any = None,
) -> Checking: ...
@overload
def typecheck(function: _F, /) -> _F: ...
def typecheck(  # type: ignore[misc]
    strict_mode: Any = None,
    local: bool | None = None,
    *,
    on_error: OnError | None = None,
    backward: bool | None = None,
    audit: Any = None,
    profile: Any = None,
) -> Any:
    """Check a block or a function: its forward, its backward and its updates.

    Arguments that are left out are as in the enclosing block.

    Args:
        strict_mode: "strict", the default, refuses an operand that has no type on an axis in
            play. "permissive" counts the op as unverified.
        local: False also checks which dim each axis shards.
        on_error: "raise", the default, "warn" or "collect". If it is given, `with` gives an
            object that has the block's `diagnostics`, `errors` and `summary`.
        backward: False leaves backward unchecked, and gradients unknown.
        audit: on real ranks, also compare values and match collectives across them.
        profile: a file from `spmd-types run --record`, or its parsed JSON, which gives types to
            what has no annotation. `strict_mode` is then "permissive" by default.
    """
    if callable(strict_mode):
        return Checking()(strict_mode)

    def observers() -> list[Observer]:
        # Loaded on demand: the audit needs the launcher's dependencies.
        found = []
        if audit:
            found.append(importlib.import_module("spmd_types._ranks.audit").observer_for(audit))
        if profile is not None:
            found.append(importlib.import_module("spmd_types._profiles").applier_for(profile))
        return found

    if profile is not None and strict_mode is None:
        strict_mode = "permissive"
    return Checking(strict_mode, local, on_error=on_error, backward=backward, observers=observers)
