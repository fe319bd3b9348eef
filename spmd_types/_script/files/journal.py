"""The list of changes that an overlay has taken. It outlives a rank that is killed."""

from __future__ import annotations

import contextlib
import enum
import json
import os
import posix
from pathlib import Path
from typing import Final, NamedTuple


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


_MEETING: Final = f'["{Action.MEET.value}"'


class Change(NamedTuple):
    action: Action
    path: str
    detail: str = ""


def append(folder: str, change: Change) -> None:
    descriptor = open_to_append(folder)
    try:
        write(descriptor, change)
    finally:
        posix.close(descriptor)


def open_to_append(folder: str) -> int:
    return posix.open(f"{folder}/journal", os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)


def write(descriptor: int, change: Change) -> None:
    posix.write(descriptor, f"{json.dumps(change)}\n".encode())


def read(folder: str, *, with_meetings: bool = True) -> list[Change]:
    lines: list[str] = []
    with contextlib.suppress(FileNotFoundError):
        lines = Path(folder, "journal").read_text().split("\n")[:-1]
    lines = lines if with_meetings else [each for each in lines if not each.startswith(_MEETING)]
    return [Change(Action(action), *rest) for action, *rest in map(json.loads, lines)]


def changed_paths(folder: str) -> tuple[str, ...]:
    """Without what the script both made and removed, or what lies in another of them."""
    paths: set[str] = set()
    for action, path, detail in read(folder, with_meetings=False):
        if action in (Action.REMOVE, Action.RENAME):
            gone = path if action is Action.REMOVE else detail
            (paths.add if os.path.lexists(gone) else paths.discard)(gone)
            if action is Action.RENAME:
                paths = {each for each in paths if not each.startswith(f"{gone}/")}
        if action is not Action.REMOVE:
            paths.add(path)
    paths = {path for path in paths if not path.startswith(f"{folder}/")}  # Temporary files.
    return tuple(path for path in sorted(paths) if paths.isdisjoint(map(str, Path(path).parents)))
