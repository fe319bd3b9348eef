"""Patterns of rank offsets, as (size, stride) factors with the outermost first."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import TypeAlias

Factors: TypeAlias = tuple[tuple[int, int], ...]


def coalesce(factors: Iterable[tuple[int, int]]) -> Factors:
    """The normal form: no factor of size 1, and contiguous factors merged."""
    merged: list[tuple[int, int]] = []
    for count, stride in sorted((f for f in factors if f[0] > 1), key=lambda f: f[1]):
        if merged and merged[-1][0] * merged[-1][1] == stride:
            merged[-1] = (merged[-1][0] * count, merged[-1][1])
        else:
            merged.append((count, stride))
    return tuple(reversed(merged))


def size(factors: Factors) -> int:
    return math.prod(count for count, _ in factors)


def orthogonal(factors: Iterable[tuple[int, int]]) -> bool:
    """Whether each stride exceeds every offset that the smaller strides reach together."""
    reach = 0
    for count, stride in sorted(factors, key=lambda f: f[1]):
        if stride <= reach:
            return False
        reach += (count - 1) * stride
    return True


def from_ranks(ranks: Iterable[int]) -> Factors | None:
    """The grid that `ranks` form, or None if they form none."""
    points = sorted(ranks)
    factors = []
    while len(points) > 1:
        stride = points[1] - points[0]
        count = 2
        while count < len(points) and points[count] - points[count - 1] == stride:
            count += 1
        starts = points[::count]
        if not stride or points != [start + i * stride for start in starts for i in range(count)]:
            return None
        factors.append((count, stride))
        points = starts
    return coalesce(factors)


@functools.lru_cache(maxsize=4096)
def within(inner: Factors, outer: Factors) -> bool:
    """Whether every offset of `inner` is an offset of `outer`."""
    if size(inner) > size(outer):
        return False
    reached = [0] * len(outer)
    for count, stride in inner:
        step = _coordinates(stride, outer)
        if step is None:
            return False
        reached = [at + (count - 1) * by for at, by in zip(reached, step, strict=True)]
    if all(at < count for at, (count, _) in zip(reached, outer, strict=True)):
        return True
    if _coordinates(sum((count - 1) * stride for count, stride in inner), outer) is None:
        return False
    # A factor that carries from one factor of `outer` into the next. No mesh builds such an axis,
    # and the search stops at the first offset that is missing.
    offsets = itertools.product(*(range(0, count * stride, stride) for count, stride in inner))
    return all(_coordinates(sum(parts), outer) is not None for parts in offsets)


def _coordinates(offset: int, factors: Factors) -> Sequence[int] | None:
    digits = []
    for count, stride in factors:
        digit, offset = divmod(offset, stride)
        if digit >= count:
            return None
        digits.append(digit)
    return None if offset else digits
