"""One rank's trace while it is being written, and what is known of each storage meanwhile."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Final

import torch
from torch import Tensor

from ..._dryrun.dataless import is_dataless
from ..._runtime.tags import TRACE_NOTES, Transient
from ..._torch.arguments import tensors_in
from ..._torch.private import DisableDispatch, DisableFuncTorch, DisableTorchFunction
from ..._verify.recording.writer import has_values, local_part
from ..trace import Effect, Op, Site, Span, Trace

MOST_EVENTS: Final = 3_000_000
_BYTES_HASHED_AT_EACH_END: Final = 1 << 20


@dataclass(slots=True)
class Notes(Transient):
    number: int
    writes: int = 0
    made_at: Site = None
    written_at: Site = None
    is_random: bool = False
    """Or loaded: its values are no constant."""
    is_tied: bool = False
    was_drawn_by_dtensor: bool = False
    """On GPUs, that gives all replicas the same numbers."""
    is_state: bool = False
    is_blank: bool = False
    """Whether it was allocated, and no op has filled it."""
    parts: dict[int, Notes] | None = None
    """By where it starts, a part that was copied from elsewhere, as into a flat buffer."""
    last: tuple[object, Span] | None = None
    """Its last span, which events share so that the trace is smaller."""


class TraceWriter:
    def __init__(self, rank: int) -> None:
        self.trace = Trace(rank)
        self.add = self.trace.events.append
        self.is_on = True
        self.has_trained = False
        self._numbers = itertools.count(1)

    def give_up(self, obstacle: str) -> None:
        self.is_on, self.trace.obstacle = False, self.trace.obstacle or obstacle
        self.trace.events.clear()

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """For our own work. No mode sees it, and its failure ends the trace, not the script."""
        try:
            with DisableTorchFunction(), DisableDispatch(), DisableFuncTorch():
                yield
        except Exception as error:
            self.fail(error)

    def fail(self, error: Exception) -> None:
        summary = f"{type(error).__name__}: {error}".partition("\n")[0][:200]
        self.give_up(f"an op could not be followed ({summary})")

    def notes(self, tensor: Tensor, *, is_new: bool = False) -> Notes:
        """A storage that no op made, as one from NumPy or a file, is known by its bytes."""
        if tensor.layout is not torch.strided:
            raise TypeError("it is sparse")
        storage = tensor.untyped_storage()
        notes: Notes | None = tensor.__dict__.get(TRACE_NOTES) or storage.__dict__.get(TRACE_NOTES)
        if not isinstance(notes, Notes):
            notes = storage.__dict__[TRACE_NOTES] = Notes(next(self._numbers))
            if not is_new:
                whole = Span(notes.number, 0, max(storage.nbytes(), 1), 0, 1, True)
                data = _bytes_of(tensor)
                notes.is_random = data[: -tensor.itemsize] != data[tensor.itemsize :]
                digest = hash((storage.nbytes(), zlib.crc32(data))) if data else 0
                self.add(Op(digest, Effect.OTHER, (), (whole,)))
        return notes

    def origin(self, tensor: Tensor) -> Notes:
        """Its own notes or, if it was copied into a flat buffer, those that it had before."""
        notes = self.notes(tensor)
        return notes.parts.get(self.span_in(notes, tensor).start, notes) if notes.parts else notes

    def set_apart(self, tensor: Tensor) -> Tensor:
        """A view that counts as a copy. Another branch of backward may hold the same gradient."""
        view = tensor.view_as(tensor)
        view.__dict__[TRACE_NOTES] = Notes(next(self._numbers))
        self.add(Op(0, Effect.COPY, (self.span(tensor),), (self.span(view),)))
        return view

    def viewed(self, base: Tensor, views: Any) -> None:
        for each in tensors_in(views) if TRACE_NOTES in base.__dict__ else ():
            each.__dict__[TRACE_NOTES] = base.__dict__[TRACE_NOTES]

    def span(self, tensor: Tensor, *, is_new: bool = False) -> Span:
        tensor = local_part(tensor)
        return self.span_in(self.notes(tensor, is_new=is_new), tensor)

    def span_in(self, notes: Notes, tensor: Tensor) -> Span:
        """`span`, for a plain tensor whose notes are at hand."""
        place = _place(tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.itemsize)
        if notes.last is None or notes.last[0] is not place:
            notes.last = place, Span(notes.number, *place)
        return notes.last[1]


@functools.lru_cache(maxsize=1 << 12)
def _place(
    shape: tuple[int, ...], strides: tuple[int, ...], start: int, size: int
) -> tuple[int, int, int, int, bool]:
    """A `Span` but for its storage."""
    numel = math.prod(shape)
    reach = numel and 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    return start * size, (start + reach) * size, hash((shape, strides)), size, reach == numel


def _bytes_of(tensor: Tensor) -> bytes:
    """Those at the ends of its storage."""
    if is_dataless(tensor) or not has_values(tensor):
        return b""
    storage, most = tensor.untyped_storage(), _BYTES_HASHED_AT_EACH_END
    data = memoryview((ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr()))
    return bytes(data[:most]) + bytes(data[most:][-most:])
