"""Turning the checker on."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, overload

import spmd_types  # For `Audit`, which it loads only when asked.

from ._checker.context import Checking, SpmdTypeMode, StrictMode
from ._checker.events import Observer
from ._checker.schedule.schedule import Timetable
from ._core.diagnostics.findings import Findings
from ._runtime.control import is_type_checking, local_map, no_typecheck
from ._runtime.scope import OnError

__all__ = ["SpmdTypeMode", "is_type_checking", "local_map", "no_typecheck", "typecheck"]

_F = TypeVar("_F", bound=Callable[..., Any])


@overload
def typecheck(
    strict_mode: StrictMode | None = None,
    local: bool | None = None,
    *,
    on_error: None = None,
    backward: bool | None = None,
    audit: bool | spmd_types.Audit | None = None,
    profile: str | os.PathLike[str] | Mapping[str, object] | None = None,
    report: str | os.PathLike[str] | None = None,
    hardware: Mapping[str, float] | None = None,
    steps: int | None = None,
    every: int | None = None,
) -> Checking[None]: ...
@overload
def typecheck(
    strict_mode: StrictMode | None = None,
    local: bool | None = None,
    *,
    on_error: OnError,
    backward: bool | None = None,
    audit: bool | spmd_types.Audit | None = None,
    profile: str | os.PathLike[str] | Mapping[str, object] | None = None,
    report: str | os.PathLike[str] | None = None,
    hardware: Mapping[str, float] | None = None,
    steps: int | None = None,
    every: int | None = None,
) -> Checking[Findings]: ...
@overload
def typecheck(function: _F, /) -> _F: ...
def typecheck(
    strict_mode: StrictMode | Callable[..., object] | None = None,
    local: bool | None = None,
    *,
    on_error: OnError | None = None,
    backward: bool | None = None,
    audit: bool | spmd_types.Audit | None = None,
    profile: str | os.PathLike[str] | Mapping[str, object] | None = None,
    report: str | os.PathLike[str] | None = None,
    hardware: Mapping[str, float] | None = None,
    steps: int | None = None,
    every: int | None = None,
) -> object:
    """Check a block or a function: its forward, its backward and its updates.

    Arguments that are left out are as in the enclosing block.

    A step may span several blocks. A parameter's verdict belongs to the block that updates it, and
    `summary.parameters.warning()` gives the warning that a command would print. A gradient that is
    reduced between two blocks has no known type in the second.

    Parts of autograd are patched while any thread is checking, which slows other threads a little.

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
        report: a folder, to which a page, a trace and a memory snapshot go when the block ends.
        hardware: figures from which the report estimates its times, such as {"tflops": 400}.
        steps: check only this many steps at the start, and then leave the program alone.
        every: come back for each step whose number is a multiple of this. `steps` is then 1 by
            default. Of nested blocks, the outermost decides on both.
    """
    for name, count in (("steps", steps), ("every", every)):
        if count is not None and (type(count) is not int or count < 1):
            raise ValueError(f"`{name}` must be a positive number of steps, got {count!r}")
    if hardware is not None and report is None:
        raise TypeError("`hardware` is for a report; pass report=DIR too")
    if callable(strict_mode):
        return Checking()(strict_mode)

    def observers() -> list[Observer]:
        # Loaded on demand: the audit needs the launcher's dependencies.
        found = []
        if audit:
            importlib.import_module("spmd_types._launch.systems").require_fork("the audit")
            found.append(importlib.import_module("spmd_types._audit").observer_for(audit))
        if profile is not None:
            found.append(importlib.import_module("spmd_types._profiles").applier_for(profile))
        if report is not None:
            block = importlib.import_module("spmd_types._report.block")
            found.append(block.BlockReport(report, hardware))
        return found

    if profile is not None and strict_mode is None:
        strict_mode = "permissive"
    return Checking(
        strict_mode,
        local,
        on_error=on_error,
        backward=backward,
        observers=observers,
        timetable=Timetable(steps, every) if steps or every else None,
    )
