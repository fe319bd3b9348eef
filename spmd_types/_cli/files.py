"""Which files a command looks at. Patterns are written as in .gitignore."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Final

from .config import Config
from .usage import UsageError, require

_SUFFIXES: Final = (".py", ".ipynb")
_NEVER_SOURCE: Final = frozenset({".git", ".hg", ".ipynb_checkpoints", "node_modules"})
_ENVIRONMENT_MARKS: Final = ("pyvenv.cfg", "conda-meta")


class Patterns:
    """Patterns that are relative to one folder."""

    def __init__(self, root: Path, lines: Sequence[str], origin: str) -> None:
        self._prefix = os.path.join(root, "")
        pathspec = require("pathspec", f"reading {origin}")
        try:
            self._spec = pathspec.GitIgnoreSpec.from_lines(lines)
        except ValueError as error:
            raise UsageError(f"{origin}: {error}") from None

    def verdict(self, path: str | Path, *, is_folder: bool = False) -> bool | None:
        """True if `path` matches, False if a `!` pattern takes it back, None if none speaks."""
        full = os.path.abspath(path)
        if not full.startswith(self._prefix):
            return None
        relative = full[len(self._prefix) :] + ("/" if is_folder else "")
        verdict: bool | None = self._spec.check_file(relative).include
        return verdict


def find_sources(paths: Iterable[str], config: Config) -> list[str]:
    """The files named, and those under the folders named that git would not ignore."""
    excluded = [Patterns(config.root, config.exclude, "`exclude`")] if config.exclude else []
    found: dict[str, str] = {}
    for path in paths:
        if os.path.isdir(path):
            files: Iterable[str] = _walk(path, excluded)
        elif not os.path.exists(path):
            raise UsageError(f"no such file or folder: {path}")
        else:
            # `exclude` holds here too, since pre-commit names every file.
            files = () if _matches(excluded, path) else (path,)
        for file in files:
            found.setdefault(os.path.realpath(file), os.path.normpath(file))
    return list(found.values())


def _walk(top: str, excluded: list[Patterns]) -> Iterator[str]:
    pending = [(top, _inherited(Path(os.path.abspath(top))))]
    while pending:
        folder, ignored = pending.pop()
        ignored = ignored + _ignore_file(Path(os.path.abspath(folder)), ".gitignore")
        try:
            with os.scandir(folder) as listing:
                entries = sorted(listing, key=lambda entry: entry.name)
        except OSError as error:
            raise UsageError(f"cannot list {folder}: {error.strerror}") from None
        folders = []
        for entry in entries:
            is_folder = entry.is_dir(follow_symlinks=False)
            if not (_may_hold_source(entry) if is_folder else _is_source(entry)):
                continue
            if any(_matches(rules, entry.path, is_folder) for rules in (excluded, ignored)):
                continue
            if is_folder:
                folders.append((entry.path, ignored))
            else:
                yield entry.path
        pending += reversed(folders)


def _is_source(entry: os.DirEntry[str]) -> bool:
    return entry.name.endswith(_SUFFIXES) and os.path.isfile(entry)


def _may_hold_source(entry: os.DirEntry[str]) -> bool:
    marks = (os.path.join(entry, mark) for mark in _ENVIRONMENT_MARKS)
    return entry.name not in _NEVER_SOURCE and not any(map(os.path.exists, marks))


def _matches(outermost_first: list[Patterns], path: str, is_folder: bool = False) -> bool:
    verdicts = (rules.verdict(path, is_folder=is_folder) for rules in reversed(outermost_first))
    return next((verdict for verdict in verdicts if verdict is not None), False)


def _inherited(folder: Path) -> list[Patterns]:
    """The ignore files above `folder` in its repository, unless they ignore it as a whole."""
    chain = (folder, *folder.parents)
    top = next((at for at, each in enumerate(chain) if os.path.exists(each / ".git")), None)
    if top is None:
        return []
    rules = _ignore_file(chain[top], ".git/info/exclude")
    for parent in reversed(chain[1 : top + 1]):
        rules += _ignore_file(parent, ".gitignore")
    return [] if _matches(rules, str(folder), is_folder=True) else rules


def _ignore_file(folder: Path, name: str) -> list[Patterns]:
    path = folder / name
    if not os.path.isfile(path):
        return []
    try:
        lines = path.read_text("utf-8-sig", "surrogateescape").splitlines()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    # git passes over a pattern that it cannot read.
    return [Patterns(folder, [line for line in lines if _is_pattern(line, path)], str(path))]


def _is_pattern(line: str, file: Path) -> bool:
    try:
        require("pathspec", f"reading {file}").GitIgnoreSpec.from_lines([line])
    except ValueError:
        return False
    return True
