"""Which lines ran, in the files that have suppression comments."""

from __future__ import annotations

import linecache
import os
import re
import sys
from types import CodeType, FrameType
from typing import Any, Final

_DIRECTIVE: Final = re.compile(r"#\s*spmd\s*:\s*ignore\b")


def watch_lines() -> dict[str, set[int]]:
    """The result fills as the script runs. Tracing is slow, so it waits for such a file."""
    lines: dict[str, set[int]] = {}
    installed = tuple({sys.prefix, sys.base_prefix, os.path.dirname(os.path.dirname(__file__))})
    installed = tuple(os.path.join(folder, "") for folder in installed)

    def on_line(frame: FrameType, event: str, argument: Any) -> Any:
        lines[frame.f_code.co_filename].add(frame.f_lineno)
        return on_line

    def on_call(frame: FrameType, event: str, argument: Any) -> Any:
        return on_line if frame.f_code.co_filename in lines else None

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event != "exec" or not isinstance(arguments[0], CodeType):
            return
        file = arguments[0].co_filename
        if file not in lines and not file.startswith(installed):  # noqa: SIM102
            if any(map(_DIRECTIVE.search, linecache.getlines(file))):
                lines[file] = set()
                if sys.gettrace() is None:
                    sys.settrace(on_call)

    sys.addaudithook(on_event)
    return lines
