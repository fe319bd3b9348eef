"""Waiting for what cannot be waited on, such as a key in a store."""

from __future__ import annotations

import time
from collections.abc import Callable

_SHORTEST_NAP, _LONGEST_NAP = 0.0001, 0.05


def poll(is_ready: Callable[[], bool], seconds: float) -> bool:
    """Naps grow with the wait, so they add an eighth to it at most, and spare the store."""
    start = time.monotonic()
    while not is_ready():
        waited = time.monotonic() - start
        if waited > seconds:
            return False
        time.sleep(min(max(waited / 8, _SHORTEST_NAP), _LONGEST_NAP))
    return True
