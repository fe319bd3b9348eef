"""Which parts of a block of memory were written with which types."""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterator
from typing import NamedTuple

from .tensor_type import TensorType

_MOST_STRIDED_WRITES = 32


class Region(NamedTuple):
    """The bytes that a tensor covers: `lo` to `hi`, with gaps unless it is dense."""

    lo: int
    hi: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In bytes."""
    itemsize: int
    dense: bool

    @staticmethod
    def of(offset: int, shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> Region:
        """The region of a tensor, given its offset and strides in elements."""
        strides = tuple(stride * itemsize for stride in strides)
        lo, span, dense = offset * itemsize, itemsize, True
        for stride, size in sorted(zip(strides, shape, strict=True)):
            if size > 1 and stride:
                dense = dense and stride == span
                span += (size - 1) * stride
        return Region(lo, lo if 0 in shape else lo + span, shape, strides, itemsize, dense)

    @property
    def nbytes(self) -> int:
        sizes = (size for size, stride in zip(self.shape, self.strides, strict=True) if stride)
        return math.prod(sizes) * self.itemsize

    def overlaps(self, other: Region) -> bool:
        """False only if the two share no byte. Exact for slices of one tensor."""
        if self.hi <= other.lo or other.hi <= self.lo:
            return False
        for period in {*self.strides, *other.strides} - {0}:
            (a, a_span), (b, b_span) = self._phase(period), other._phase(period)
            if (b - a) % period >= a_span and (a - b) % period >= b_span:
                return False
        return True

    def contains(self, other: Region) -> bool:
        """True only if every byte of `other` is in this region."""
        if not (self.lo <= other.lo and other.hi <= self.hi):
            return False
        if self.dense:
            return True
        # Is `other` a box in this region's own coordinates?
        dims = sorted(
            ((s, n) for s, n in zip(self.strides, self.shape, strict=True) if n > 1 and s)
        )
        offset, reached = other.lo - self.lo, {}
        for stride, _ in reversed(dims):
            reached[stride], offset = divmod(offset, stride)
        for stride, size in zip(other.strides, other.shape, strict=True):
            if size > 1 and stride:
                unit = max((s for s in reached if stride % s == 0), default=None)
                if unit is None:
                    return False
                reached[unit] += (size - 1) * stride // unit
        fits = offset + other.itemsize <= self.itemsize
        return fits and all(reached[stride] < size for stride, size in dims)

    def _phase(self, period: int) -> tuple[int, int]:
        """Where the region starts within each `period` bytes, and how far it reaches from there."""
        steps = zip(self.shape, self.strides, strict=True)
        return self.lo % period, self.itemsize + sum((n - 1) * s for n, s in steps if s % period)


class Write(NamedTuple):
    region: Region
    type: TensorType
    epoch: int
    blurred: bool = False
    """Whether this stands for several strided writes, somewhere within `region`."""
    graph: int = 0
    """The family of views in whose history autograd recorded it, if any."""
    beneath: tuple[Write, ...] = ()
    """What it replaced in another such family, where autograd takes that to be still there."""


class Piece(NamedTuple):
    """Part of what a tensor holds."""

    lo: int
    hi: int
    write: Write | None
    """None where the tensor's own type still holds."""


class WriteLog:
    """The writes to one storage that are still visible."""

    def __init__(self) -> None:
        # Dense writes are disjoint pieces in order, so a lookup is a bisection.
        self._starts: list[int] = []
        self._pieces: list[Piece] = []
        self._strided: list[Write] = []

    def record(self, write: Write) -> None:
        region = write.region
        if region.lo == region.hi:
            return
        self._strided = [old for old in self._strided if not region.contains(old.region)]
        if not region.dense:
            self._strided.append(write)
            if len(self._strided) > _MOST_STRIDED_WRITES:
                self._blur()
            return
        first, last = self._overlapping(region.lo, region.hi)
        pieces = [Piece(region.lo, region.hi, write)]
        if first < last:
            if (head := self._pieces[first]).lo < region.lo:
                pieces.insert(0, head._replace(hi=region.lo))
            if (tail := self._pieces[last - 1]).hi > region.hi:
                pieces.append(tail._replace(lo=region.hi))
        self._pieces[first:last] = pieces
        self._starts[first:last] = [piece.lo for piece in pieces]

    def read(self, region: Region, since: int) -> list[Piece]:
        """What a tensor over `region` holds, if it got its own type at epoch `since`."""
        strided = [w for w in self._strided if w.epoch > since and w.region.overlaps(region)]
        dense = list(self._dense_pieces(region, since))
        visible = [
            write
            for write in strided
            if any(_epoch(p) < write.epoch and _meets(p, write.region) for p in dense)
        ]
        covered = _covered_since(region, strided)
        pieces = [piece for piece in dense if _epoch(piece) >= covered]
        pieces += [Piece(w.region.lo, w.region.hi, w) for w in visible if w.epoch >= covered]
        return pieces or [Piece(region.lo, region.hi, None)]

    def count_within(self, region: Region) -> int:
        """About how many pieces `read` would look at."""
        first, last = self._overlapping(region.lo, region.hi)
        return last - first

    def _dense_pieces(self, region: Region, since: int) -> Iterator[Piece]:
        first, last = self._overlapping(region.lo, region.hi)
        at, found = region.lo, []
        for lo, hi, write in self._pieces[first:last]:
            if write is not None and write.epoch > since:
                lo, hi = max(lo, region.lo), min(hi, region.hi)
                found += [Piece(at, lo, None), Piece(lo, hi, write)]
                at = hi
        found.append(Piece(at, region.hi, None))
        return (p for p in found if p.lo < p.hi and (region.dense or _meets(p, region)))

    def _overlapping(self, lo: int, hi: int) -> tuple[int, int]:
        first = bisect.bisect_right(self._starts, lo)
        if first and self._pieces[first - 1].hi > lo:
            first -= 1
        return first, bisect.bisect_left(self._starts, hi)

    def _blur(self) -> None:
        """Keep the log small by remembering only the bounds of each type's strided writes."""
        merged: dict[TensorType, Write] = {}
        for write in self._strided:
            if (old := merged.pop(write.type, None)) is not None:
                lo, hi = min(old.region.lo, write.region.lo), max(old.region.hi, write.region.hi)
                write = Write(_span(lo, hi), write.type, write.epoch, blurred=True)
            merged[write.type] = write
        self._strided = list(merged.values())


def _span(lo: int, hi: int) -> Region:
    return Region(lo, hi, (hi - lo,), (1,), 1, True)


def _meets(piece: Piece, region: Region) -> bool:
    return region.overlaps(_span(piece.lo, piece.hi))


def _epoch(piece: Piece) -> int:
    return 0 if piece.write is None else piece.write.epoch


def _covered_since(region: Region, strided: list[Write]) -> int:
    """The epoch from which strided writes alone have replaced all of `region`, or 0."""
    tiles: list[Region] = []
    for write in reversed(strided):
        if write.blurred:
            continue
        if write.region.contains(region):
            return write.epoch
        if region.contains(write.region) and not any(write.region.overlaps(t) for t in tiles):
            tiles.append(write.region)
            if sum(tile.nbytes for tile in tiles) == region.nbytes:
                return write.epoch
    return 0
