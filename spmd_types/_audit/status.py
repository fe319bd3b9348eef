"""What a rank is doing, as the other ranks get to see it."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from .._core.diagnostics.locations import Location, Site, is_library

_MOST_FRAMES = 3
_SILENT_SECONDS = 10.0

_locations: dict[tuple[int, int], tuple[CodeType, Location]] = {}


@functools.cache
def _this_machine() -> str | None:
    """Equal between processes that see each other's ids."""
    with contextlib.suppress(OSError):
        if os.readlink("/proc/self") == str(os.getpid()):
            boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
            return f"{boot} {os.readlink('/proc/self/ns/pid')} {os.getuid()}"
    return None


@dataclass
class Status:
    """Its fields are in JSON's types."""

    block: int
    stack: list[str]
    """The innermost frames of the user's, innermost first."""
    ending: str | None = None
    """How it left the block, if it has."""
    has_failed: bool = False
    is_away: bool = False
    """Whether its checked steps are over for now, so that its calls are no longer matched."""
    arrivals: dict[str, int] = field(default_factory=dict)
    """For each channel, how many calls it has come to."""
    calls: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The calls that it has come to, and that other ranks have not."""
    waiting: dict[str, Any] | None = None
    """The one of those that it cannot go on without."""
    strayed: dict[str, list[Any]] = field(default_factory=dict)
    """For each channel, the first call that it came to from another line than another rank."""
    pid: int = field(default_factory=os.getpid)
    machine: str | None = field(default_factory=_this_machine)
    sent: float = field(default_factory=time.time)

    def has_left(self, block: int) -> bool:
        return self.block > block or (self.block == block and self.ending is not None)

    def is_gone(self) -> bool:
        """Whether its process is known to have ended. Only the same machine can know."""
        if self.machine is None or self.machine != _this_machine():
            return False
        try:
            state = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()[0]
        except (FileNotFoundError, ProcessLookupError):
            return True
        except OSError:
            return False
        return state in "ZX"

    def doing(self, block: int) -> str:
        """Words that follow "rank 3: "."""
        place = f" at {', called from '.join(self.stack)}" if self.stack else ""
        if self.block > block:
            return "has gone on to a later audited block"
        if self.block == block and self.ending:
            return self.ending
        if self.is_gone():
            return f"its process has ended; it was last seen{place or ' earlier'}"
        if self.block < block:
            return "has not entered this audited block"
        if self.waiting:
            return f"waiting in {describe_call(self.waiting)}"
        if time.time() - self.sent > _SILENT_SECONDS:
            return f"silent, so perhaps dead; it was last seen{place or ' earlier'}"
        return f"running{place}"


def describe_call(call: dict[str, Any]) -> str:
    return f"{call['text']} at {Location(**call['location'])}" if call["location"] else call["text"]


def user_frames(thread: int) -> list[FrameType]:
    """The innermost few of that thread, innermost first."""
    frames: list[FrameType] = []
    frame = sys._current_frames().get(thread)
    while frame is not None and len(frames) < _MOST_FRAMES:
        if not is_library(frame) and frame.f_code.co_filename != "<string>":
            frames.append(frame)
        frame = frame.f_back
    return frames


def locate(frame: FrameType) -> Location:
    key = id(frame.f_code), frame.f_lasti
    if key not in _locations:
        _locations[key] = frame.f_code, Site(frame.f_code, frame.f_lasti).location()
    return _locations[key][1]


def line_of(location: Location | None) -> str:
    """The same on every node, wherever each keeps the code."""
    return f"{os.path.basename(location.file)}:{location.line}" if location else ""
