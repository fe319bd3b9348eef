"""Functions that open a path in native code, and so must be handed the real one."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, Final, NamedTuple

from ..._checker.loader import after_import, load_integrations, watch_imports
from ..._torch.patching import Original, for_good
from .calls import Calls
from .overlay import LARGE_FILE, Overlay

_READ: Final = os.O_RDONLY
_UPDATE: Final = os.O_RDWR | os.O_CREAT
_WRITE: Final = _UPDATE | os.O_TRUNC
_BY_MODE: Final = -1
"""The next argument is a mode, such as "r" or "w", or says whether a mapping is shared."""


class _Opener(NamedTuple):
    name: str
    position: int
    keyword: str
    flags: int


_OPENERS: Final = {
    "torch": (
        _Opener("PyTorchFileWriter.__init__", 1, "", _WRITE),
        _Opener("PyTorchFileReader.__init__", 1, "", _READ),
        _Opener("UntypedStorage.from_file", 0, "filename", _BY_MODE),
        _Opener("from_file", 0, "filename", _BY_MODE),
        _Opener("ScriptModule.save", 1, "filename", _WRITE),
        _Opener("jit.load", 0, "f", _READ),
        _Opener("distributed.FileStore.__init__", 1, "file_name", _UPDATE),
        _Opener("autograd.profiler.profile.export_chrome_trace", 1, "path", _WRITE),
    ),
    "safetensors": (
        _Opener("serialize_file", 1, "filename", _WRITE),
        _Opener("safe_open", 0, "filename", _READ),
    ),
    "tokenizers": (
        _Opener("Tokenizer.save", 1, "path", _WRITE),
        _Opener("Tokenizer.from_file", 0, "path", _READ),
    ),
    "pyarrow": (
        _Opener("OSFile", 0, "path", _BY_MODE),
        _Opener("memory_map", 0, "path", _BY_MODE),
    ),
    "h5py": (_Opener("File.__init__", 1, "name", _BY_MODE),),
    "sqlite3.dbapi2": (_Opener("connect", 0, "database", _UPDATE),),
}


def install(overlay: Overlay, calls: Calls) -> None:
    def call(opener: _Opener, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        at = opener.position
        path = args[at] if at < len(args) else kwargs.get(opener.keyword)
        if not isinstance(path, str | os.PathLike) or not _names_a_file(os.fsdecode(path)):
            return original(*args, **kwargs)

        def on(real: Any) -> Any:
            if at < len(args):
                return original(*args[:at], real, *args[at + 1 :], **kwargs)
            return original(*args, **{**kwargs, opener.keyword: real})

        flags = opener.flags
        if flags == _BY_MODE:
            flags = _flags_for(*args[at + 1 : at + 2] or [kwargs.get("mode", kwargs.get("shared"))])
        if flags == _READ:
            return on(calls.readable(path))
        with overlay.writing(calls.whole(path), flags) as real:
            return on(real)

    def patch(library: str, module: ModuleType) -> None:
        for opener in _OPENERS[library]:
            *owners, name = opener.name.split(".")
            owner = functools.reduce(getattr, owners, module)
            wrapper = functools.partial(call, opener)
            if isinstance(getattr(owner, name, None), type):
                for_good.replace(owner, name, functools.partial(_class_calling, wrapper))
            else:
                for_good.wrap(owner, name, also=_importers(library))(wrapper)

    for library in _OPENERS:
        after_import(library, functools.partial(patch, library))
    after_import("numpy", lambda numpy: _map_large_arrays_privately(numpy, overlay, calls))
    # A worker never starts checking, which would do these.
    load_integrations()
    watch_imports()


def _importers(library: str) -> list[Any]:
    package = sys.modules.get(library.rpartition(".")[0])
    return [package] if package else []


def _names_a_file(text: str) -> bool:
    return text not in ("", ":memory:") and not text.startswith("file:") and "://" not in text


def _flags_for(mode: str | bool | None) -> int:
    if mode in (None, False, "r", "rb"):
        return _READ
    return _WRITE if mode in ("w", "wb") else _UPDATE


def _class_calling(wrapper: Callable[..., Any], original: type) -> type:
    """For a class that can be neither changed nor subclassed."""

    class StandsFor(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, original)

    return StandsFor(original.__name__, (), {})


def _map_large_arrays_privately(numpy: Any, overlay: Overlay, calls: Calls) -> None:
    """`numpy.memmap` opens a file for update by default, which would copy a whole data set."""

    @for_good.wrap(numpy.memmap, "__new__")
    def new(
        original: Original,
        cls: type,
        filename: Any,
        dtype: Any = numpy.uint8,
        mode: str = "r+",
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if mode in ("r+", "readwrite") and isinstance(filename, str | os.PathLike):
            real = overlay.find(calls.whole(filename)).real or overlay.tree
            if not real.startswith(overlay.tree) and os.path.getsize(filename) > LARGE_FILE:
                mode = "c"
        return original(cls, filename, dtype, mode, *args, **kwargs)
