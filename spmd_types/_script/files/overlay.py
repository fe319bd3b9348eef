"""Changing files in an overlay. Each method stands for a system call, and fails as that would."""

from __future__ import annotations

import _io
import contextlib
import errno
import fcntl
import os
import posix
import shutil
import stat
import sys
import threading
import uuid
from collections.abc import Iterator
from typing import Final

from . import journal
from .exempt import Exemptions
from .journal import Action, Change
from .places import BASE, GONE, MOVED, Place, Places, mode_of, os_error

LARGE_FILE: Final = 256 << 20


class Overlay(Places):
    """Paths are absolute. Any number of processes may use one `folder`."""

    def __init__(self, folder: str, *, keeps_versions: bool = False) -> None:
        """With `keeps_versions`, the journal has what each write left, even once it is removed."""
        super().__init__(f"{folder}/tree")
        self.folder, self.keeps_versions = folder, keeps_versions
        self._has_changes = self._is_repeating = False
        self._exemptions, self._thread = Exemptions(), threading.local()
        _make_folders(f"{folder}/spare")

    def has_changes(self) -> bool:
        """Until it has, reading costs one more system call."""
        self._has_changes = self._has_changes or posix.access(self.tree, os.F_OK)
        return self._has_changes

    @contextlib.contextmanager
    def writing(self, path: str, flags: int) -> Iterator[str]:
        """Gives the real path to open with these flags."""
        is_new = flags & os.O_CREAT and flags & os.O_EXCL
        with self._locked():
            place = self.find(path, follow=not (is_new or flags & os.O_NOFOLLOW))
            if self._is_exempt(place):
                yield place.path
            elif place.real and (is_new or not stat.S_ISREG(place.mode)):
                yield place.real  # Nothing is stored there, or the call fails.
            elif not (place.mode or flags & os.O_CREAT):
                raise os_error(errno.ENOENT, path)
            else:
                held = self._own_file(place, is_emptied=bool(flags & os.O_TRUNC))
                try:
                    yield held
                finally:
                    if mode_of(held):
                        self._note(Action.WRITE, place.path, self._version_of(held))
                    else:
                        self._vacate(place)

    @contextlib.contextmanager
    def changing(self, path: str, *, follow: bool) -> Iterator[str]:
        """Gives the real path whose owner, mode, times or length may be changed."""
        with self._locked():
            place = self._existing(path, follow=follow)
            if self._is_exempt(place):
                yield place.path
            elif place.is_folder:
                yield self._own_folder(place)
            elif stat.S_ISREG(place.mode):
                with self.writing(place.path, os.O_RDWR) as held:
                    yield held
            elif stat.S_ISLNK(place.mode):
                yield self._mark(place, posix.readlink(place.real or ""))
            else:
                yield place.real or ""

    def make_folder(self, path: str, mode: int = 0o777) -> None:
        with self._locked():
            place = self._vacant(path)
            if self._is_exempt(place):
                return posix.mkdir(place.path, mode)
            # What a child program puts there shows through, unless the script removed that.
            self._new_folder(place, None if place.is_held else place.below, mode)
            self._note(Action.MAKE_FOLDER, place.path)

    def remove(self, path: str, *, is_folder: bool | None = None) -> None:
        with self._locked():
            place = self._existing(path, follow=False)
            is_folder = place.is_folder if is_folder is None else is_folder
            if self._is_exempt(place):
                return (posix.rmdir if is_folder else posix.unlink)(place.path)
            self._require_removable(place, is_folder)
            self._vacate(place)
            self._note(Action.REMOVE, place.path)

    def rename(self, old: str, new: str) -> None:
        with self._locked():
            source, target = self._existing(old, follow=False), self.find(new, follow=False)
            if source.path == target.path:
                return None
            if self._is_exempt(source) and self._is_exempt(target):
                return posix.rename(source.path, target.path)
            if target.path.startswith(f"{source.path}/"):
                raise os_error(errno.EINVAL, old)
            if target.mode:
                self._require_removable(target, source.is_folder)
            if source.is_held:
                self._put(self.tree + source.path, target)
            else:
                self._mark(target, f"{MOVED}{source.real}")
            self._vacate(source)
            self._note(Action.RENAME, target.path, source.path)

    def link(self, old: str, new: str, *, follow: bool = False) -> None:
        with self._locked():
            source, target = self._existing(old, follow=follow), self._vacant(new)
            if source.is_folder:
                raise os_error(errno.EPERM, old)
            if self._is_exempt(source) and self._is_exempt(target):
                return posix.link(source.path, target.path)
            if source.is_held:
                posix.link(self.tree + source.path, spare := self._spare(), follow_symlinks=False)
                self._put(spare, target)
            else:
                self._mark(target, f"{MOVED}{source.real}")
            self._note(Action.LINK, target.path, source.path)

    def symlink(self, text: str, path: str) -> None:
        with self._locked():
            place = self._vacant(path)
            if self._is_exempt(place):
                return posix.symlink(text, place.path)
            self._mark(place, text)
            self._note(Action.SYMLINK, place.path, text)

    def repeat(self, change: Change) -> None:
        """Make a change that another overlay's journal lists. It stays out of this one's."""
        with self._locked():
            self._is_repeating = True
            try:
                self._make(*change)
            finally:
                self._is_repeating = False

    def _make(self, action: Action, path: str, detail: str) -> None:
        if action is Action.WRITE:
            posix.link(detail, spare := self._spare())
            self._put(spare, self.find(path))
        elif action is Action.MAKE_FOLDER:
            self.make_folder(path)
        elif action is Action.REMOVE:
            self.remove(path)
        elif action is not Action.MEET:
            make = {Action.RENAME: self.rename, Action.SYMLINK: self.symlink}.get(action, self.link)
            make(detail, path)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        if getattr(self._thread, "has_lock", False):
            yield
            return
        descriptor = posix.open(f"{self.folder}/lock", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            self._thread.has_lock = True
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # A forked worker may have the descriptor too.
            self._thread.has_lock = False
            posix.close(descriptor)

    def _note(self, action: Action, path: str, detail: str = "") -> None:
        if not self._is_repeating:
            journal.append(self.folder, Change(action, path, detail))

    def _is_exempt(self, place: Place) -> bool:
        is_exempt = self._exemptions.cover(place)
        if is_exempt and place.real is None:  # Its folder may so far be only in the overlay.
            _make_folders(os.path.dirname(place.path))
        return is_exempt

    def _existing(self, path: str, *, follow: bool) -> Place:
        place = self.find(path, follow=follow)
        if not place.mode:
            raise os_error(errno.ENOENT, path)
        return place

    def _vacant(self, path: str) -> Place:
        place = self.find(path, follow=False)
        if place.mode:
            raise os_error(errno.EEXIST, path)
        return place

    def _require_removable(self, place: Place, is_folder: bool) -> None:
        if place.is_folder != is_folder:
            raise os_error(errno.ENOTDIR if is_folder else errno.EISDIR, place.path)
        if is_folder and self.names_in(place):
            raise os_error(errno.ENOTEMPTY, place.path)

    def _spare(self) -> str:
        return f"{self.folder}/spare/{uuid.uuid4().hex}"

    def _version_of(self, held: str) -> str:
        if not self.keeps_versions:
            return ""
        posix.link(held, version := self._spare())
        return version

    def _own_folder(self, folder: Place) -> str:
        _make_folders(self.tree)
        held = self.tree + folder.path
        if not (folder.is_held and stat.S_ISDIR(mode_of(held))):
            self._new_folder(folder, folder.base, 0o700)
        return held

    def _own_parent(self, place: Place) -> str:
        """Returns the place's path in the tree, which can now be made."""
        self._own_folder(self.find(os.path.dirname(place.path)))
        return self.tree + place.path

    def _new_folder(self, place: Place, base: str | None, mode: int) -> None:
        posix.mkdir(spare := self._spare(), mode | 0o700)
        if base is not None:
            posix.symlink(base, f"{spare}/{BASE}")
        self._put(spare, place)

    def _own_file(self, place: Place, *, is_emptied: bool) -> str:
        held = self._own_parent(place)
        if place.real is None:
            self._clear(held)
        elif place.real != held or (is_emptied and self.keeps_versions):
            _copy(place.real, spare := self._spare(), is_emptied)
            self._put(spare, place)
        return held

    def _mark(self, place: Place, target: str) -> str:
        posix.symlink(target, spare := self._spare())
        return self._put(spare, place)

    def _put(self, entry: str, place: Place) -> str:
        """Ranks read without the lock, so a file is replaced in one step."""
        held = self._own_parent(place)
        if stat.S_ISDIR(mode_of(entry)) or stat.S_ISDIR(mode_of(held)):
            self._clear(held)
        posix.rename(entry, held)
        self._clear(entry)  # It stays if both are names of one file.
        return held

    def _vacate(self, place: Place) -> None:
        if mode_of(place.below):
            self._mark(place, GONE)
        elif place.is_held:
            self._clear(self.tree + place.path)

    def _clear(self, held: str) -> None:
        """A folder has nothing but marks left in it by now."""
        mode = mode_of(held)
        if stat.S_ISDIR(mode):
            for name in posix.listdir(held):
                posix.unlink(f"{held}/{name}")
            posix.rmdir(held)
        elif mode:
            posix.unlink(held)


def _make_folders(path: str) -> None:
    if not mode_of(path):
        _make_folders(os.path.dirname(path))
        with contextlib.suppress(FileExistsError):
            posix.mkdir(path)


def _copy(source: str, target: str, is_emptied: bool) -> None:
    status = posix.stat(source)
    with _io.open(target, "xb") as copy:
        if not is_emptied:
            if status.st_size > LARGE_FILE:
                size = f"{status.st_size / (1 << 30):.1f} GiB"
                print(f"copying {source} ({size}), which is opened for writing", file=sys.stderr)
            with _io.open(source, "rb") as original:
                shutil.copyfileobj(original, copy)
    posix.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))
    # It keeps the right to write that this user has to the original.
    posix.chmod(target, status.st_mode & 0o777 | 0o200 * posix.access(source, os.W_OK))
