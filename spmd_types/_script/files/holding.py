"""Putting a process under an overlay, for the rest of its life."""

from __future__ import annotations

import _io
import abc
import builtins
import functools
import io
import multiprocessing.spawn
import os
import sys
import tempfile
import types
from collections.abc import Callable, Mapping
from typing import Any, Final

from ..._torch.patching import Original, for_good
from . import native
from .calls import Calls
from .overlay import Overlay
from .own import let_through, own_folders

_CAPABILITIES: Final = (
    os.supports_dir_fd,
    os.supports_effective_ids,
    os.supports_fd,
    os.supports_follow_symlinks,
)
# These keep functions of `os` in their classes and default arguments.
_KEEP_REFERENCES: Final = ("glob", "pathlib", "pathlib._local", "tempfile")
_UNPATCHED: Final = ("posix", "_io")


def hold_back_writes(folder: str, *, keeps_versions: bool = False) -> Overlay:
    """From now on, changes to files go into `folder`, which ranks may share."""
    tempfile.gettempdir()  # It finds out by writing.
    let_through(folder)
    overlay = Overlay(folder, keeps_versions=keeps_versions)
    calls = Calls(overlay)
    stand_ins: dict[int, _StandIn] = {}
    for name, call in calls.by_name().items():
        if original := getattr(os, name, None):
            stand_in = stand_ins[id(original)] = _StandIn(original, call, "os")
            for functions in _CAPABILITIES:
                functions.update([stand_in] if original in functions else [])
    stand_ins[id(builtins.open)] = _StandIn(builtins.open, _open, "io")
    _replace_everywhere(stand_ins)
    for_good.replace(io, "FileIO", lambda _: FileIO)
    native.install(overlay, calls)
    _make_temporary_files_real(f"{folder}/tmp")
    _hold_back_spawned_workers(overlay)
    return overlay


class _StandIn:
    """Like a built-in function, it does not become a method when a class keeps it."""

    def __init__(self, original: Original, call: Callable[..., Any], module: str) -> None:
        functools.update_wrapper(self, original)
        self.__module__, self._original, self._call = module, original, call

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._call(self._original, *args, **kwargs)
        except OSError as error:
            if args and error.filename is not None and not isinstance(args[0], int):
                error.filename = os.fspath(args[0])
            raise

    def __reduce__(self) -> str:
        return self._original.__name__


def _opener(path: Any, flags: int) -> int:
    return os.open(path, flags, 0o666)


def _open(original: Original, file: Any, *args: Any, **kwargs: Any) -> Any:
    if len(args) < 7 and kwargs.get("opener") is None:
        kwargs["opener"] = _opener
    return original(file, *args, **kwargs)


class _AnyFileIO(abc.ABCMeta):
    def __instancecheck__(cls, instance: object) -> bool:
        return (
            isinstance(instance, _io.FileIO)
            if cls is FileIO
            else super().__instancecheck__(instance)
        )


class FileIO(io.FileIO, metaclass=_AnyFileIO):
    def __init__(self, file: Any, mode: str = "r", closefd: bool = True, opener: Any = None):
        super().__init__(file, mode, closefd, opener or _opener)


def _replace_everywhere(stand_ins: Mapping[int, _StandIn]) -> None:
    """Modules that are already imported may have said `from os import remove`."""

    def replace_in(owner: Any) -> None:
        for name, value in list(vars(owner).items()):
            function = value.__func__ if type(value) is staticmethod else value
            if id(function) in stand_ins:
                for_good.define_once(owner, name, stand_ins[id(function)])

    for name, module in list(sys.modules.items()):
        if type(module) is types.ModuleType and name not in _UNPATCHED:
            replace_in(module)
    for name in _KEEP_REFERENCES:
        members = vars(sys.modules[name]).values() if name in sys.modules else ()
        for cls in [each for each in members if isinstance(each, type) and each.__module__ == name]:
            replace_in(cls)
            for method in vars(cls).values():
                if isinstance(method, types.FunctionType) and method.__defaults__:
                    defaults = (stand_ins.get(id(each), each) for each in method.__defaults__)
                    method.__defaults__ = tuple(defaults)


def _make_temporary_files_real(folder: str) -> None:
    """They are often meant for a compiler or a socket. They go when the overlay does."""
    os.makedirs(folder, exist_ok=True)

    @for_good.wrap(tempfile, "_sanitize_params")
    def choose(original: Original, *args: Any) -> Any:
        prefix, suffix, parent, kind = original(*args)
        if parent == tempfile.gettempdir():
            parent = folder
        return prefix, suffix, parent, kind


class _Inheritance:
    """Unpickling it puts a new process under the same overlay."""

    def __init__(self, overlay: Overlay) -> None:
        self._overlay = overlay

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherit, (self._overlay.folder, self._overlay.keeps_versions, own_folders)


def _inherit(folder: str, keeps_versions: bool, exempt: list[str]) -> None:
    own_folders.extend(exempt)
    hold_back_writes(folder, keeps_versions=keeps_versions)


def _hold_back_spawned_workers(overlay: Overlay) -> None:
    @for_good.wrap(multiprocessing.spawn, "get_preparation_data")
    def prepare(original: Original, name: str) -> Any:
        return {**original(name), "spmd_types_overlay": _Inheritance(overlay)}
