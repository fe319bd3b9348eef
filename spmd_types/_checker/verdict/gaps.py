"""Where types were lost in forward, noted on autograd's nodes for backward to find.

Only calls that miss the memo can be gaps, so one that is verified costs nothing here.
"""

from __future__ import annotations

import collections
import itertools
import threading
from collections.abc import Iterable
from typing import Any, Final, NamedTuple

from torch import Tensor

from ..._core.diagnostics.locations import Location
from ..._core.diagnostics.verdict import Doubt
from ..._core.mesh_axis import MeshAxis
from ..._torch.frames import own_code_location
from ..._torch.private import DisableTorchFunction, next_node_number

_KEY: Final = "spmd_types.gaps"
_MOST_STRETCHES: Final = 4096
_clock: Final = itertools.count()


class Gap(NamedTuple):
    """A place on the way. Unless `known` says more, nothing was followed there."""

    doubt: Doubt | None = None
    code: str | None = None
    """That of the error which was found here."""
    known: frozenset[MeshAxis] | None = None
    """For a step that does not communicate, the axes on which it was followed."""


class Sighting(NamedTuple):
    order: int
    location: Location | None
    """None if the cause lies before this step."""


Gaps = dict[Gap, Sighting]


def sighted(gap: Gap, *, is_cause: bool = True, location: Location | None = None) -> Gaps:
    where = location or (own_code_location() if is_cause else None)
    return {gap: Sighting(next(_clock), where)}


def add(gaps: Gaps, more: Gaps) -> None:
    """Of two sightings of one gap, keep the first that has a place."""
    for gap, new in more.items():
        old = gaps.setdefault(gap, new)
        if (new.location is None, new.order) < (old.location is None, old.order):
            gaps[gap] = new


def first_doubt(gaps: Gaps) -> Doubt | None:
    """That of the earliest gap at which nothing was followed."""
    for gap, (_, location) in sorted(gaps.items(), key=lambda each: each[1].order):
        if gap.doubt and gap.known is None:
            return gap.doubt._replace(location=location)
    return None


def mark(tensors: Iterable[Any], gap: Gap, *, is_cause: bool = True) -> None:
    """Gradients that pass through these tensors are not followed."""
    with DisableTorchFunction():
        tracked = [x for x in tensors if isinstance(x, Tensor) and x.requires_grad]
        nodes: list[Any] = [node for x in tracked if (node := x.grad_fn) is not None]
    if nodes:
        gaps = sighted(gap, is_cause=is_cause)
        for node in nodes:
            add(node.metadata.setdefault(_KEY, {}), gaps)


def marks_on(node: Any) -> Gaps | None:
    gaps: Gaps | None = node.metadata.get(_KEY)
    return gaps


class Stretch(NamedTuple):
    """The nodes that a thread made while its checking was off."""

    numbers: range
    communicates: bool
    location: Location | None


class _Unseen(threading.local):
    def __init__(self) -> None:
        self.stretches: collections.deque[Stretch] = collections.deque(maxlen=_MOST_STRETCHES)
        self.since: int | None = 0
        self.communicates = False

    def begin(self) -> None:
        self.since, self.communicates = next_node_number(), False

    def end(self) -> None:
        if self.since is not None and (numbers := range(self.since, next_node_number())):
            self.stretches.append(Stretch(numbers, self.communicates, own_code_location()))
        self.since = None


unseen: Final = _Unseen()
