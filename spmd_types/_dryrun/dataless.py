"""Tensors with a shape and no data.

They are to the CPU what meta tensors are to no device. Autocast, DDP, FSDP and DTensor refuse meta
tensors or treat them specially, but take these for ordinary ones. Their storages all point into
one range of addresses that is never written, so code that reads one unseen finds zeros.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import mmap
import sys
from collections.abc import Sequence
from typing import Any, Final

import torch
from torch import Tensor

from .._torch.patching import for_good
from .._torch.private import storage_at_address

CPU: Final = torch.device("cpu")

_GUESS: Final = "_spmd_types_guess"
_NO_RESERVE: Final = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)
_ADDRESS_BITS: Final = (42, 40, 38, 36, 34, 32)
# Programs tell storages apart by their addresses.
_SPREAD: Final = 1 << 30
_offsets = itertools.cycle(range(0, _SPREAD, 1 << 14))


@functools.cache
def _arena() -> tuple[mmap.mmap, int, int]:
    """The mapping, its address, and the size of the largest storage that it can back."""
    for bits in _ADDRESS_BITS:
        try:
            mapping = mmap.mmap(-1, 1 << bits, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
        except OSError:
            continue
        return mapping, ctypes.addressof(ctypes.c_char.from_buffer(mapping)), len(mapping) - _SPREAD
    raise MemoryError("cannot reserve 4 GiB of addresses; raise `ulimit -v`, or use --real")


def dataless_storage(size: int) -> torch.UntypedStorage:
    _, start, largest = _arena()
    if size > largest:
        raise MemoryError(f"a tensor of {size >> 30} GiB is over the limit of {largest >> 30} GiB")
    storage: torch.UntypedStorage = storage_at_address(start + next(_offsets), CPU, size)
    storage.__dict__[_GUESS] = 1
    return storage


def dataless_tensor(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, size: int
) -> Tensor:
    """`size` is that of the storage, in bytes."""
    return _empty(dtype).new().set_(dataless_storage(size), 0, shape, strides)


@functools.cache
def _empty(dtype: torch.dtype) -> Tensor:
    """Its `new` takes half the time of `torch.empty`."""
    return torch.empty(0, dtype=dtype, device=CPU)


def is_dataless(tensor: Tensor) -> bool:
    try:
        return _GUESS in tensor.untyped_storage().__dict__
    except RuntimeError:  # A sparse tensor has no storage.
        return False


def forget_values(tensor: Tensor, guess: bool | int = 1) -> None:
    """From now on the tensor and its aliases are dataless, and read as `guess`."""
    if tensor.layout is torch.strided:
        tensor.untyped_storage().__dict__[_GUESS] = guess


def guess_for(tensor: Tensor) -> bool | int:
    guess: bool | int = tensor.untyped_storage().__dict__.get(_GUESS, 1)
    return guess


def placeholder(tensor: Tensor) -> Tensor:
    """The one value that stands for each of a dataless tensor's."""
    return torch.full((), guess_for(tensor), dtype=tensor.dtype)


def install() -> None:
    """Storages are resized and copied without the dispatcher's knowledge."""

    @for_good.wrap(torch.UntypedStorage, "resize_")
    def resize(original: Any, storage: Any, size: int) -> Any:
        if _GUESS not in storage.__dict__ or storage.resizable():
            return original(storage, size)
        if hasattr(storage, "_swap_data_ptr_"):
            # It only swaps with an empty storage, or one of the same size.
            storage._swap_data_ptr_(dataless_storage(0))
            storage._swap_data_ptr_(dataless_storage(size))
        return storage

    @for_good.wrap(torch.UntypedStorage, "clone")
    def clone(original: Any, storage: Any) -> Any:
        return (
            dataless_storage(storage.nbytes()) if _GUESS in storage.__dict__ else original(storage)
        )
