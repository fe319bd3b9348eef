"""`# spmd: ignore[CODE]` comments."""

from __future__ import annotations

import contextlib
import io
import os
import re
import tokenize
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Final, TypeAlias

from .._core.diagnostics.codes import CODES, Code
from .._core.diagnostics.diagnostic import Diagnostic
from .._core.diagnostics.errors import diagnose
from .._core.diagnostics.locations import Location
from .._lint.source.reading import Source, Unreadable, read_source

Judge: TypeAlias = Callable[[str, Sequence[Location]], bool]
"""Whether the command would have found a code, had the fault been in a statement's lines."""

DIRECTIVE: Final = re.compile(r"#\s*spmd\s*:\s*ignore\b(?:\s*\[([^\]#]*)\])?")
_LAYOUT: Final = (tokenize.NL, tokenize.INDENT, tokenize.DEDENT, tokenize.ENDMARKER)


@dataclass
class _Suppression:
    codes: tuple[str, ...]
    comment: Location
    lines: tuple[Location, ...] = ()
    """Those of the statement that the comment is in, or else of the next one."""
    used: set[str] = field(default_factory=set)


class Suppressions:
    """The comments of every file that was asked about, and which of them were used."""

    def __init__(self) -> None:
        self._by_file: dict[str, list[_Suppression]] = {}
        self._by_line: dict[tuple[str, int | None, int], list[_Suppression]] = {}

    def silences(self, found: Diagnostic) -> bool:
        if found.location is None or found.code == Code.UNREADABLE_SOURCE.id:
            return False
        self._in_file(found.location.file)
        here = self._by_line.get(_key(found.location), [])
        matching = [suppression for suppression in here if found.code in suppression.codes]
        for suppression in matching:
            suppression.used.add(found.code)
        return bool(matching)

    def unused(self, files: Iterable[str], could_find: Judge) -> Iterator[Diagnostic]:
        for file in files:
            for suppression in self._in_file(file):
                for message, advice in _complaints(suppression, could_find):
                    yield diagnose(
                        Code.UNUSED_SUPPRESSION, message, help=advice, location=suppression.comment
                    )

    def _in_file(self, file: str) -> list[_Suppression]:
        path = os.path.abspath(file)
        if path not in self._by_file:
            found = self._by_file[path] = []
            with contextlib.suppress(Unreadable, tokenize.TokenError, SyntaxError):
                if os.path.isfile(file):
                    found.extend(_parse(read_source(file)))
            for suppression in found:
                for line in {suppression.comment, *suppression.lines}:
                    self._by_line.setdefault(_key(line), []).append(suppression)
        return self._by_file[path]


def _key(location: Location) -> tuple[str, int | None, int]:
    return os.path.abspath(location.file), location.cell, location.line


def _complaints(suppression: _Suppression, could_find: Judge) -> Iterator[tuple[str, str]]:
    if not suppression.codes:
        yield "this suppression names no code", "write `# spmd: ignore[CODE]`"
    for code in suppression.codes:
        if code not in CODES:
            yield f"there is no code `{code}`", "`spmd-types explain` lists the codes"
        elif code in suppression.used or code == Code.UNUSED_SUPPRESSION.id:
            continue
        elif not suppression.lines or could_find(code, suppression.lines):
            yield f"unused suppression: there is no {code} here", f"remove {code} from the comment"


def _parse(source: Source) -> Iterator[_Suppression]:
    if not DIRECTIVE.search(source.text):
        return
    waiting: list[_Suppression] = []
    first = None
    for token in tokenize.generate_tokens(io.StringIO(source.text).readline):
        line, column = token.start
        if token.type == tokenize.COMMENT:
            for match in DIRECTIVE.finditer(token.string):
                codes = dict.fromkeys((match[1] or "").upper().replace(",", " ").split())
                where = source.location(line, column + match.start() + 1, column + match.end() + 1)
                waiting.append(_Suppression(tuple(codes), where))
        elif token.type == tokenize.NEWLINE and first is not None:
            lines = tuple(map(source.location, range(first, line + 1))) if waiting else ()
            for suppression in waiting:
                suppression.lines = lines
            yield from waiting
            waiting, first = [], None
        elif first is None and token.type not in (*_LAYOUT, tokenize.NEWLINE):
            first = line
    yield from waiting
