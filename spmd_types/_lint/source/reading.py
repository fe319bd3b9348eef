"""Reading scripts and notebooks as people save them."""

from __future__ import annotations

import ast
import bisect
import codecs
import functools
import io
import itertools
import json
import re
import tokenize
import warnings
from dataclasses import dataclass
from typing import Any, Final

from ..._core.diagnostics.locations import Location

LARGEST_SOURCE: Final = 8 << 20
LARGEST_NOTEBOOK: Final = 256 << 20
"""Most of a notebook is its outputs."""
MOST_TOKENS: Final = 500_000
"""Python's parser takes up to a kilobyte for each."""

_TOKEN: Final = re.compile(r"\w+|\S")
_MAGIC: Final = re.compile(r"(\s*)(?:([\w.]+(?:\s*,\s*[\w.]+)*\s*=\s*)?[%!]|\?|[\w.*]+\?\??\s*$)")
_BARE_MAGIC: Final = re.compile(r"(pip|conda|cd|ls|pwd|cat|env|matplotlib|load_ext) +[\w./~-]")
_PYTHON_CELL_MAGICS: Final = ("time", "timeit", "capture", "prun", "px", "python", "python3")


class Unreadable(Exception):
    """A file is not Python that we can analyse."""

    def __init__(self, reason: str, location: Location) -> None:
        super().__init__(reason)
        self.location = location


@dataclass(frozen=True)
class Source:
    """Python text whose lines end in `\\n`. For a notebook, its code cells one after another."""

    file: str
    text: str
    cells: tuple[tuple[int, int], ...] = ()
    """For each code cell, its first line in `text` and its number in the notebook."""

    @functools.cached_property
    def lines(self) -> list[str]:
        return self.text.split("\n")

    def has_too_many_tokens(self) -> bool:
        """The words of strings and comments count too, which spares a real tokenizer's time."""
        return _has_too_many_tokens(self.text)

    def location(self, line: int, column: int | None = None, end: int | None = None) -> Location:
        text = self.lines[line - 1] if line <= len(self.lines) else ""
        if not self.cells:
            return Location(self.file, line, column, end, text=text)
        first, cell = self.cells[bisect.bisect_right(self.cells, line, key=lambda c: c[0]) - 1]
        return Location(self.file, line - first + 1, column, end, cell, text or " ")

    def span(self, node: ast.expr | ast.stmt) -> Location:
        """Where `node` is. `ast` counts columns in bytes, and editors in characters."""
        line = self.lines[node.lineno - 1]
        start, end = node.col_offset, node.end_col_offset or 0
        if not line.isascii():
            encoded = line.encode()
            start, end = (len(encoded[:at].decode(errors="ignore")) for at in (start, end))
        on_one_line = node.end_lineno == node.lineno
        return self.location(node.lineno, start + 1, end + 1 if on_one_line else None)

    def is_shown(self, statement: ast.stmt) -> bool:
        """Whether it ends a notebook's cell, which then displays its value."""
        if not self.cells or statement.col_offset:
            return False
        after = statement.end_lineno or statement.lineno
        end = next((first - 1 for first, _ in self.cells if first > after), len(self.lines))
        return all(line.lstrip()[:1] in ("", "#") for line in self.lines[after:end])

    def without_broken_cells(self) -> tuple[Source, list[Unreadable]]:
        """A notebook's cells run one by one, so a broken one does not stop the others."""
        lines, errors = list(self.lines), []
        ends = [first for first, _ in self.cells[1:]] + [len(lines) + 1]
        for (first, number), end in zip(self.cells, ends, strict=False):
            try:
                Source(self.file, "\n".join(lines[first - 1 : end - 1]), ((1, number),)).parse()
            except Unreadable as error:
                errors.append(error)
                lines[first - 1 : end - 1] = [""] * (end - first)
        return (Source(self.file, "\n".join(lines), self.cells) if errors else self), errors

    def parse(self) -> ast.Module:
        try:
            return _parse(self.text)
        except SyntaxError as error:
            column = max(error.offset or 1, 1)
            where = self.location(max(error.lineno or 1, 1), column, column + 1)
            raise Unreadable(f"syntax error: {error.msg}", where) from None
        except ValueError as error:
            raise Unreadable(str(error), self.location(1)) from None
        except (RecursionError, MemoryError):
            raise Unreadable("it is nested too deeply for Python", self.location(1)) from None


def _has_too_many_tokens(text: str) -> bool:
    beyond = itertools.islice(_TOKEN.finditer(text), MOST_TOKENS, None)
    return len(text) > MOST_TOKENS and next(beyond, None) is not None


def _parse(text: str) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(text)


def read_source(file: str) -> Source:
    is_notebook = file.lower().endswith(".ipynb")
    limit = LARGEST_NOTEBOOK if is_notebook else LARGEST_SOURCE
    whole_file = Location(file, 1, text=" ")
    try:
        with open(file, "rb") as stream:
            data = stream.read(limit + 1)
        if len(data) > limit:
            raise ValueError(f"it is larger than {limit >> 20} MiB")
        return _notebook(file, data) if is_notebook else Source(file, _decode(data))
    except OSError as error:
        raise Unreadable(error.strerror or str(error), whole_file) from None
    except json.JSONDecodeError as error:
        raise Unreadable(f"it is not a notebook, which is JSON: {error}", whole_file) from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        reason = f"it is not valid {error.encoding}; save it as UTF-8"
        raise Unreadable(reason, Location(file, line, text=" ")) from None
    except (ValueError, SyntaxError, LookupError) as error:
        raise Unreadable(str(error), whole_file) from None
    except RecursionError:
        raise Unreadable("it is nested too deeply", whole_file) from None


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise ValueError("it is UTF-16, which Python cannot run; save it as UTF-8")
    data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    try:
        encoding, _ = tokenize.detect_encoding(io.BytesIO(data).readline)
    except SyntaxError:
        data.decode()  # If the bytes are the cause, this says where.
        raise
    return data.decode(encoding)


def _notebook(file: str, data: bytes) -> Source:
    notebook = json.loads(data)
    cells = _field(notebook, "cells")
    if not isinstance(cells, list):
        raise ValueError("it has no list of cells; notebooks must be of format 4")
    metadata = _field(notebook, "metadata")
    language = _field(metadata, "language_info", "name") or _field(
        metadata, "kernelspec", "language"
    )
    if language and "python" not in str(language).lower():
        return Source(file, "")
    lines: list[str] = []
    starts = []
    size = 0
    for number, cell in enumerate(cells, 1):
        kind = _field(cell, "cell_type")
        if kind in ("markdown", "raw"):
            continue
        if kind != "code":
            raise ValueError(f"cell {number} has the type {kind!r:.40}, not code, markdown or raw")
        parts = cell.get("source", "")
        if not isinstance(parts, (str, list)) or not all(isinstance(part, str) for part in parts):
            raise ValueError(f"the source of cell {number} is not text")
        text = "".join(parts).replace("\r\n", "\n").replace("\r", "\n")
        size += len(text)
        if size > LARGEST_SOURCE:
            raise ValueError(f"its code is larger than {LARGEST_SOURCE >> 20} MiB")
        starts.append((len(lines) + 1, number))
        # Finding the magics would parse it.
        lines += text.split("\n") if _has_too_many_tokens(text) else _without_magics(text)
    return Source(file, "\n".join(lines), tuple(starts))


def _field(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _without_magics(text: str) -> list[str]:
    """A cell's lines, with IPython's own syntax replaced by Python that does nothing known."""
    lines = text.split("\n")
    first = next((at for at, line in enumerate(lines) if line.strip()), 0)
    indent = lines[first][: len(lines[first]) - len(lines[first].lstrip())]
    lines = [line.removeprefix(indent) for line in lines]
    if lines[first].startswith("%%"):
        name = lines[first][2:].partition(" ")[0]
        writes_script = name == "writefile" and lines[first].rstrip().endswith(".py")
        if name not in _PYTHON_CELL_MAGICS and not writes_script:
            return [""]
        lines[first] = ""
    # A line that starts with % or ! may also continue an expression or a string.
    elif _is_python(lines):
        return lines
    continued, since = False, 0
    for at, line in enumerate(lines):
        if continued:
            lines[at] = ""
        elif _BARE_MAGIC.match(line) and not _is_python([line]):
            lines[at] = "..."
        elif (magic := _MAGIC.match(line)) and _is_between_statements(lines[since:at]):
            lines[at] = f"{magic[1]}{magic[2] or ''}..."
        else:
            continue
        continued, since = line.endswith("\\"), at + 1
    return lines


def _is_python(lines: list[str]) -> bool:
    try:
        _parse("\n".join(lines))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    return True


def _is_between_statements(before: list[str]) -> bool:
    text = "".join(f"{line.lstrip()}\n" for line in before)
    try:
        for _ in tokenize.generate_tokens(io.StringIO(text).readline):
            pass
    except (tokenize.TokenError, SyntaxError):
        return False
    return True
