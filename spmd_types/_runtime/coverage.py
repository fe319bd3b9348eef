"""Which tensors a Function's typing hook has accounted for."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator


class _Coverage(threading.local):
    seen: set[int] | None = None


_coverage = _Coverage()


def cover(value: object) -> None:
    if _coverage.seen is not None:
        _coverage.seen.add(id(value))


@contextlib.contextmanager
def recording_coverage() -> Iterator[set[int]]:
    """Yields the addresses of the values that are covered during the block."""
    outer = _coverage.seen
    _coverage.seen = seen = set[int]()
    try:
        yield seen
    finally:
        _coverage.seen = outer
