"""Findings as data, and their plain-text form."""

from __future__ import annotations

import linecache
import unicodedata
from dataclasses import dataclass

from .codes import Severity
from .locations import Location

_LONGEST_SOURCE_LINE = 400


@dataclass(frozen=True)
class Diagnostic:
    """One finding: what is wrong, where, why, and what to write instead."""

    code: str
    severity: Severity
    message: str
    location: Location | None = None
    notes: tuple[str, ...] = ()
    help: str | None = None
    axis: str | None = None
    """The mesh axis at fault, if one is."""
    count: int = 1
    """How often the same line gave this finding."""

    def __str__(self) -> str:
        lines = [f"{self.severity}[{self.code}]: {self.message}"]
        gutter = " " * (len(str(self.location.line)) if self.location else 2)
        if self.location:
            lines.append(f"{gutter}--> {self.location}")
            lines += _excerpt(self.location, gutter)
        lines += [f"{gutter} = {note}" for note in self.notes]
        if self.count > 1:
            lines.append(f"{gutter} = seen {self.count} times at this line")
        if self.help:
            lines.append("help: " + self.help.replace("\n", "\n      "))
        return "\n".join(lines)


def _excerpt(location: Location, gutter: str) -> list[str]:
    source = (location.text or linecache.getline(location.file, location.line)).rstrip()
    if not source or len(source) > _LONGEST_SOURCE_LINE:
        return []
    indent = len(source) - len(source.lstrip())
    start = indent if location.column is None else location.column - 1
    end = len(source) if location.end_column is None else location.end_column - 1
    before, marked = source[:start].expandtabs(4), source[start:end]
    return [
        f"{location.line} | {source.expandtabs(4)}",
        f"{gutter} | {' ' * _width(before)}{'^' * max(_width(marked), 1)}",
    ]


def _width(text: str) -> int:
    """In a terminal's cells."""
    shown = [each for each in text if not unicodedata.combining(each)]
    return sum(1 + (unicodedata.east_asian_width(each) in "WF") for each in shown)
