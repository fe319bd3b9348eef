"""What is known of a gradient, and what a Function's backward does to that.

The aim is the gradient of the sum of the ranks' losses. Where a tensor varies on an axis, each
rank's gradient should be `scale` times its true one. Where it is equal, that need only hold of the
sum over the ranks. Autograd keeps this true through every op that makes no collective.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ..._core.distributed_calls import POINT_TO_POINT, REDUCING, Kind
from ..trace import Collective, Site
from . import flaws
from .axes import Axis
from .flaws import Flaw


class Share(NamedTuple):
    """A gradient that has reached its weight."""

    scale: float
    pending: frozenset[Axis]
    """Where the weight has copies, and the gradient is only this rank's part."""
    summed: frozenset[Axis]
    inside: frozenset[Axis]
    flaw: Flaw | None
    blame: Flaw | None = None
    """What to blame, should it still be pending at the update."""
    if_too_large: Flaw | None = None
    passes: int = 0
    """A bit for each backward pass that added to it."""
    pieces: frozenset[Axis] = frozenset()
    """Where it has been scattered, so that each rank holds another part."""

    @property
    def made_in(self) -> int:
        """The last of those passes."""
        return self.passes.bit_length() - 1


class Flow(NamedTuple):
    scale: float = 1.0
    inside: frozenset[Axis] = frozenset()
    """Where a Function has handed each rank the whole gradient, as one at a shard's exit does."""
    flaw: Flaw | None = None
    if_too_small: Flaw | None = None
    if_too_large: Flaw | None = None
    """What to blame, should it meet a gradient of another scale."""
    passed: tuple[Collective, ...] = ()
    """In the backward of the running Function, or else in a hook."""
    shares: Mapping[int, Share] = {}


def is_same_scale(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=1e-3)


def joined(flows: Sequence[Flow], site: Site, *, checks_scale: bool) -> Flow:
    """Gradients that are added together, or laid side by side."""
    first = flows[0]
    if all(each is first for each in flows):
        return first
    flaw = next(filter(None, (each.flaw for each in flows)), None)
    moving = [each for each in flows if not each.shares] or [first]
    small, large = (pick(moving, key=lambda each: each.scale) for pick in (min, max))
    if checks_scale and not is_same_scale(small.scale, large.scale):
        mixed = flaws.doubt("gradients with different multiples of a group's size meet", site)
        flaw = flaw or large.if_too_large or small.if_too_small or mixed
    shares: dict[int, Share] = {}
    for each in flows:
        for weight, share in each.shares.items():
            known = shares.get(weight)
            shares[weight] = share if known is None else _added(known, share, site, checks_scale)
    passed = tuple({id(call): call for each in flows for call in each.passed}.values())
    inside = frozenset[Axis].intersection(*(each.inside for each in moving))
    return large._replace(flaw=flaw, passed=passed, shares=shares, inside=inside)


def _added(old: Share, new: Share, site: Site, checks_scale: bool) -> Share:
    flaw = old.flaw or new.flaw
    if checks_scale and not is_same_scale(old.scale, new.scale) and not flaw:
        small, large = sorted((old, new), key=lambda each: each.scale)
        again = large.summed - small.summed
        unclear = flaws.doubt("its parts have different multiples of a group's size", site)
        flaw = flaws.counted_again(site, again) if again else unclear
    return Share(
        old.scale,
        old.pending | new.pending,
        old.summed | new.summed,
        old.inside,
        flaw,
        old.blame or new.blame,
        passes=old.passes | new.passes,
        pieces=old.pieces & new.pieces,
    )


class Move(enum.Enum):
    """What a Function's collectives on one axis amount to."""

    NONE = enum.auto()
    SUM = enum.auto()
    GATHER = enum.auto()
    EXCHANGE = enum.auto()
    OTHER = enum.auto()

    @staticmethod
    def of(calls: Iterable[Collective]) -> Move:
        """A maximum only steadies a softmax."""
        kinds = [each.kind for each in calls if each.is_sum or each.kind not in REDUCING]
        if not kinds:
            return Move.NONE
        if all(each in (Kind.ALL_REDUCE, Kind.REDUCE_SCATTER) for each in kinds):
            return Move.SUM
        if all(each is Kind.ALL_GATHER for each in kinds):
            return Move.GATHER
        is_exchange = all(each is Kind.ALL_TO_ALL or each in POINT_TO_POINT for each in kinds)
        return Move.EXCHANGE if is_exchange else Move.OTHER


class Crossing(NamedTuple):
    """One input of a Function, on one axis."""

    name: str
    site: Site
    axis: Axis
    forward: Move
    backward: Move
    input_varies: bool
    output_varies: bool
    gradient_varies: bool
    result_varies: bool
    only_moves: bool
    recounts: int
    gives_scalar: bool
    applied_at: Site


def crossed(flow: Flow, crossing: Crossing) -> Flow:
    """The gradient of that input, given `flow` for what backward was handed."""
    name, site, axis, forward, backward = crossing[:5]
    if forward is backward is Move.NONE:
        is_alike = not (crossing.input_varies or crossing.output_varies or crossing.gradient_varies)
        if crossing.recounts and not (crossing.input_varies or crossing.gradient_varies):
            return flow._replace(scale=flow.scale * axis.size**crossing.recounts)
        if crossing.recounts or (is_alike and crossing.result_varies):
            reason = f"the backward of `{name}` treats the ranks of {{axes}} differently"
            return _flawed(flow, flaws.doubt(reason, site, [axis]))
        stands_ready = crossing.only_moves and crossing.gradient_varies and axis in flow.inside
        if stands_ready and not crossing.input_varies and site is not None:
            return flow._replace(if_too_small=flaws.never_summed(name, site, axis))
        return flow
    if backward is Move.SUM and not crossing.gradient_varies and crossing.only_moves:
        flow = flow._replace(if_too_large=flaws.summed_twice(name, site, axis))
    if forward is Move.NONE and backward in (Move.SUM, Move.GATHER):
        if crossing.input_varies:
            return _flawed(flow, flaws.sums_different_inputs(name, site, axis))
        scale, inside = flow.scale * axis.size, flow.inside - {axis}
        return flow._replace(scale=scale, inside=inside, if_too_small=None)
    if forward in (Move.SUM, Move.GATHER) and backward is Move.NONE:
        is_whole = not (crossing.output_varies or crossing.gradient_varies)
        if not is_whole and (crossing.input_varies or forward is Move.GATHER):
            if forward is Move.SUM and crossing.output_varies and not crossing.only_moves:
                return _flawed(flow, flaws.unequal_results(name, site, axis))
            # The gradient may differ only because a sum was left out on its way here.
            cause = flow.if_too_small if axis in flow.inside else None
            if cause is not None and axis in cause.axes:
                return _flawed(flow, cause)
            return _flawed(flow, flaws.keeps_own_share(name, site, axis))
        # A term of the loss that is summed so may be meant to count once.
        lacking = flaws.never_summed(None, crossing.applied_at, axis)
        blame = None if crossing.gives_scalar else lacking
        scale, inside = flow.scale / axis.size, flow.inside | {axis}
        return flow._replace(scale=scale, inside=inside, if_too_small=blame)
    is_dual = (
        (forward in (Move.SUM, Move.GATHER) and backward is Move.SUM)
        or (forward is Move.SUM and backward is Move.GATHER and crossing.output_varies)
        or forward is backward is Move.EXCHANGE
    )
    if is_dual:  # Behind a sum, no ranks' shares are still waiting for one.
        is_settled = backward is Move.SUM and flow.if_too_small and axis in flow.if_too_small.axes
        return flow._replace(if_too_small=None) if is_settled else flow
    if backward is Move.NONE and forward is Move.EXCHANGE:
        return _flawed(flow, flaws.not_sent_back(name, site, axis))
    reason = f"the collectives of `{name}` on {{axes}} are no pair of duals that is known"
    return _flawed(flow, flaws.doubt(reason, site, [axis]))


def _flawed(flow: Flow, flaw: Flaw) -> Flow:
    return flow._replace(flaw=flow.flaw or flaw)
