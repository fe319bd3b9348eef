"""The norms of a pipeline stage's gradients that the other stages have not added to."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ..trace import Span


class StageNorms:
    def __init__(self) -> None:
        self._weights: dict[int, frozenset[int]] = {}
        """By storage, those whose gradients are behind it."""

    def begin(self, spans: Sequence[Span], weights: Iterable[int]) -> None:
        self._weights.update(dict.fromkeys((each.storage for each in spans), frozenset(weights)))

    def follow(self, reads: Sequence[Span], writes: Sequence[Span]) -> None:
        if self._weights and (behind := self._behind(reads)):
            self.begin(writes, behind | self._behind(writes))

    def share(self, spans: Sequence[Span]) -> None:
        for each in spans:
            self._weights.pop(each.storage, None)

    def clear(self) -> None:
        self._weights.clear()

    def is_among(self, spans: Sequence[Span]) -> bool:
        """The norm of a single weight is the same wherever that lies."""
        return len(self._behind(spans)) > 1

    def _behind(self, spans: Sequence[Span]) -> frozenset[int]:
        return frozenset().union(*(self._weights.get(each.storage, ()) for each in spans))
