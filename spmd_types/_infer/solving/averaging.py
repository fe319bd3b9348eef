"""Weights that follow each rank's own gradient, and are then made equal again, as in local SGD."""

from __future__ import annotations

from collections.abc import Iterator

from ..._core.distributed_calls import Kind
from ..trace import Arrival, Collective, Site, WeightRead
from .axes import Axes, Axis
from .backward import Backward


def averaged_weights(backward: Backward, axes: Axes) -> Iterator[tuple[int, Site]]:
    """Each with the last all-reduce before it is found equal."""
    apart: dict[int, frozenset[Axis]] = {}
    parting = {x.position: x for x in backward.updates if any(s.pending for s in x.shares.values())}
    sums: dict[Axis, Site] = {}
    for position, event in enumerate(backward.trace.events if parting else ()):
        if position in parting:
            apart |= {w: x.pending for w, x in parting[position].shares.items() if x.pending}
        if type(event) is Arrival:
            sums = {}
        elif type(event) is Collective and event.kind is Kind.ALL_REDUCE and event.is_sum:
            spanned = (
                () if event.reads[0].is_scalar else axes.spanned_by(event.group, backward.rank)
            )
            sums |= dict.fromkeys(spanned, event.site)
        elif type(event) is WeightRead and (pending := apart.get(event.weight)):
            equal = sums.keys() - backward.equality.varying(position, event.span)
            if pending <= equal:
                yield event.weight, sums[min(pending)]
