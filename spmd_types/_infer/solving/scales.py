"""Whether the gradients of one update are all the same multiple of the true ones."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Final

from ..._core.diagnostics.codes import Code
from ..trace import Site
from . import flaws
from .axes import Axis
from .flaws import Flaw
from .flows import Share, is_same_scale
from .provenance import Equality

# In weights. As in `verify`, a multiple that a script is likely to mean has a head start.
_VOTES_FOR_MEAN: Final = 3
_VOTES_FOR_SUM: Final = 1.5


class Scales:
    def __init__(
        self, shares: Mapping[int, Share], equality: Equality, axes: Sequence[Axis], site: Site
    ) -> None:
        self._shares, self._equality, self._axes, self._site = shares, equality, axes, site
        self._mean = 1 / math.prod(each.size for each in axes)
        self.common: float | None = None

    def flaws_besides(self, known: Mapping[int, Flaw | None]) -> dict[int, Flaw]:
        """For the weights that have no flaw in `known`."""
        multiples = {w: self._multiple(w) for w, flaw in known.items() if flaw is None}
        votes: dict[float, float] = defaultdict(float)
        for weight, multiple in multiples.items():
            is_suspect = self._shares[weight].if_too_large is not None
            votes[float(f"{multiple:.4g}")] += 0 if is_suspect else self._votes_of(weight)
        common = max(votes, key=lambda x: votes[x] and votes[x] + self._head_start(x), default=1.0)
        self.common = common if multiples else None
        found = dict(self._departures(multiples, common))
        agreeing = multiples.keys() - found.keys()
        rivals = [w for w in known.keys() - agreeing if self._is_rival(w, known[w], common)]
        if rivals and not self._is_certain(common, agreeing, rivals):
            codes = {each.code for each in (*known.values(), *found.values()) if each}
            doubt = flaws.no_common_scale(self._site, has_error=Code.WRONG_GRADIENT in codes)
            found |= dict.fromkeys(agreeing, doubt)
        return found

    def _multiple(self, weight: int) -> float:
        """Of the gradient of the sum of the ranks' losses."""
        copies = self._equality.copied_on(weight).intersection(self._axes)
        return self._shares[weight].scale / math.prod(each.size for each in copies)

    def _votes_of(self, weight: int) -> int:
        return 1 + bool(self._equality.copied_on(weight))

    def _head_start(self, multiple: float) -> float:
        if is_same_scale(multiple, self._mean):
            return _VOTES_FOR_MEAN
        return _VOTES_FOR_SUM if is_same_scale(multiple, 1) else 0

    def _is_rival(self, weight: int, flaw: Flaw | None, common: float) -> bool:
        """Whether it may have the multiple that is meant. One that lacks a share has none."""
        share = self._shares[weight]
        is_explained = (flaw.code and not flaw.is_of_scale) if flaw else share.if_too_large
        return not ((is_explained or share.pending) and is_same_scale(common, self._mean))

    def _is_certain(self, common: float, agreeing: Iterable[int], rivals: Iterable[int]) -> bool:
        """Whether it would still win clearly if the rivals all had the likeliest other multiple."""
        own = self._head_start(common)
        theirs = _VOTES_FOR_SUM if own == _VOTES_FOR_MEAN else _VOTES_FOR_MEAN
        lead = sum(map(self._votes_of, agreeing)) + own - sum(map(self._votes_of, rivals)) - theirs
        return lead > 1

    def _departures(
        self, multiples: Mapping[int, float], common: float
    ) -> Iterator[tuple[int, Flaw]]:
        sizes = range(1, len(self._axes) + 1)
        subsets = [each for size in sizes for each in itertools.combinations(self._axes, size)]
        for weight, multiple in multiples.items():
            if not is_same_scale(multiple, common):
                ratio = multiple / common
                count = max(ratio, 1 / ratio)
                fits = (x for x in subsets if is_same_scale(math.prod(a.size for a in x), count))
                if axes := next(fits, None):
                    blame = self._shares[weight].if_too_large if ratio > 1 else None
                    yield (
                        weight,
                        blame or flaws.other_scale(self._site, float(f"{ratio:.4g}"), axes),
                    )
                else:
                    reason = "its gradient is scaled differently from the other parameters'"
                    yield weight, flaws.doubt(reason, self._site)
