"""Watching a rank from outside: it ends with its parent, and shows its stack when asked."""

from __future__ import annotations

import ctypes
import faulthandler
import os
import re
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import NoReturn

STACK_SIGNAL = signal.SIGUSR2
ECHO = "_is_echo"
"""An attribute that is true on an exception which follows from another rank's failure."""

last_words: list[Callable[[BaseException], None]] = []
"""Where `give_up` reports to, in place of standard error."""

_PR_SET_PDEATHSIG = 1
_FRAME = re.compile(r'  File "(.*)", line (\d+|\?+) in (.*)')
_OUTERMOST_FRAME = re.compile(r'  File "<string>", line \d+ in <module>\n|  \.\.\.\n\Z')


def die_with(parent: int) -> None:
    """Have this process killed when `parent` ends, whatever it is doing then."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    else:
        threading.Thread(target=_poll_parent, args=(parent,), daemon=True).start()
    if os.getppid() != parent:
        os._exit(1)


def _poll_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def give_up(error: BaseException) -> NoReturn:
    """End this process, whose main thread is stuck where it cannot raise `error`."""
    try:
        if last_words:
            last_words[-1](error)
        else:
            print(f"{error}\nThis rank is stuck, and now exits.", file=sys.stderr, flush=True)
    finally:
        os._exit(1)


def dump_stacks_to(descriptor: int) -> None:
    """Write every thread's stack there on a crash or on `STACK_SIGNAL`. Neither needs the GIL."""
    faulthandler.enable(descriptor)
    faulthandler.register(STACK_SIGNAL, descriptor)


def is_whole(dump: str) -> bool:
    """Whether the dump has reached the bottom of the main thread, which comes last."""
    return _OUTERMOST_FRAME.search(dump) is not None


def format_dump(dump: str) -> str:
    """A dump as tracebacks with source lines, the main thread first, without the launcher."""
    threads = [text for block in dump.split("\n\n") if (text := _format_thread(block))]
    return "  Another thread:\n".join(reversed(threads))


def main_thread_frames(dump: str) -> list[traceback.FrameSummary]:
    """Outermost first."""
    return next(filter(None, map(_frames, reversed(dump.split("\n\n")))), [])


def _frames(block: str) -> list[traceback.FrameSummary]:
    frames = [
        traceback.FrameSummary(_unescape(file), int(line) if line.isdigit() else 0, _unescape(name))
        for file, line, name in reversed(_FRAME.findall(block))
    ]
    return frames[1:] if frames and frames[0].filename == "<string>" else frames


def _format_thread(block: str) -> str:
    frames = _frames(block)
    ours = [frame for frame in frames if os.path.dirname(frame.filename) == _HERE]
    if len(ours) < len(frames):
        frames = [frame for frame in frames if frame not in ours]
    return "".join(traceback.format_list(frames))


def _unescape(text: str) -> str:
    return re.sub(
        r"\\(?:x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})", lambda m: chr(int(m[0][2:], 16)), text
    )


_HERE = os.path.dirname(__file__)
