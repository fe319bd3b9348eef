"""The functions of `os` that take a path, as they act on an overlay.

Each takes the original first. `open`, `pathlib`, `shutil`, `glob` and the rest are built on them.
"""

from __future__ import annotations

import errno
import os
import posix
import stat
from collections.abc import Callable
from typing import Any, Final

from ..._torch.patching import Original
from .listing import Entries, Entry
from .overlay import Overlay
from .places import Place, is_kernels, mode_of, os_error

_WRITES: Final = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


class Calls:
    def __init__(self, overlay: Overlay) -> None:
        self._overlay = overlay
        self._directory: str | None = None
        """The working directory as the script sees it, if the real one is another."""
        self._opened_folders: dict[tuple[int, int], str] = {}

    def by_name(self) -> dict[str, Callable[..., Any]]:
        return {
            **dict.fromkeys(("stat", "statvfs", "pathconf", "getxattr", "listxattr"), self.look),
            **dict.fromkeys(("lstat", "readlink"), self.look_at_link),
            **dict.fromkeys(("chmod", "chown", "utime", "setxattr", "removexattr"), self.change),
            **dict.fromkeys(("lchmod", "lchown"), self.change_link),
            **dict.fromkeys(("remove", "unlink"), self.unlink),
            **dict.fromkeys(("rename", "replace"), self.rename),
            **dict.fromkeys(("getcwd", "getcwdb"), self.getcwd),
            **dict.fromkeys(("chdir", "fchdir"), self.chdir),
            **dict.fromkeys(("mkfifo", "mknod"), self.make_special),
            "truncate": self.change,
            "access": self.access,
            "open": self.open,
            "listdir": self.listdir,
            "scandir": self.scandir,
            "mkdir": self.mkdir,
            "rmdir": self.rmdir,
            "link": self.link,
            "symlink": self.symlink,
        }

    def whole(self, path: Any, dir_fd: int | None = None) -> str:
        """The absolute path. `path` may be the descriptor of a folder."""
        if isinstance(path, int):
            return self._folder_at(path)
        text = os.fsdecode(path)
        if not text:
            raise os_error(errno.ENOENT, text)
        if text.startswith("/"):
            return text
        folder = (self._directory or posix.getcwd()) if dir_fd is None else self._folder_at(dir_fd)
        return f"{folder}/{text}"

    def readable(self, path: Any, dir_fd: int | None = None, *, follow: bool = True) -> Any:
        """What to give a function that only reads `path`."""
        if isinstance(path, int) or not self._overlay.has_changes():
            return path
        return _like(path, _real(self._overlay.find(self.whole(path, dir_fd), follow=follow)))

    def _folder_at(self, descriptor: int) -> str:
        status = posix.fstat(descriptor)
        known = self._opened_folders.get((status.st_dev, status.st_ino))
        return known or posix.readlink(f"/dev/fd/{descriptor}")

    def look(self, original: Original, path: Any, *args: Any, **kwargs: Any) -> Any:
        follow = kwargs.get("follow_symlinks", True)
        return original(self.readable(path, kwargs.get("dir_fd"), follow=follow), *args, **kwargs)

    def look_at_link(self, original: Original, path: Any, *, dir_fd: int | None = None) -> Any:
        return original(self.readable(path, dir_fd, follow=False), dir_fd=dir_fd)

    def access(self, original: Original, path: Any, *args: Any, **kwargs: Any) -> bool:
        try:
            return bool(self.look(original, path, *args, **kwargs))
        except OSError:
            return False

    def change(self, original: Original, path: Any, *args: Any, **kwargs: Any) -> Any:
        return self._change(original, path, args, kwargs, kwargs.get("follow_symlinks", True))

    def change_link(self, original: Original, path: Any, *args: Any, **kwargs: Any) -> Any:
        return self._change(original, path, args, kwargs, follow=False)

    def _change(self, original: Original, path: Any, args: Any, kwargs: Any, follow: bool) -> Any:
        if isinstance(path, int):
            return original(path, *args, **kwargs)
        with self._overlay.changing(self.whole(path, kwargs.get("dir_fd")), follow=follow) as real:
            return original(real, *args, **kwargs)

    def open(
        self, original: Original, path: Any, flags: int, mode: int = 0o777, *, dir_fd: Any = None
    ) -> Any:
        if flags & _WRITES:
            with self._overlay.writing(self.whole(path, dir_fd), flags) as real:
                if not stat.S_ISFIFO(mode_of(real)):
                    return original(real, flags, mode)
            return original(real, flags, mode)  # It waits for a reader, so not under the lock.
        follow = not flags & os.O_NOFOLLOW
        descriptor = original(self.readable(path, dir_fd, follow=follow), flags, dir_fd=dir_fd)
        status = posix.fstat(descriptor)
        if stat.S_ISDIR(status.st_mode):
            folder = self._overlay.find(self.whole(path, dir_fd)).path or "/"
            self._opened_folders[status.st_dev, status.st_ino] = folder
        return descriptor

    def make_special(self, original: Original, path: Any, *args: Any, **kwargs: Any) -> Any:
        whole = self.whole(path, kwargs.get("dir_fd"))
        with self._overlay.writing(whole, os.O_CREAT | os.O_EXCL) as real:
            return original(real, *args, **kwargs)

    def _changed_folder(self, path: Any) -> Place | None:
        if not self._overlay.has_changes():
            return None
        place = self._overlay.find(self.whole("." if path is None else path))
        return None if is_kernels(place.path) else place

    def listdir(self, original: Original, path: Any = None) -> Any:
        place = self._changed_folder(path)
        if place is None:
            return original(path)
        return [_like(path, name) for name in self._overlay.names_in(place)]

    def scandir(self, original: Original, path: Any = None) -> Any:
        place = self._changed_folder(path)
        if place is None or (place.is_untouched and place.is_folder and self._is_at(path, place)):
            return original(path)
        start = "" if isinstance(path, int) else "." if path is None else os.fspath(path)
        return Entries(
            Entry(own := _like(path, name), os.path.join(start, own), f"{place.path}/{name}")
            for name in self._overlay.names_in(place)
        )

    def _is_at(self, path: Any, place: Place) -> bool:
        """Whether the real `path` leads there too."""
        try:
            return os.path.samestat(posix.stat(path or "."), posix.stat(place.path))
        except OSError:
            return False

    def mkdir(self, _: Original, path: Any, mode: int = 0o777, *, dir_fd: Any = None) -> None:
        self._overlay.make_folder(self.whole(path, dir_fd), mode)

    def unlink(self, _: Original, path: Any, *, dir_fd: int | None = None) -> None:
        self._overlay.remove(self.whole(path, dir_fd), is_folder=False)

    def rmdir(self, _: Original, path: Any, *, dir_fd: int | None = None) -> None:
        self._overlay.remove(self.whole(path, dir_fd), is_folder=True)

    def rename(
        self, _: Original, src: Any, dst: Any, *, src_dir_fd: Any = None, dst_dir_fd: Any = None
    ) -> None:
        self._overlay.rename(self.whole(src, src_dir_fd), self.whole(dst, dst_dir_fd))

    def link(self, _: Original, src: Any, dst: Any, **kwargs: Any) -> None:
        old = self.whole(src, kwargs.get("src_dir_fd"))
        new = self.whole(dst, kwargs.get("dst_dir_fd"))
        self._overlay.link(old, new, follow=kwargs.get("follow_symlinks", False))

    def symlink(
        self, _: Original, src: Any, dst: Any, target_is_directory: bool = False, **kwargs: Any
    ) -> None:
        self._overlay.symlink(os.fsdecode(src), self.whole(dst, kwargs.get("dir_fd")))

    def chdir(self, _: Original, path: Any) -> None:
        place = self._overlay.find(self.whole(path))
        posix.chdir(_real(place))
        self._directory = None if place.real == place.path else place.path

    def getcwd(self, original: Original) -> Any:
        real = original()
        return _like(real, self._directory) if self._directory else real


def _real(place: Place) -> str:
    if place.real is None:
        raise os_error(errno.ENOENT, place.path)
    return place.real


def _like(given: Any, text: str) -> Any:
    """Bytes are answered with bytes."""
    return os.fsencode(text) if isinstance(given, bytes) else text
