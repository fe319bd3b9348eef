"""A few numbers that stand for a tensor's values. They stay on its device until they are read."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from .._torch import streams
from .._torch.c10d import layout_text
from .._torch.functorch import is_wrapper
from .._torch.private import (
    DisableAutocast,
    DisableDispatch,
    DisableFuncTorch,
    DisableTorchFunction,
)

# Prime, so that no usual stride maps onto a single column.
_WIDTH = 1021
_PROJECTIONS = 8
_ROWS_AT_ONCE = 4096


class Fingerprint(NamedTuple):
    layout: str
    numbers: torch.Tensor
    """A hash of the bits, or a sketch: the norm, the non-finite count, and random projections."""
    stream: Any


class Reading(NamedTuple):
    """A fingerprint on the host."""

    layout: str
    numbers: list[float]


def can_fingerprint(tensor: torch.Tensor) -> bool:
    """Whether the tensor's values lie in plain memory, to be read now."""
    with _unobserved():
        return (
            type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
            and tensor.layout is torch.strided
            and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)
            and not is_wrapper(tensor)
            # FSDP frees the storage of a parameter, and keeps its shape.
            and (tensor.untyped_storage().nbytes() > 0 or tensor.numel() == 0)
            and not streams.is_capturing()
        )


def fingerprint(tensor: torch.Tensor, exact: bool) -> Fingerprint:
    with _unobserved():
        flat = tensor.detach().resolve_conj().resolve_neg().contiguous()
        flat = flat.as_strided((flat.numel(),), (1,))
        if flat.is_complex():
            flat = torch.view_as_real(flat).flatten()
        numbers = _hash(flat) if exact or not flat.is_floating_point() else _sketch(flat)
        layout = layout_text(tensor.shape, tensor.dtype)
        return Fingerprint(layout, numbers, streams.stream_of(tensor.device))


def read(fingerprints: Sequence[Fingerprint]) -> list[Reading]:
    """Bring them to the host, in one copy for each device and kind. Not during a capture."""
    for stream in {each.stream for each in fingerprints} - {None}:
        stream.synchronize()
    batches: dict[object, list[int]] = {}
    numbers: dict[int, list[float]] = {}
    with _unobserved():
        for index, each in enumerate(fingerprints):
            batches.setdefault((each.numbers.device, each.numbers.dtype), []).append(index)
        for indices in batches.values():
            rows = torch.stack([fingerprints[index].numbers for index in indices]).tolist()
            numbers.update(zip(indices, rows, strict=True))
    return [Reading(each.layout, numbers[index]) for index, each in enumerate(fingerprints)]


def distance(a: Reading, b: Reading) -> float:
    """An estimate of |a - b| / |a|. It is infinite if they differ and that cannot be told."""
    if a == b:
        return 0.0
    if a.layout != b.layout or len(a.numbers) == 1 or a.numbers[1] != b.numbers[1]:
        return math.inf
    gap = math.dist(a.numbers[2:], b.numbers[2:]) / math.sqrt(_PROJECTIONS)
    return gap / max(a.numbers[0], b.numbers[0], math.ulp(0))


@contextlib.contextmanager
def _unobserved() -> Iterator[None]:
    """Hidden from every mode: selective checkpointing, for one, counts the ops that it sees."""
    with (
        DisableTorchFunction(),
        DisableDispatch(),
        DisableFuncTorch(),
        DisableAutocast(),
    ):
        yield


def _hash(flat: torch.Tensor) -> torch.Tensor:
    """Integer sums are exact in any order. Those of rows and columns tell where values lie."""
    data = flat.view(torch.uint8)
    if data.storage_offset() % 8:
        data = data.clone()
    whole = len(data) // 8 * 8
    words = data[:whole].view(torch.int64)
    if len(words) > 2 * _WIDTH:
        grid, rest = _as_grid(words)
        words = torch.cat([grid.sum(0), grid.sum(1), rest])
    if whole < len(data):
        words = torch.cat([words, data[whole:].long()])
    # Folded first, since a product keeps nothing of a high bit but its parity.
    folded = words ^ (words >> 29)
    weights = _weights(len(words).bit_length(), words.device)[: len(words)]
    return folded.mul_(weights).sum(0, keepdim=True)


def _sketch(flat: torch.Tensor) -> torch.Tensor:
    """The squared difference of two tensors' projections is, on average, that of the tensors."""
    grid, rest = _as_grid(flat)
    last = flat.new_zeros(1, _WIDTH)
    last[0, : len(rest)] = rest
    blocks = [*grid.split(_ROWS_AT_ONCE), last]
    signs = _weights((len(grid) + 1).bit_length(), flat.device)[: len(grid) + 1].sign()
    wide = torch.float64 if flat.dtype is torch.float64 else torch.float32
    columns, norms, specials = [], [], []
    for block, block_signs in zip(blocks, signs.split([len(b) for b in blocks]), strict=True):
        values = block.to(wide)
        finite = values.nan_to_num(0, 0, 0)
        specials.append((finite != values).count_nonzero())
        norms.append(torch.linalg.vector_norm(finite, dtype=torch.float64))
        columns.append(finite.mul_(block_signs[:, None]).sum(0))
    projections = (torch.stack(columns).double().sum(0) * _directions(flat.device)).sum(1)
    totals = [torch.linalg.vector_norm(torch.stack(norms)), torch.stack(specials).sum().double()]
    return torch.cat([torch.stack(totals), projections]).nan_to_num()


def _as_grid(flat: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    rows = len(flat) // _WIDTH
    return flat[: rows * _WIDTH].view(rows, _WIDTH), flat[rows * _WIDTH :]


@functools.cache
def _weights(bits: int, device: torch.device) -> torch.Tensor:
    """Odd numbers that look random, and are the same on every rank."""
    generator = torch.Generator().manual_seed(bits)
    drawn = torch.randint(-(2**62), 2**62, (1 << bits,), generator=generator)
    return (drawn * 2 + 1).to(device)


@functools.cache
def _directions(device: torch.device) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(_PROJECTIONS, _WIDTH, generator=generator, dtype=torch.float64).to(device)
