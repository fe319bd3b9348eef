"""The values of tensors, kept in a file. Equal values are written once, and have one digest."""

from __future__ import annotations

import ctypes
import hashlib
import math
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor


class TapeFull(Exception):
    """The values would take more room than they may."""


@dataclass(frozen=True, slots=True)
class Stored:
    """Two are equal if their tensors have the same bits, on whichever ranks."""

    digest: bytes
    dtype: torch.dtype
    shape: tuple[int, ...]
    file: str | None = field(compare=False)
    """None if only the digest was kept."""
    offset: int = field(compare=False)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def load(self) -> Tensor:
        assert self.file is not None
        tensor = torch.empty(self.shape, dtype=self.dtype)
        with open(self.file, "rb") as stream:
            stream.seek(self.offset)
            stream.readinto(_bytes_of(tensor))
        return tensor


class ValueFile:
    def __init__(self, path: Path, limit: int) -> None:
        self._path, self._limit = str(path), limit
        self._stream = path.open("wb")
        self._offsets: dict[bytes, int] = {}
        self.size = 0

    def keep(self, tensor: Tensor, *, digest_only: bool = False) -> Stored:
        plain = tensor.detach().to_dense().resolve_conj().resolve_neg().cpu().contiguous()
        data = _bytes_of(plain)
        digest = hashlib.sha1(data, usedforsecurity=False).digest()
        if digest not in self._offsets:
            if digest_only:
                return Stored(digest, plain.dtype, tuple(plain.shape), None, 0)
            if self.size + len(data) > self._limit:
                raise TapeFull
            self._offsets[digest] = self.size
            self.size += self._stream.write(data)
        return Stored(digest, plain.dtype, tuple(plain.shape), self._path, self._offsets[digest])

    def flush(self) -> None:
        self._stream.flush()

    def close(self) -> None:
        self._stream.close()


def _bytes_of(tensor: Tensor) -> memoryview:
    """The memory of a contiguous tensor, which the caller keeps alive."""
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")
