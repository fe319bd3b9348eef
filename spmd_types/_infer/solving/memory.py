"""What an analysis knows of each part of a rank's memory, such as each slice of a bucket."""

from __future__ import annotations

import bisect
import operator
from collections.abc import Callable, Sequence
from typing import Generic, TypeAlias, TypeVar

from ..trace import Span

_Cell = TypeVar("_Cell")
Segment: TypeAlias = tuple[int, int, _Cell]
_start, _end = operator.itemgetter(0), operator.itemgetter(1)


class Memory(Generic[_Cell]):
    def __init__(self) -> None:
        self._segments: dict[int, list[Segment[_Cell]]] = {}

    def segments(self, span: Span) -> Sequence[Segment[_Cell]]:
        """Those that it overlaps, whole."""
        own = self._segments.get(span.storage)
        if not own or span.start == span.end:
            return ()
        if len(own) == 1:
            return own if own[0][0] < span.end and span.start < own[0][1] else ()
        first = bisect.bisect_right(own, span.start, key=_end)
        return own[first : bisect.bisect_left(own, span.end, key=_start)]

    def read(self, spans: Sequence[Span]) -> list[_Cell]:
        return [cell for span in spans for _, _, cell in self.segments(span)]

    def write(self, span: Span, cell: _Cell | None) -> None:
        """All between its ends. None stands for nothing of interest."""
        if span.storage in self._segments:
            self._replace(span, [] if cell is None else [(span.start, span.end, cell)])
        elif cell is not None and span.start != span.end:
            self._segments[span.storage] = [(span.start, span.end, cell)]

    def move(self, source: Span, target: Span, change: Callable[[_Cell, int], _Cell]) -> bool:
        """Part by part, if the two are laid out alike. `change` is told how far each has moved."""
        count = (source.end - source.start) // source.itemsize
        is_alike = source.is_dense and target.is_dense
        if not is_alike or count * target.itemsize != target.end - target.start:
            return False

        shift = target.start // target.itemsize - source.start // source.itemsize
        found = self.segments(source)
        if len(found) == 1 and found[0][0] <= source.start and source.end <= found[0][1]:
            self.write(target, change(found[0][2], shift))
            return True

        def place(at: int) -> int:
            inside = min(max(at, source.start), source.end) - source.start
            return target.start + inside // source.itemsize * target.itemsize

        self._replace(target, [(place(a), place(b), change(cell, shift)) for a, b, cell in found])
        return True

    def _replace(self, span: Span, new: list[Segment[_Cell]]) -> None:
        start, end, own = span.start, span.end, self._segments.get(span.storage)
        if start == end:
            return
        if not own:
            if new:
                self._segments[span.storage] = new
            return
        if start <= own[0][0] and own[-1][1] <= end:
            own[:] = new
            return
        first, last = (
            bisect.bisect_right(own, start, key=_end),
            bisect.bisect_left(own, end, key=_start),
        )
        before = [(a, start, cell) for a, _, cell in own[first:last][:1] if a < start]
        after = [(end, b, cell) for _, b, cell in own[first:last][-1:] if b > end]
        own[first:last] = [*before, *new, *after]
