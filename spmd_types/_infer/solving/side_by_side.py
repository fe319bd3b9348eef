"""What should differ between ranks and does not, and what should not and does."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Mapping

from ..._core.diagnostics.codes import Code
from ..._core.diagnostics.diagnostic import Diagnostic
from ..._core.diagnostics.verdict import listed
from ..trace import Arrival, Divisor, Effect, Op, Seed, Site, State, Trace, WeightRead
from .axes import Axes, Axis
from .backward import Backward


def _finding(code: Code, message: str, site: Site, note: str, advice: str) -> Diagnostic:
    return Diagnostic(code.id, code.severity, message, site, (note,), advice)


class SideBySide:
    def __init__(self, backward: Backward, axes: Axes) -> None:
        self._backward, self._axes, self._equality = backward, axes, backward.equality
        forward, self._events = backward.forward, backward.trace.events
        self._sources = forward.sources_of_losses()
        joined = {x for call in forward.joins for x in axes.spanned_by(call.group, backward.rank)}
        self._apart = frozenset(axes.within_stage) - joined
        """Where the ranks exchange no activations."""
        copied = [self._equality.copied_on(each) for each in backward.arrived]
        self._replicas = self._apart.intersection(*copied)
        seeds = [(at, x) for at in forward.seeds if isinstance(x := self._events[at], Seed)]
        self._varying = frozenset(x for at, s in seeds for x in self._equality.varying(at, s.root))
        # A loss may have been averaged in place, for the log.
        arrivals = ((at, x) for at, x in enumerate(self._events) if type(x) is Arrival)
        self._varying = self._varying.union(
            *(self._equality.varying(at, x.gradient) for at, x in arrivals)
        )
        self._site = seeds[0][1].site if seeds else None

    def findings(self, traces: Mapping[int, Trace]) -> Iterator[Diagnostic]:
        if self._backward.arrived:
            yield from self._same_batch()
            yield from self._same_draws()
            yield from self._state_that_parts()
            yield from self._own_weights()
            yield from self._discarded_passes()
            yield from self._unequal_divisors(traces)

    def _same_batch(self) -> Iterator[Diagnostic]:
        if axes := self._replicas - self._varying:
            yield _finding(
                Code.SAME_BATCH,
                f"{self._axes.name(axes)} hold the same weights and read the same data",
                self._site,
                "so they repeat each other's work, and a missing reduction between them would "
                "not show",
                "give each its own part of the data: use a DistributedSampler, or add the "
                "data-parallel rank\nto the seed",
            )

    def _same_draws(self) -> Iterator[Diagnostic]:
        by_site: dict[tuple[Effect, Site], frozenset[Axis]] = {}
        for at in self._sources:
            if isinstance(op := self._events[at], Op) and not op.writes[0].is_scalar:
                alike = by_site.get((op.effect, op.site), self._replicas & self._varying)
                by_site[op.effect, op.site] = alike - self._equality.varying(at, op.writes[0])
        for effect, code, what in (
            (Effect.DRAW, Code.SAME_NOISE, "random numbers"),
            (Effect.MASK, Code.SAME_MASKS, "dropout masks"),
        ):
            found = [(site, x) for (kind, site), x in by_site.items() if x and kind is effect]
            for site, axes in found[:1]:
                yield _finding(
                    code,
                    f"{self._axes.name(axes)} draw the same {what} for different data",
                    site,
                    "their generators are seeded alike, and stay in step",
                    "once the model is built, seed each rank's generator differently: "
                    "torch.manual_seed(seed + dp_rank)",
                )

    def _state_that_parts(self) -> Iterator[Diagnostic]:
        firsts = {x.name: at for at in self._sources if isinstance(x := self._events[at], State)}
        parted: dict[str, tuple[State, frozenset[Axis]]] = {}
        for at, state in enumerate(self._events if firsts else ()):
            if isinstance(state, State) and state.name in firsts:
                first = self._events[firsts[state.name]]
                assert isinstance(first, State)
                before = self._equality.varying(firsts[state.name], first.span)
                if axes := self._equality.varying(at, state.span) - before & self._apart:
                    parted.setdefault(state.name, (state, axes))
        for kind, code in (("parameter", Code.COPIES_PART), ("buffer", Code.STATE_PARTS)):
            own = {k: v for k, v in parted.items() if v[0].is_parameter == (kind == "parameter")}
            for state, axes in list(own.values())[:1]:
                yield _finding(
                    code,
                    f"the copies of the {kind}{'s' * (len(own) > 1)} {listed(own)} would drift "
                    "apart",
                    state.written_at or self._site,
                    f"it starts equal on {self._axes.name(axes)}, and the loss reads it in "
                    "training",
                    "all-reduce what it is updated with, so that every rank makes the same update",
                )

    def _own_weights(self) -> Iterator[Diagnostic]:
        backward = self._backward
        shares = {w: share for update in backward.updates for w, share in update.shares.items()}
        found: dict[int, frozenset[Axis]] = {}
        for weight, share in shares.items():
            axes = self._apart - self._equality.copied_on(weight) - share.summed
            for group in backward.forward.gathered.get(weight, ()):
                axes -= self._axes.spanned_by(group, backward.rank)
            if axes and not backward.trace.weights[weight].sharded_over:
                found[weight] = axes
        for weight, axes in list(found.items())[:1]:
            names = listed(name for each in found for name in backward.trace.weights[each].names)
            yield _finding(
                Code.UNRELATED_WEIGHTS,
                f"{self._axes.name(axes)} each train their own {names}",
                backward.trace.weights[weight].site or self._site,
                "the values differ from the start, and no activation or gradient joins them",
                "if they are meant to be copies, put them inside DDP or FSDP,\nor else broadcast "
                "them and average their gradients",
            )

    def _discarded_passes(self) -> Iterator[Diagnostic]:
        """Between two updates. Before the first, a pass may only warm up."""
        backward = self._backward
        used = 0
        for share in (each for x in backward.updates for each in x.shares.values()):
            used |= share.passes
        for before, update in itertools.pairwise(backward.updates):
            window = [
                x for x in backward.outermost if before.position < x.position < update.position
            ]
            sites = {each.site for each in window if each.fruitful & used}
            dropped = [
                x for x in window if x.fruitful and not x.fruitful & used and x.site in sites
            ]
            rest = self._events[dropped[0].position : update.position] if dropped else ()
            # If weights change meanwhile, as under SAM, the gradient may have served for that.
            is_moved = "FSDP" not in backward.trace.wrappers and WeightRead in map(type, rest)
            if dropped and not is_moved:
                yield _finding(
                    Code.DISCARDED_GRADIENT,
                    f"the gradients of {len(dropped)} of {len(window)} backward passes are cleared "
                    "before any update receives them",
                    dropped[0].site,
                    "so the update learns nothing from those microbatches",
                    "clear the gradients once for each update, not before each microbatch",
                )
                return

    def _unequal_divisors(self, traces: Mapping[int, Trace]) -> Iterator[Diagnostic]:
        ours = _divisors(self._backward.trace)
        for axis in self._axes.within_stage:
            theirs = _divisors(traces[axis.neighbour_of(self._backward.rank)])
            for a, b in zip(ours, theirs, strict=False):
                if a.site == b.site and a.value != b.value:
                    yield _finding(
                        Code.UNEQUAL_DIVISORS,
                        "each rank divides its loss by a count of its own",
                        a.site,
                        f"two of {self._axes.name([axis])} divide by {a.value:g} and {b.value:g}",
                        "sum the loss, and divide it by the count over all ranks; if gradients are "
                        "then averaged,\nmultiply it by the number of ranks too",
                    )
                    return


def _divisors(trace: Trace) -> list[Divisor]:
    return [each for each in trace.events if isinstance(each, Divisor)]


def equal_shards(names: Collection[str], site: Site, where: str) -> Diagnostic:
    return _finding(
        Code.EQUAL_START,
        f"the shards of {listed(names)} start equal on {where}",
        site,
        "shards that start equal, and see the same input, learn the same and stay equal",
        "draw each shard from a seed of its own, or draw the whole weight and slice it;\n"
        "if they are copies, sum their gradients",
    )
