"""Keeps this package's and PyTorch's frames out of the tracebacks of type errors."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import ParamSpec, TypeVar

from .._core.diagnostics.errors import SpmdTypeError
from .._core.diagnostics.locations import is_library

_VARIABLE = "SPMD_TYPES_TRACEBACK_FILTERING"
_MODES = ("auto", "off", "tracebackhide", "quiet_remove_frames", "remove_frames")
_NOTE = f"Frames inside spmd_types and PyTorch are hidden; set {_VARIABLE}=off to see them."

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class UnfilteredTraceback(Exception):
    """Holds the whole traceback of the type error that follows."""


def _valid(mode: str, what: str) -> str:
    if mode not in _MODES:
        raise ValueError(f"{what} must be one of {', '.join(_MODES)}; got {mode!r}")
    return mode


class _Filtering:
    mode = os.environ.get(_VARIABLE) or "auto"


@contextlib.contextmanager
def traceback_filtering(mode: str = "auto") -> Iterator[None]:
    """Choose, for all threads, how library frames are hidden from a `SpmdTypeError`."""
    before, _Filtering.mode = _Filtering.mode, _valid(mode, "mode")
    try:
        yield
    finally:
        _Filtering.mode = before


def filter_traceback(error: SpmdTypeError) -> None:
    """Filter the frames gathered so far. Outer boundaries call this again for theirs."""
    # The first boundary decides, since the mode may have been restored before the last.
    first = "_filtering" not in vars(error)
    mode = vars(error).setdefault("_filtering", _Filtering.mode)
    if mode not in _MODES or mode == "auto":
        interactive = "pytest" in sys.modules or "IPython" in sys.modules
        mode = "tracebackhide" if interactive else "quiet_remove_frames"
    if mode == "off":
        return
    entries = list(_entries(error.__traceback__))
    if mode == "tracebackhide":
        for entry in entries:
            if is_library(entry.tb_frame):
                entry.tb_frame.f_locals["__tracebackhide__"] = True
        return
    if first:
        error.context = f"{error.context}\n\n{_NOTE}" if error.context else _NOTE
        if mode == "remove_frames":
            whole = None
            for entry in reversed(entries):
                whole = TracebackType(whole, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
            error.__cause__ = UnfilteredTraceback(error.args[0]).with_traceback(whole)
    # Relinked in place, because the interpreter may hold on to the first entry.
    kept = None
    for entry in reversed(entries):
        entry.tb_next = kept
        kept = kept if is_library(entry.tb_frame) else entry
    error.__traceback__ = kept


def _entries(entry: TracebackType | None) -> Iterator[TracebackType]:
    while entry is not None:
        yield entry
        entry = entry.tb_next


def api_boundary(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Filter the traceback of any type error that leaves `function`."""

    @functools.wraps(function)
    def filtered(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        try:
            return function(*args, **kwargs)
        except SpmdTypeError as error:
            filter_traceback(error)
            raise

    return filtered
