"""Where the indices of each lookup came from, before a rank shifted and masked them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Final

from ..trace import Effect, Op, Span

INDEX_BYTES: Final = 8
UNKNOWN_ROOTS: Final = frozenset({0})
"""All ranks count as sharing these."""
_SMALLEST_ROOT_BYTES: Final = 4


class IndexRoots:
    def __init__(self, number: Callable[[Span], int]) -> None:
        self._number = number
        self._written: dict[int, tuple[int, frozenset[int]]] = {}
        """By storage, where its last write began, and the numbers of the tensors behind that."""
        self.of_lookups: dict[int, frozenset[int]] = {}
        """By position in the trace."""

    def note(self, position: int, op: Op) -> None:
        if op.effect is Effect.SELECT and op.reads[1:] and op.reads[1].itemsize == INDEX_BYTES:
            self.of_lookups[position] = self._roots(op.reads[1])
        for span in (each for each in op.writes if each.itemsize == INDEX_BYTES):
            given = [x for x in op.reads if x.itemsize >= _SMALLEST_ROOT_BYTES and not x.is_scalar]
            if given:
                self._written[span.storage] = (
                    span.start,
                    frozenset().union(*map(self._roots, given)),
                )
            elif op.reads or span.storage in self._written:
                self.forget([span])

    def forget(self, spans: Iterable[Span]) -> None:
        """As after a collective, which may have sorted the indices by their owners."""
        self._written.update(
            {x.storage: (-1, UNKNOWN_ROOTS) for x in spans if x.itemsize == INDEX_BYTES}
        )

    def _roots(self, span: Span) -> frozenset[int]:
        if span.storage not in self._written:
            return frozenset({self._number(span)})
        start, roots = self._written[span.storage]
        return frozenset(each and hash((each, span.start - start)) for each in roots)
