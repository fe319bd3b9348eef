"""Which lines ran, in the files that have suppression comments."""

from __future__ import annotations

import linecache
import os
import re
import sys
import sysconfig
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import FrameType
from typing import Any, Final

from .._torch.patching import for_good

_DIRECTIVE: Final = re.compile(r"#\s*spmd\s*:\s*ignore\b")


def watch_lines(script: str | None) -> dict[str, set[int]]:
    """The result fills as the script runs. Tracing is slow, so it waits for such a file."""
    lines: dict[str, set[int]] = {}
    folders = (
        *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")),
        str(Path(__file__).parents[1]),
    )
    installed = tuple(os.path.join(folder, "") for folder in folders)

    def on_line(frame: FrameType, event: str, argument: Any) -> Any:
        lines[frame.f_code.co_filename].add(frame.f_lineno)
        return on_line

    def on_call(frame: FrameType, event: str, argument: Any) -> Any:
        return on_line if frame.f_code.co_filename in lines else None

    def consider(file: str) -> None:
        if file not in lines and any(map(_DIRECTIVE.search, linecache.getlines(file))):
            lines[file] = set()
            if sys.gettrace() is None:
                sys.settrace(on_call)

    @for_good.wrap(SourceFileLoader, "get_code")
    def get_code(original: Any, loader: SourceFileLoader, name: str) -> Any:
        if not loader.path.startswith(installed):
            consider(loader.path)
        return original(loader, name)

    if script is not None:
        consider(script)
    return lines
