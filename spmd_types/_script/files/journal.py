"""The list of changes that an overlay has taken. It outlives a rank that is killed."""

from __future__ import annotations

import contextlib
import enum
import json
import os
import posix
from pathlib import Path
from typing import NamedTuple


class Action(str, enum.Enum):
    WRITE = "write"
    """`detail` is a second name for the file, which keeps it for later replays."""
    MAKE_FOLDER = "make folder"
    REMOVE = "remove"
    RENAME = "rename"
    """`detail` is the old path."""
    LINK = "link"
    SYMLINK = "symlink"
    MEET = "meet"
    """No change: the rank makes the collective that `path` names, on the group `detail`."""


class Change(NamedTuple):
    action: Action
    path: str
    detail: str = ""


def append(folder: str, change: Change) -> None:
    descriptor = posix.open(f"{folder}/journal", os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    try:
        posix.write(descriptor, f"{json.dumps(change)}\n".encode())
    finally:
        posix.close(descriptor)


def read(folder: str) -> list[Change]:
    lines: list[str] = []
    with contextlib.suppress(FileNotFoundError):
        lines = Path(folder, "journal").read_text().split("\n")[:-1]
    return [Change(Action(action), *rest) for action, *rest in map(json.loads, lines)]


def changed_paths(folder: str) -> tuple[str, ...]:
    """Without what the script both made and removed, or what lies in another of them."""
    paths: set[str] = set()
    for action, path, detail in read(folder):
        if action in (Action.REMOVE, Action.RENAME):
            gone = path if action is Action.REMOVE else detail
            (paths.add if os.path.lexists(gone) else paths.discard)(gone)
            if action is Action.RENAME:
                paths = {each for each in paths if not each.startswith(f"{gone}/")}
        if action not in (Action.REMOVE, Action.MEET):
            paths.add(path)
    paths = {path for path in paths if not path.startswith(f"{folder}/")}  # Temporary files.
    return tuple(path for path in sorted(paths) if paths.isdisjoint(map(str, Path(path).parents)))
