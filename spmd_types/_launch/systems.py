"""Ranks are forked, and are asked for their stacks by a signal. Windows can do neither."""

from __future__ import annotations

import os
from typing import Final

NEEDS_FORK: Final = "needs Linux or macOS; on Windows, run it in WSL"


def can_fork() -> bool:
    return hasattr(os, "fork")


def require_fork(what: str) -> None:
    """Before an import that would fail for want of it."""
    if not can_fork():
        raise RuntimeError(f"{what} {NEEDS_FORK}")
