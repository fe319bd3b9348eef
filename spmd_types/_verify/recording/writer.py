"""One rank's tape while it is being written, and what is known of each storage meanwhile."""

from __future__ import annotations

import contextlib
import itertools
import os
import pickle
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final, NamedTuple

import torch
from torch import Tensor

from ..._runtime.tags import Transient
from ..._torch.frames import own_code_location
from ..._torch.private import DisableDispatch, DisableFuncTorch, DisableTorchFunction
from ..tape import BackwardEntry, Entry, Interruption, Region, Site, tape_path
from ..values import Stored, TapeFull, ValueFile

_NOTES: Final = "_spmd_tape_notes"


class GradientTrace(NamedTuple):
    """How the values in a storage came from gradients."""

    is_linear: bool = True
    is_reduced: bool = False
    """Whether a collective has summed them since the optimizer's step began."""
    factor: float = 1.0
    edited_at: Site = None


@dataclass(slots=True, eq=False)
class StorageNotes(Transient):
    writer: object
    number: int
    made_at: Site = None
    drawn_at: Site = None
    is_derived: bool = False
    """Whether the tape says how it depends on weights."""
    version: int = 0
    live_in: int = -1
    """The round in which it came to depend on weights without autograd's knowledge."""
    was_received: bool = False
    own_value: Stored | None = None
    """Of a loss, before a reduction for the log overwrote it."""
    tied_over: tuple[int, ...] | None = None
    gradient: GradientTrace | None = None
    returned_by: BackwardEntry | None = None
    origins: frozenset[int] = frozenset()
    state: int | None = None
    """Its own origin, if it is a buffer or a frozen parameter."""
    writes: int = 0
    written_at: Site = None


class TapeWriter:
    def __init__(self, folder: Path, rank: int, limit: int) -> None:
        self.rank, self.limit = rank, limit
        self.values = ValueFile(folder / f"values.{rank}", limit)
        self.rounds = 0
        """How many have begun. A round is the updates that follow one another after a backward."""
        self.is_on = True
        self._stream = tape_path(folder, rank).open("wb")
        self._entries: list[Entry] = []
        self._untaped: set[int] = set()
        self._numbers = itertools.count(1)
        self._process, self._lock = os.getpid(), threading.RLock()

    def new_number(self) -> int:
        return next(self._numbers)

    def add(self, entry: Entry) -> None:
        self._entries.append(entry)

    @property
    def is_active(self) -> bool:
        """A data loader's worker is forked with all that we have installed."""
        return (
            self.is_on
            and os.getpid() == self._process
            and threading.get_ident() not in self._untaped
        )

    def call_untaped(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._untaped.add(threading.get_ident())
        try:
            return function(*args, **kwargs)
        finally:
            self._untaped.discard(threading.get_ident())

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """For our own work. No mode sees it, and its failure ends the tape, not the script."""
        try:
            with self._lock, DisableTorchFunction(), DisableDispatch(), DisableFuncTorch():
                yield
        except TapeFull:
            reason = f"the tape passed its limit of {self.limit / (1 << 30):g} GiB"
            self.interrupt(reason, "use a smaller model or batch, or raise --tape-limit")
        except OSError as error:
            reason = f"the tape could not be written: {error.strerror}"
            self.interrupt(reason, "point TMPDIR at a disk with more room")
        except Exception as error:
            summary = f"{type(error).__name__}: {error}".partition("\n")[0][:200]
            self.interrupt(f"an op could not be taped ({summary})", "try it without that op")

    def interrupt(self, reason: str, remedy: str) -> None:
        if self.is_on:
            self.is_on = False
            self.add(Interruption(reason, remedy, own_code_location()))

    def flush(self) -> None:
        entries, self._entries = self._entries, []
        self.write(entries)

    def write(self, entries: list[Entry]) -> None:
        """At once, ahead of what has been added."""
        if os.getpid() != self._process:
            return
        with contextlib.suppress(OSError):  # What is missing is then reported as not followed.
            self.values.flush()
            pickle.dump(entries, self._stream)
            self._stream.flush()

    def close(self) -> None:
        self.is_on = False
        self.flush()
        with contextlib.suppress(OSError):
            self._stream.close()
            self.values.close()

    def notes(self, tensor: Tensor) -> StorageNotes:
        if tensor.layout is not torch.strided:
            return StorageNotes(self, self.new_number())
        kept = vars(tensor.untyped_storage())
        notes = kept.get(_NOTES)
        if not isinstance(notes, StorageNotes) or notes.writer is not self:
            notes = kept[_NOTES] = StorageNotes(self, self.new_number())
        return notes

    def region(self, tensor: Tensor) -> Region:
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_neg():
            raise TypeError("it is sparse, nested or lazily negated")
        shape, strides, offset = tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
        capacity = tensor.untyped_storage().nbytes() // tensor.itemsize
        if tensor.is_complex():
            shape, strides = (*shape, 2), (*(2 * stride for stride in strides), 1)
            offset, capacity = 2 * offset, 2 * capacity
        return Region(self.notes(tensor).number, capacity, shape, strides, offset)


def local_part(tensor: Any) -> Any:
    """The plain tensor inside a DTensor, or inside a result that has yet to arrive."""
    while type(tensor) is not Tensor:
        inner = getattr(tensor, "_local_tensor", getattr(tensor, "elem", None))
        if not isinstance(inner, Tensor):
            break
        tensor = inner
    return tensor


def is_real_valued(tensor: Tensor) -> bool:
    """Whether it can have a gradient."""
    return tensor.is_floating_point() or tensor.is_complex()


def has_values(tensor: Tensor) -> bool:
    """FSDP frees a weight by resizing its storage."""
    if tensor.is_meta or isinstance(
        tensor, torch.nn.UninitializedParameter | torch.nn.UninitializedBuffer
    ):
        return False
    if tensor.layout is not torch.strided or not tensor.numel():
        return True
    try:
        return bool(tensor.untyped_storage().nbytes() and tensor.untyped_storage().data_ptr())
    except RuntimeError:  # A recomputation's placeholder refuses to give its address.
        return False


def is_whole_storage(tensor: Tensor) -> bool:
    return tensor.layout is not torch.strided or tensor.nbytes >= tensor.untyped_storage().nbytes()
