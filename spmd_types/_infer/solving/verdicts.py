"""From the gradients that one stage's updates use to a flaw, or none, for each of its weights."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

from ..trace import Collective, Group, Site, WeightRead
from . import flaws
from .averaging import averaged_weights
from .axes import Axes, Axis
from .backward import Backward, Update
from .flaws import Circumstance, Flaw
from .flows import Share
from .forward import Exit
from .reach import left_behind
from .scales import Scales


class StageVerdicts:
    def __init__(self, backward: Backward, axes: Axes) -> None:
        self._backward, self._axes = backward, axes
        self._forward, self._equality = backward.forward, backward.equality
        self.trace, self._weights = backward.trace, backward.trace.weights
        self.flaws: dict[str, Flaw | None] = {}
        """By name, for all that is trained."""
        self.multiples: list[float | None] = []
        """The common one of each update."""
        self._summed = {x for u in backward.updates for s in u.shares.values() for x in s.summed}
        self._of_every_weight = self._unequal_batches() or backward.of_every_weight
        self._averaged = dict(averaged_weights(backward, axes))
        for update in backward.updates:
            self._judge(update)
        self._judge_other_ranks_parts()
        self._find_cuts()
        self._find_partings()
        self._find_lost_updates()
        for update in backward.updates:
            self._account_for_the_rest(update)

    def hidden_shards(self) -> Iterator[tuple[Axis, int]]:
        """Weights that start equal, but are used as shards and whose gradients are not summed."""
        shares = {w: s for update in self._backward.updates for w, s in update.shares.items()}
        found = set()
        for weight, share in shares.items():
            for axis in self._undecided(weight, share) & (share.pending | share.inside):
                exits = self._forward.exits[weight] if weight in self._forward.applied else ()
                if any(self._is_exit(weight, share, axis, each) for each in exits):
                    found.add((axis, weight))
        for weight, share in shares.items():
            beside = self._forward.beside.get(weight)
            is_scalar = math.prod(self._weights[weight].shape) == 1
            matrices = beside.matrices if beside and beside.is_bias and not is_scalar else ()
            # Beside shards that differ, only a constant is equal by chance.
            unequal = () if self._weights[weight].is_random else matrices
            for axis in self._undecided(weight, share):
                is_beside_shard = any(self._varies(each, axis) for each in unequal)
                if is_beside_shard or any((axis, each) in found for each in matrices):
                    found.add((axis, weight))
        return iter(found)

    def _undecided(self, weight: int, share: Share) -> frozenset[Axis]:
        declared = self._declared(self._weights[weight].copied_over)
        return self._equality.copied_on(weight) - share.summed - declared - {self._axes.stages}

    def _declared(self, groups: Iterable[Group]) -> frozenset[Axis]:
        return frozenset(x for g in groups for x in self._axes.spanned_by(g, self.trace.rank))

    def _varies(self, weight: int, axis: Axis) -> bool:
        return axis not in self._equality.copied_on(weight)

    def _is_exit(self, weight: int, share: Share, axis: Axis, way_out: Exit) -> bool:
        """Equal shards give equal results, unless each masks its own, as an embedding's do."""
        position, call, joins_two = way_out
        if axis not in self._axes.spanned_by(call.group, self.trace.rank):
            return False
        is_pair = joins_two and axis in share.inside
        is_split = call.is_sum and (weight in self._forward.lookups or is_pair)
        return is_split or axis not in self._equality.varying(position, *call.reads)

    def _note(self, weight: int, flaw: Flaw | None) -> None:
        if flaw and flaw.code and flaw.axes & self._blurred():
            reason = "flat buffers hide which of its neighbours' weights are copies on {axes}"
            flaw = flaws.doubt(reason, flaw.site, flaw.axes)
        if flaw and flaw.is_of_scale and len(self._backward.losses_vary) > 1:
            reason = "its scale rests on how often a loss counts that several ranks hold"
            flaw = flaws.doubt(reason, flaw.site)
        for name in self._weights[weight].names:
            known = self.flaws.get(name)
            if known is None or (flaw and flaw.code and not known.code):
                self.flaws[name] = flaw

    def _blurred(self) -> frozenset[Axis]:
        return frozenset(
            axis
            for axis in self._equality.blurred
            for weight in self._backward.arrived
            if self._varies(weight, axis)
            and self._weights[weight].names[0] not in self._equality.unblurred
            and axis not in self._declared(self._weights[weight].sharded_over)
        )

    def _judge(self, update: Update) -> None:
        found = {w: self._flaw_of(w, share, update.site) for w, share in update.shares.items()}
        if self._backward.checks_scale:
            scales = Scales(update.shares, self._equality, self._axes.within_stage, update.site)
            found.update(scales.flaws_besides(found))
            self.multiples.append(scales.common)
        unsummed = {axis for each in update.shares.values() for axis in each.pending}
        for weight, flaw in found.items():
            if flaw and flaw.is_of_factor and flaw.axes <= unsummed:
                flaw = flaws.behind_another(update.site)
            self._note(weight, flaw or self._of_every_weight)

    def _judge_other_ranks_parts(self) -> None:
        """Under ZeRO, this rank reduces the gradients of weights that other ranks update."""
        backward = self._backward
        rest = backward.arrived.difference(*(each.shares for each in backward.updates))
        if not (backward.updates_masters and rest & backward.reduced.keys()):
            rest &= backward.updated_elsewhere.keys()
        for weight in sorted(rest):
            site, share = backward.updates[0].site, backward.reduced.get(weight)
            lost = flaws.doubt("this rank neither reduces its gradient nor updates it", site)
            flaw = self._flaw_of(weight, share, site) if share else lost
            self._note(weight, flaw or self._of_every_weight)

    def _unequal_batches(self) -> Flaw | None:
        """Each rank's indices differ anyway, as it masks those of the others' rows."""
        for weight, position in self._forward.lookups.items():
            for _, call, _ in self._forward.exits[weight][:1]:
                axes = self._declared([call.group] * call.is_sum).intersection(
                    self._axes.within_stage
                )
                shards = (x for x in axes if self._varies(weight, x))
                if apart := [x for x in shards if self._equality.looks_up_apart(position, x)]:
                    return flaws.unequal_batches(call.site, apart)
        return None

    def _flaw_of(self, weight: int, share: Share, site: Site) -> Flaw | None:
        entry, stages = self._weights[weight], self._axes.stages
        # A norm differs between ranks whose gradients do.
        is_effect = share.flaw and share.flaw.is_of_factor and share.flaw.axes <= share.pending
        if share.flaw and share.flaw.code and not is_effect:
            return share.flaw
        if mixed := share.summed - self._equality.copied_on(weight):
            return share.flaw or flaws.oversummed(site, mixed)
        if stages is not None and stages in share.pending:
            return flaws.unsummed_tie(site, stages)
        if not share.pending:
            return share.flaw or self._doubt_of_flat(weight, site)
        if weight in self._averaged:
            return flaws.averaged_instead(self._averaged[weight])
        if share.pending & self._declared(entry.copied_over):
            return flaws.unsummed_dtensor(site, share.pending)
        beside = self._forward.beside.get(weight)
        is_beside_shard = beside and all(
            any(self._varies(each, axis) for each in beside.matrices) for axis in share.pending
        )
        exits = {x for e in self._forward.exits[weight] for x in self._declared([e.call.group])}
        if is_beside_shard or share.pending <= exits or self._is_in_expert(weight, share.pending):
            return flaws.doubt(
                "it starts equal on {axes} and nothing sums its gradient there, but it is used "
                "as a "
                "shard might be",
                entry.site or site,
                share.pending,
                "if it is a copy, sum its gradient there; if it is a shard, declare it:\n"
                "spmd.assert_type(weight, {group: spmd.V})",
            )
        return share.blame or flaws.unsummed(site, share.pending, self._circumstance(weight, share))

    def _is_in_expert(self, weight: int, axes: Iterable[Axis]) -> bool:
        """As a norm may be, which starts equal only because it starts as a constant."""
        routed = self._forward.routed
        is_constant = weight in routed and not self._weights[weight].is_random
        return is_constant and all(any(self._varies(x, axis) for x in routed) for axis in axes)

    def _circumstance(self, weight: int, share: Share) -> Circumstance:
        entry = self._weights[weight]
        if entry.names[0] in self._equality.unblurred:
            return Circumstance.BEYOND_FSDP
        if share.pending <= self._backward.summed_on.get((weight, share.passes), frozenset()):
            return Circumstance.RESULT_DROPPED
        if entry.is_in_ddp:
            return Circumstance.BEYOND_DDP if share.summed else Circumstance.DDP_BYPASSED
        if "FSDP" in self.trace.wrappers:
            return Circumstance.BESIDE_FSDP
        if "DDP" in self.trace.wrappers:
            return Circumstance.BESIDE_DDP
        return Circumstance.LEFT_OUT if share.pending & self._summed else Circumstance.NONE_SUMMED

    def _doubt_of_flat(self, weight: int, site: Site) -> Flaw | None:
        axes = [axis for axis in self._axes.within_stage if self._varies(weight, axis)]
        reason = "it is in a flat parameter that differs on {axes}, and may hold copies too"
        return flaws.doubt(reason, site, axes) if axes and self._weights[weight].names[1:] else None

    def _find_cuts(self) -> None:
        held = {each.weight for update in self._backward.updates for each in update.held}
        sources = map(self.trace.events.__getitem__, self._forward.sources_of_losses())
        for event in (each for each in sources if isinstance(each, Collective)):
            for weight in event.cut or ():
                has_gradient = weight in self._backward.arrived
                if has_gradient or weight in held:
                    self._note(weight, flaws.cut_off(event, has_gradient=has_gradient))

    def _find_partings(self) -> None:
        """Flat buffers that are scattered on one axis blur what is equal on the others."""
        backward, updates = self._backward, self._backward.updates
        if not updates or any(self.flaws.values()):
            return
        clear = {x for x in self._axes.within_stage if backward.scattered <= {x}}
        for position in range(updates[0].position, len(self.trace.events)):
            read = self.trace.events[position]
            if isinstance(read, WeightRead) and read.weight in updates[0].shares:
                span, shape = read.span, self._weights[read.weight].shape
                if span.end - span.start < span.itemsize * math.prod(shape):
                    continue  # FSDP1 has swapped its shard in.
                copied = self._equality.copied_on(read.weight) - self._declared(
                    self._weights[read.weight].copied_over
                )
                if axes := self._equality.varying(position, read.span) & copied & clear:
                    self._note(read.weight, flaws.parted(updates[0].site, axes))

    def _find_lost_updates(self) -> None:
        backward = self._backward
        if any(self.flaws.values()) or not (backward.updates_masters or backward.updated_elsewhere):
            return
        first = {w: x.position for x in reversed(backward.updates) for w in x.shares}
        for weight in left_behind(self.trace, backward.updated_elsewhere | first):
            self._note(weight, flaws.lost_update(backward.updates[0].site))

    def _account_for_the_rest(self, update: Update) -> None:
        for held in update.held:
            names = [held.name] if held.weight is None else self._weights[held.weight].names
            for name in filter(None, names):
                reason = "no gradient that was followed reaches its update"
                self.flaws.setdefault(name, flaws.doubt(reason, update.site))
