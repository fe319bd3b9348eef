"""Finding what a path means under an overlay.

The overlay is a tree that mirrors the paths that have changed. All of its state is on disk, so
ranks and their workers share it. Besides the script's own files and links, the tree holds marks,
which are symbolic links:

- one to `GONE` hides the real file of that name;
- one to `MOVED` and a real path stands for that file or folder, so a rename copies nothing;
- `BASE`, in a folder, names the real folder whose entries show through.

This package calls `posix` directly, since `os` is what gets patched.
"""

from __future__ import annotations

import contextlib
import errno
import os
import posix
import stat
from typing import Final, NamedTuple

GONE: Final = "/.spmd-types/gone"
MOVED: Final = "/.spmd-types/moved"
BASE: Final = ".spmd-types-base"

_MOST_LINKS: Final = 40
# Their links, such as /dev/stdout, mean something only to the kernel.
_KERNELS: Final = ("/proc/", "/sys/", "/dev/")
_SHARED_MEMORY: Final = "/dev/shm/"


class Place(NamedTuple):
    path: str
    """As the script sees it: absolute, and with no links among its folders. The root is ""."""
    real: str | None
    """What to read in its stead. None if there is no such file."""
    mode: int
    below: str | None
    """The real path that shows here unless the overlay has an entry."""
    is_held: bool = False
    """Whether the overlay has an entry: a file, a folder or a mark."""
    base: str | None = None
    """For a folder, the real one whose entries show through."""

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def is_untouched(self) -> bool:
        return not self.is_held and self.below == self.path


def os_error(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)


def mode_of(path: str | None) -> int:
    """0 if there is no such file."""
    try:
        return 0 if path is None else posix.lstat(path or "/").st_mode
    except (FileNotFoundError, NotADirectoryError):
        return 0


def is_kernels(path: str) -> bool:
    return path.startswith(_KERNELS) and not f"{path}/".startswith(_SHARED_MEMORY)


class Places:
    def __init__(self, tree: str) -> None:
        self.tree = tree
        self._root = Place("", "/", stat.S_IFDIR, "", True, "")

    def find(self, path: str, *, follow: bool = True) -> Place:
        """`path` is absolute. Only its last part may be missing."""
        trail, links = [self._root], 0
        names = _names(path)
        while names:
            name, folder = names.pop(), trail[-1]
            if not folder.is_folder:
                raise os_error(errno.ENOTDIR if folder.mode else errno.ENOENT, path)
            if name == "..":
                trail = trail[:-1] or trail
            elif is_kernels(f"{folder.path}/{name}"):
                whole = "/".join([folder.path, name, *reversed(names)])
                return Place(whole, whole, stat.S_IFCHR, whole)
            elif name != ".":
                place = self.inside(folder, name)
                if stat.S_ISLNK(place.mode) and (follow or names):
                    if (links := links + 1) > _MOST_LINKS:
                        raise os_error(errno.ELOOP, path)
                    target = posix.readlink(place.real or "")
                    names += _names(target)
                    trail = trail[:1] if target.startswith("/") else trail
                else:
                    trail.append(place)
        if path.endswith("/") and stat.S_ISREG(trail[-1].mode):
            raise os_error(errno.ENOTDIR, path)
        return trail[-1]

    def inside(self, folder: Place, name: str) -> Place:
        path = f"{folder.path}/{name}"
        below = None if folder.base is None else f"{folder.base}/{name}"
        held = self.tree + path
        mode = mode_of(held) if folder.is_held else 0
        if not mode:
            return _standing_for(below, path, below, is_held=False)
        if stat.S_ISLNK(mode):
            target = _target(held) or GONE
            if target == GONE:
                return Place(path, None, 0, below, True)
            if target.startswith(MOVED):
                return _standing_for(target.removeprefix(MOVED), path, below, is_held=True)
        if not stat.S_ISDIR(mode):
            return Place(path, held, mode, below, True)
        base = _target(f"{held}/{BASE}")
        # A real folder keeps its identity, which `shutil.rmtree` checks.
        return Place(path, base if stat.S_ISDIR(mode_of(base)) else held, mode, below, True, base)

    def names_in(self, folder: Place) -> list[str]:
        if not folder.is_folder:
            raise os_error(errno.ENOTDIR if folder.mode else errno.ENOENT, folder.path)
        held = self.tree + folder.path
        names: dict[str, bool] = {}
        if folder.real != held:
            names = dict.fromkeys(posix.listdir(folder.real), True)
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            for name in posix.listdir(held) if folder.is_held else ():
                names[name] = name != BASE and bool(self.inside(folder, name).mode)
        return [name for name, is_there in names.items() if is_there]


def _names(path: str) -> list[str]:
    return [name for name in reversed(path.split("/")) if name]


def _target(link: str) -> str | None:
    try:
        return posix.readlink(link)
    except OSError:  # Another rank may just have replaced it.
        return None


def _standing_for(real: str | None, path: str, below: str | None, *, is_held: bool) -> Place:
    mode = mode_of(real)
    return Place(path, real if mode else None, mode, below, is_held, real if mode else None)
