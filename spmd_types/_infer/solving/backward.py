"""Following the script's own gradients, from each loss to the update that uses them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from ..._core.distributed_calls import POINT_TO_POINT, REDUCING, Kind
from .. import trace
from ..trace import Collective, Effect, Op, Site, Span, Use
from . import flaws
from .axes import Axes, Axis
from .flaws import Flaw
from .flows import Crossing, Flow, Move, Share, crossed, joined
from .forward import Forward
from .memory import Memory
from .norms import StageNorms
from .provenance import Equality
from .walk import Walker


class Update(NamedTuple):
    position: int
    shares: dict[int, Share]
    held: Sequence[trace.Held]
    """Those that have no gradient that was followed."""
    site: Site


@dataclass
class Pass:
    """A call of `backward()`, with those that reentrant checkpoints make inside it."""

    position: int
    site: Site
    fruitful: int = 0
    """A bit for each of them that gave a weight a gradient."""


class _Use(NamedTuple):
    """A weight's last update."""

    passes: int
    is_by_hand: bool


@dataclass
class _Body:
    """A Function's backward."""

    start: trace.BackwardStart
    position: int
    factor: float | None = 1.0
    last_sent: Flow | None = None


class Backward(Walker):
    HANDLERS: ClassVar[Mapping[type, str]] = {
        Op: "_op",
        Collective: "_collective",
        trace.WeightRead: "_weight",
        trace.BackwardStart: "_enter",
        trace.BackwardEnd: "_leave",
        trace.Seed: "_seed",
        trace.Arrival: "_arrive",
        trace.Step: "_step",
        trace.NumberRead: "_number",
        trace.Dependence: "_depend",
    }

    def __init__(self, forward: Forward, equality: Equality, axes: Axes) -> None:
        super().__init__(forward.trace)
        self.forward, self.equality, self._axes = forward, equality, axes
        self.checks_scale = not self.trace.computes_with_dtensors
        """DTensor redistributes below autograd, where no Function shows it."""
        self._memory: Memory[Flow] = Memory()
        self._weights: Memory[int] = Memory()
        self._bodies: list[_Body] = []
        self._in_step: list[dict[int, Share]] = []
        self._at_start: tuple[dict[int, Share], list[trace.Held]] = {}, []
        self._numbers: dict[int, frozenset[Axis]] = {}
        self._of_factor: frozenset[Axis] = frozenset()
        self._by_hand_after: int | None = None
        self._site: Site = None
        self._passes = self._last_update_after = 0
        self._used: dict[int, _Use] = {}
        self.losses_vary: set[frozenset[Axis]] = set()
        """For each kind of loss, where it differs between ranks."""
        self.of_every_weight: Flaw | None = None
        self.updates: list[Update] = []
        self.arrived: set[int] = set()
        self.reduced: dict[int, Share] = {}
        """Each weight's gradient, after its last reduction."""
        self.summed_on: dict[tuple[int, int], frozenset[Axis]] = {}
        """The same, by the weight and the passes that are in it. It may have been a copy."""
        self.updates_masters = False
        """Whether an optimizer holds tensors that stand for weights, or for parts of them."""
        self.updated_elsewhere: dict[int, int] = {}
        """The weights that change after an update in which they had no part, and its position."""
        self._has_received = False
        """Whether a broadcast or a gather has come since the first update began."""
        self.outermost: list[Pass] = []
        self._norms = StageNorms()
        self._no_gradients: dict[int, Site] = {}
        """By storage, what a stage sent that is not a gradient."""
        self.scattered: set[Axis] = set()
        """Where gradients are reduced to their owners."""

    def _read(self, spans: Sequence[Span]) -> Flow | None:
        found = self._memory.read(spans)
        return joined(found, self._site, checks_scale=self.checks_scale) if found else None

    def _write(self, span: Span, flow: Flow | None) -> None:
        if not span.is_dense and (old := self._read([span])):
            kept = {k: v for k, v in old.shares.items() if not flow or k not in flow.shares}
            flow = flow._replace(shares={**kept, **flow.shares}) if flow else old
        self._memory.write(span, flow)

    def _map(self, source: Span, target: Span, change: Callable[[Flow], Flow]) -> None:
        if not self._memory.move(source, target, lambda flow, _: change(flow)):
            flow = self._read([source])
            self._write(target, flow and change(flow))

    def _op(self, op: Op) -> None:
        if self._axes.stages and not self._memory.read(op.reads):
            self._norms.follow(op.reads, op.writes)
        if op.effect is Effect.COPY:
            self._map(op.reads[0], op.writes[0], lambda flow: flow)
            return
        if op.effect is Effect.SCALE and self._memory.segments(op.reads[0]):
            self._scale(op)
            self._of_factor = frozenset()
            return
        self._of_factor = frozenset()
        flow = self._sum(op) if op.effect is Effect.ADD and self._used else self._read(op.reads)
        if flow is None:
            for span in op.writes:
                self._write(span, None)
            return
        if flow.shares and self._is_update_by_hand(op):
            self._use(flow.shares, None, op.site)
            self._weights.write(op.writes[0], self._weights.read(op.reads[:1])[0])
            return
        if self._bodies:
            self._bodies[-1].factor = None
        elif flow.passed and op.effect is not Effect.ADD and not flow.shares:
            reason = "a hook reduces the gradient of an activation behind it"
            flow = flow._replace(
                passed=(), flaw=flow.flaw or flaws.doubt(reason, flow.passed[0].site)
            )
        is_edit = op.writes[0] in op.reads[:1] and all(not x.pending for x in flow.shares.values())
        is_own = bool(self._memory.segments(op.reads[0])) or not self._in_step
        if flow.shares and not (is_own and (op.effect is Effect.ADD or is_edit)):
            # It is a norm or optimizer state, unless an activation shares its weight's gradient.
            if self._axes.stages and op.writes[0].is_scalar and not self._in_step:
                self._norms.begin(op.writes, flow.shares)
            flow = None if self._in_step or op.writes[0].is_scalar else flow._replace(shares={})
        for span in op.writes:
            self._write(span, flow)

    def _sum(self, op: Op) -> Flow | None:
        """A gradient that an update has used may be added to as momentum, and for nothing else."""
        terms = self._memory.read(op.reads)
        fresh = {w for x in terms for w, share in x.shares.items() if not self._is_used(w, share)}
        stale, kept = set(), []
        for term in terms:
            if old := {w for w in fresh & term.shares.keys() if self._is_used(w, term.shares[w])}:
                stale |= {w for w in old if not (op.site and self._used[w].is_by_hand)}
                term = term._replace(shares={w: x for w, x in term.shares.items() if w not in old})
            kept += [term] if term.shares or not old else []
        if not kept:
            return None
        flow = joined(kept, self._site, checks_scale=self.checks_scale)
        flaw = flaws.stale(self._site)
        marked = {w: flow.shares[w]._replace(flaw=flow.shares[w].flaw or flaw) for w in stale}
        return flow._replace(shares={**flow.shares, **marked}) if stale else flow

    def _is_used(self, weight: int, share: Share) -> bool:
        return weight in self._used and share.made_in <= self._used[weight].passes

    def _is_update_by_hand(self, op: Op) -> bool:
        is_candidate = op.effect is Effect.ADD and op.site is not None and not self._in_step
        return is_candidate and bool(self._weights.segments(op.reads[0]))

    def _scale(self, op: Op) -> None:
        varying = self.equality.varying(self.position, *op.reads[1:]) - {self._axes.stages}
        varying |= self._of_factor
        flaw = flaws.scaled_unequally(op.site, varying) if varying and op.site else None
        if self._axes.stages and op.site and self._norms.is_among(op.reads[1:]):
            flaw = flaw or flaws.clipped_by_stage(op.site, self._axes.stages)
        if self._bodies and (body := self._bodies[-1]).factor:
            body.factor = op.factor and body.factor * op.factor

        def scaled(flow: Flow) -> Flow:
            shares = {
                weight: each._replace(
                    scale=each.scale * abs(op.factor or 1), flaw=each.flaw or flaw
                )
                for weight, each in flow.shares.items()
            }
            if shares:
                return flow._replace(shares=shares)
            return flow if factor == 1 else flow._replace(scale=flow.scale * factor)

        # Outside backward, a stage may scale the gradient that it has received.
        factor = abs(op.factor or 1) if self._axes.stages and op.site and not self._bodies else 1
        self._map(op.reads[0], op.writes[0], scaled)

    def _collective(self, call: Collective) -> None:
        body = self._bodies[-1] if self._bodies else None
        if call.kind in POINT_TO_POINT and body is not None:
            if call.kind is Kind.SEND and (sent := self._read(call.reads)):
                body.last_sent = sent._replace(passed=(*sent.passed, call))
            for span in call.writes:
                self._write(span, body.last_sent)
            return
        if call.kind is Kind.RECV:
            self.receive(call, None)
            return
        if self._axes.stages in self._axes.spanned_by(call.group, self.rank):
            self._norms.share(call.writes)
        if call.kind in (Kind.BROADCAST, Kind.ALL_GATHER) and (self.updates or self._in_step):
            self._has_received = True
        change = self._reduction(call)
        if len(call.reads) == len(call.writes) == 1 and call.kind is not Kind.REDUCE_SCATTER:
            self._map(call.reads[0], call.writes[0], change)
        else:
            flow = self._read(call.reads)
            for span in call.writes:
                self._write(span, flow and change(flow))
        if self._in_step and call.is_sum and (flow := self._read(call.writes)):
            self._in_step[-1].update(flow.shares)

    def _reduction(self, call: Collective) -> Callable[[Flow], Flow]:
        axes = self._axes.spanned_by(call.group, self.rank)
        count = math.prod(each.size for each in axes if each != self._axes.stages)

        def reduced(share: Share) -> Share:
            if call.kind not in REDUCING:
                is_gather = call.kind is Kind.ALL_GATHER
                return share._replace(pieces=share.pieces - axes) if is_gather else share
            if mixed := share.pieces & axes:
                return share._replace(flaw=share.flaw or flaws.mixed_pieces(call.site, mixed))
            if not call.is_sum:
                doubt = flaws.doubt("its gradient is reduced other than by a sum", call.site)
                return share._replace(flaw=share.flaw or doubt, pending=share.pending - axes)
            if call.kind is not Kind.ALL_REDUCE:
                self.scattered |= axes
            scale = share.scale * count * call.factor
            if call.kind is Kind.REDUCE_SCATTER:
                share = share._replace(pieces=share.pieces | axes)
            return share._replace(
                scale=scale, pending=share.pending - axes, summed=share.summed | axes
            )

        def change(flow: Flow) -> Flow:
            if len({self.equality.copied_on(weight) & axes for weight in flow.shares}) > 1:
                reason = "this reduces a flat buffer whose copies and shards cannot be told apart"
                doubt = flaws.doubt(reason, call.site)
                shares = {w: x._replace(flaw=x.flaw or doubt) for w, x in flow.shares.items()}
                flow = flow._replace(shares=shares) if call.kind in REDUCING else flow
            if flow.shares:
                shares = {weight: reduced(each) for weight, each in flow.shares.items()}
                for weight, share in shares.items() if call.kind in REDUCING else ():
                    self.reduced[weight], self.summed_on[weight, share.passes] = share, share.summed
                return flow._replace(shares=shares)
            return flow._replace(passed=(*flow.passed, call)) if axes else flow

        return change

    def sent(self, call: Collective) -> Any:
        return [self._read(call.reads)]

    def receive(self, call: Collective, sent: Any) -> None:
        reason = "a gradient comes from a rank that was not followed so far"
        flow = sent[0] if sent else Flow(flaw=flaws.doubt(reason, call.site))
        for span in call.writes:
            self._write(span, flow and flow._replace(shares={}, passed=()))
            self._no_gradients.pop(span.storage, None)
            self._no_gradients.update({} if flow else {span.storage: call.site})

    def _weight(self, read: trace.WeightRead) -> None:
        self._weights.write(read.span, read.weight)
        self._memory.write(read.span, None)
        # It is read again only once it has been written. FSDP writes all that it gathers.
        if self._has_received and read.weight in self.reduced and "FSDP" not in self.trace.wrappers:
            self._note_others_update(read.weight)

    def _note_others_update(self, weight: int) -> None:
        if self.updates and (weight not in self._used or weight in self.updated_elsewhere):
            self.updated_elsewhere.setdefault(weight, self.updates[-1].position)
            self._used[weight] = _Use(self._last_update_after, is_by_hand=False)

    def _number(self, read: trace.NumberRead) -> None:
        self._numbers[id(read)] = self.equality.varying(self.position, read.span) - {
            self._axes.stages
        }

    def _depend(self, dependence: trace.Dependence) -> None:
        for read in dependence.reads:
            axes = self._numbers[id(read)]
            if axes and dependence.use is Use.FACTOR:
                self._of_factor |= axes
            elif axes and dependence.use is Use.RATE:
                self.of_every_weight = flaws.unequal_rates(dependence.site, axes)
            elif axes:
                self.of_every_weight = self.of_every_weight or flaws.conditional(read.site, axes)

    def _seed(self, seed: trace.Seed) -> None:
        self._site, self._passes = seed.site, self._passes + 1
        if not (self._bodies or self._in_step):
            self.outermost.append(Pass(self.position, seed.site))
        if self._memory.segments(seed.gradient):
            return
        if site := self._no_gradients.get(seed.gradient.storage):
            reason = "backward starts from what is received here, which no backward has made"
            self._memory.write(seed.gradient, Flow(flaw=flaws.doubt(reason, site)))
        else:
            self.losses_vary.add(self.equality.varying(self.position, seed.root, seed.gradient))
            self._memory.write(seed.gradient, Flow())

    def _enter(self, start: trace.BackwardStart) -> None:
        self._bodies.append(_Body(start, self.position))
        # After `x + weight`, both get one tensor, of which the weight has taken a copy by now.
        for span in start.given:
            self._map(span, span, lambda flow: flow._replace(shares={}) if flow.shares else flow)

    def _leave(self, end: trace.BackwardEnd) -> None:
        body, call = self._bodies.pop(), self.forward.calls[end.call]
        results = []
        for at, (given, span) in enumerate(zip(call.start.inputs, end.returned, strict=False)):
            if given is not None and span is not None and (flow := self._read([span])):
                if not (end.ran_a_backward or (call.start.is_dtensors and not self.checks_scale)):
                    flow = self._cross(flow, body, at, span, end.site)
                results.append((span, flow._replace(passed=(), shares={})))
        for span, flow in results:
            self._memory.write(span, flow)

    def _cross(self, flow: Flow, body: _Body, at: int, result: Span, site: Site) -> Flow:
        call, varying = self.forward.calls[body.start.call], self.equality.varying
        given, before, after = call.start.inputs[at], call.passes.get(at, ()), flow.passed
        assert given is not None and call.end is not None
        group, power = call.start.recounts or ((), 0)
        recounted = self._axes.spanned_by(group, self.rank) if power else ()
        only_moves = bool(call.factor and body.factor)
        inputs, outputs = varying(call.started_at, given), varying(call.ended_at, *call.end.outputs)
        gradients, results = (
            varying(body.position, *body.start.given),
            varying(self.position, result),
        )
        gives_scalar = all(each.is_scalar for each in call.end.outputs)
        for axis in self._axes.all:
            forward, backward = (
                Move.of(x for x in calls if axis in self._axes.spanned_by(x.group, self.rank))
                for calls in (before, after)
            )
            is_local = forward is backward is Move.NONE
            where = site if is_local else site or call.start.site
            facts = axis in inputs, axis in outputs, axis in gradients, axis in results, only_moves
            own = power * (axis in recounted), gives_scalar, call.start.site
            crossing = Crossing(call.start.name, where, axis, forward, backward, *facts, *own)
            flow = crossed(flow, crossing)
        factor = math.prod(x.factor for x in after) / math.prod(x.factor for x in before)
        if call.factor and body.factor and (before or after):
            factor *= abs(body.factor / call.factor)
        return flow._replace(scale=flow.scale * factor)

    def _arrive(self, arrival: trace.Arrival) -> None:
        self.arrived.add(arrival.weight)
        if self.outermost and not self._in_step:
            self.outermost[-1].fruitful |= 1 << self._passes
        unfollowed = Flow(
            flaw=flaws.doubt("its gradient comes from no loss that was followed", self._site)
        )
        flow = self._read([arrival.gradient]) or unfollowed
        copied = self.equality.copied_on(arrival.weight)
        weight = self.trace.weights[arrival.weight]
        varying = self.equality.varying_gradient(self.position, arrival.gradient)
        varying |= {self._axes.stages} if self._axes.stages else set()
        pending = frozenset(
            axis for axis in copied & varying if axis != self._axes.stages or weight.is_tied
        )
        inside = flow.if_too_small if pending & flow.inside and not weight.is_matrix else None
        share = Share(
            flow.scale, pending, frozenset(), flow.inside, flow.flaw, inside, flow.if_too_large
        )._replace(passes=1 << self._passes)
        result = flow._replace(passed=(), shares={arrival.weight: share})
        for call in flow.passed:  # In a hook on the weight.
            result = self._reduction(call)(result)
        self._memory.write(arrival.gradient, result)

    def _step(self, step: trace.Step) -> None:
        spans = [each.gradient for each in step.held if each.gradient]
        shares = {w: x for flow in self._memory.read(spans) for w, x in flow.shares.items()}
        bare: list[trace.Held] = []
        for held in step.held:
            own = self._read([held.gradient] if held.gradient else [])
            bare += [held] * (not (own and own.shares))
            if own and own.shares and held.weight is None and held.name is None:
                self.updates_masters = True
            # A flat buffer has lent it the others' shares too.
            for weight, share in own.shares.items() if own else ():
                if held.name in self.trace.weights[weight].names:
                    shares[weight] = share
        if not step.is_end:
            self._in_step.append({})
            self._at_start = shares, bare
            return
        reduced = self._in_step.pop() if self._in_step else {}
        shares, bare = (shares, bare) if shares else self._at_start
        shares |= {w: x for w, x in reduced.items() if w not in shares or shares[w].pending}
        if self._in_step:  # The optimizer around this one accounts for it.
            self._in_step[-1].update(shares)
        else:
            self._use(shares, bare, step.site)

    def _use(
        self, shares: Mapping[int, Share], held: Sequence[trace.Held] | None, site: Site
    ) -> None:
        passes, is_by_hand = self._passes, held is None
        self._last_update_after = passes
        self._norms.clear()
        if not is_by_hand or self._by_hand_after != passes:
            self.updates.append(Update(self.position, {}, held or (), site))
        for weight, share in shares.items():
            if self._is_used(weight, share) and self._used[weight].passes < passes:
                share = share._replace(flaw=flaws.stale(site))
            self.updates[-1].shares[weight] = share
            self._used[weight] = _Use(passes, is_by_hand)
        self._by_hand_after = passes if is_by_hand else None
