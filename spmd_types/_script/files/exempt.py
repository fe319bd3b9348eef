"""The places where writes are real: our own folders, and caches of downloads and compiled code."""

from __future__ import annotations

import getpass
import os
import posix
import stat
import tempfile
import time
from collections.abc import Iterable
from typing import Final

from .own import own_folders
from .places import Place, is_kernels

# Each variable, and the caches under it. Scripts keep checkpoints in ~/.cache too.
_HUGGING_FACE: Final = ("hub", "datasets", "modules", "xet", "assets")
_CACHES: Final = {
    "XDG_CACHE_HOME": (
        *(f"huggingface/{name}" for name in _HUGGING_FACE),
        "torch/hub",
        "torch/kernels",
        "torch_extensions",
    ),
    "HOME": (".triton",),
    "HF_HOME": _HUGGING_FACE,
    "TORCH_HOME": ("hub",),
    **dict.fromkeys(
        (
            "HF_HUB_CACHE",
            "HF_DATASETS_CACHE",
            "HF_MODULES_CACHE",
            "HF_XET_CACHE",
            "TIKTOKEN_CACHE_DIR",
            "TORCH_EXTENSIONS_DIR",
            "TORCHINDUCTOR_CACHE_DIR",
            "TRITON_CACHE_DIR",
        ),
        ("",),
    ),
}


class Exemptions:
    def __init__(self) -> None:
        self._start, self._directory = time.time(), posix.getcwd()
        self._settings: object = None
        self._caches: list[str] = []

    def cover(self, place: Place) -> bool:
        """A cache may fill, but what it had before stays as it was."""
        if is_kernels(place.path):
            return True
        if not place.is_untouched:
            return False
        if _is_under(place.path, own_folders):
            return True
        return _is_under(place.path, self._current_caches()) and (
            place.real is None or self._is_disposable(posix.lstat(place.real))
        )

    def _is_disposable(self, status: os.stat_result) -> bool:
        """It is new, or it is a lock, which must be the one that other processes take."""
        is_empty = stat.S_ISREG(status.st_mode) and not status.st_size
        return is_empty or status.st_mtime >= self._start - 1

    def _current_caches(self) -> list[str]:
        """Scripts set these variables themselves."""
        settings = {name: os.environ.get(name) for name in _CACHES}
        if settings != self._settings:
            self._settings = dict(settings)
            settings["XDG_CACHE_HOME"] = settings["XDG_CACHE_HOME"] or "~/.cache"
            folders = [
                os.path.join(os.path.expanduser(root), name)
                for variable, root in settings.items()
                if root
                for name in _CACHES[variable]
            ]
            for name in (f"torchinductor_{_user()}", "data-gym-cache"):
                folders.append(os.path.join(tempfile.gettempdir(), name))
            resolved = map(os.path.realpath, folders)
            self._caches = [each for each in resolved if not _is_under(self._directory, [each])]
        return self._caches


def _is_under(path: str, folders: Iterable[str]) -> bool:
    return any(f"{path}/".startswith(os.path.join(folder, "")) for folder in folders)


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # As in a container that is run with a bare uid.
        return f"uid_{os.getuid()}"
