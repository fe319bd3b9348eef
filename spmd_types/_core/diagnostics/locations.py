"""Places in the user's program."""

from __future__ import annotations

import itertools
import linecache
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import ClassVar

_MOST_DECORATOR_LINES = 16
_WRAPPERS = ("contextlib", "copy", "functools", "runpy", "typing_extensions", "warnings")
_LIBRARIES = frozenset({"spmd_types", "torch", "triton", *_WRAPPERS})
INTERCEPTORS = frozenset({"__torch_function__", "__torch_dispatch__"})


@dataclass(frozen=True)
class Location:
    """A span of one line. Lines and columns count from 1, and `end_column` is past the end."""

    file: str
    line: int
    column: int | None = None
    end_column: int | None = None
    cell: int | None = None
    """In a notebook, the cell in which `line` counts."""
    text: str | None = field(default=None, compare=False, repr=False)
    """The line itself, where it is not to be read from `file`."""

    def __str__(self) -> str:
        cell = f":cell {self.cell}" if self.cell else ""
        return f"{short_path(self.file)}{cell}:{self.line}"


def short_path(file: str) -> str:
    """`file` relative to the working directory or to the `sys.path` entry that holds it."""
    roots = (os.path.join(os.path.abspath(root), "") for root in (".", *sys.path))
    inside = [file[len(root) :] for root in roots if file.startswith(root)]
    return min(inside, key=len, default=file)


class _LibraryModules(dict[object, bool]):
    def __missing__(self, module: object) -> bool:
        return self.setdefault(module, str(module).partition(".")[0] in _LIBRARIES)


_library_modules = _LibraryModules()


def is_library(frame: FrameType) -> bool:
    return _library_modules[frame.f_globals.get("__name__")]


class Backward:
    """On a GPU it runs on one of autograd's threads, whose stack lacks the program's frames."""

    waiting_frame: ClassVar[Callable[[], FrameType | None]] = lambda: None
    """The frame of another thread that has started this thread's pass. The runtime fills it in."""


def user_frame(skipped: int = 0) -> FrameType | None:
    """The innermost frame that is not this package's, PyTorch's, or a mode's passing a call on."""
    frame: FrameType | None = sys._getframe(1 + skipped)
    has_crossed = False
    while frame is not None and (
        _library_modules[frame.f_globals.get("__name__")] or frame.f_code.co_name in INTERCEPTORS
    ):
        frame = frame.f_back
        if frame is None and not has_crossed:
            frame, has_crossed = Backward.waiting_frame(), True
    return frame


class Site:
    """A call in the user's program. Cheap to take: the line is worked out only when asked for."""

    __slots__ = ("code", "offset")

    def __init__(self, code: CodeType, offset: int = -1) -> None:
        self.code, self.offset = code, offset

    @staticmethod
    def here(skipped: int = 0) -> Site | None:
        """`skipped` frames are known to be ours. Looking at a frame has a cost."""
        frame = user_frame(1 + skipped)
        return None if frame is None else Site(frame.f_code, frame.f_lasti)

    def location(self) -> Location:
        file = self.code.co_filename
        if self.offset >= 0 and sys.version_info >= (3, 11):
            positions = itertools.islice(self.code.co_positions(), self.offset // 2, None)
            line, end_line, start, end = next(positions, (None,) * 4)
            if line is not None and start is not None and end is not None:
                start, end = (_characters_before(file, line, at) for at in (start, end))
                return Location(file, line, start + 1, end + 1 if end_line == line else None)
        lines = (line for start, end, line in self.code.co_lines() if start <= self.offset < end)
        return Location(file, next(lines, None) or self._line_of_def())

    def _line_of_def(self) -> int:
        """The code's own first line is that of its first decorator."""
        first = self.code.co_firstlineno
        for line in range(first, first + _MOST_DECORATOR_LINES):
            if not linecache.getline(self.code.co_filename, line).lstrip().startswith(("@", "#")):
                return line
        return first


def _characters_before(file: str, line: int, offset: int) -> int:
    """Python counts columns in bytes."""
    text = linecache.getline(file, line)
    return offset if text.isascii() else len(text.encode()[:offset].decode(errors="ignore"))


def user_location() -> Location | None:
    site = Site.here()
    return None if site is None else site.location()
