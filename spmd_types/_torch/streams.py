"""Waiting for a device, and knowing when that is forbidden."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, Final

import torch

_captures: Final[list[object]] = []


@contextlib.contextmanager
def capturing() -> Iterator[None]:
    _captures.append(None)
    try:
        yield
    finally:
        _captures.pop()


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured, which a wait or a query on any thread would abort.

    CUDA is asked too, for a capture that began before checking did.
    """
    return bool(_captures) or (
        torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    )


def stream_of(device: torch.device) -> Any:
    """The current stream, or None if kernels have ended when they return."""
    return None if device.type in ("cpu", "meta") else torch.accelerator.current_stream(device)


def wait_for(device: torch.device) -> None:
    """Until what has been queued on the current stream has run, if that can be waited for."""
    if (stream := stream_of(device)) is not None and not is_capturing():
        stream.synchronize()
