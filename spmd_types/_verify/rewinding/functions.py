"""Functions that define their own gradient: straight-through, reversal, a kernel of their own.

Their backward is never run again, since it may have effects. If what truly reaches such a Function
is a multiple of what the script's backward gave it, that multiple of what it returned goes on.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Final, NamedTuple

import torch
from torch import Tensor

from ..tape import (
    DIRECT,
    BackwardEntry,
    Entry,
    FunctionBackward,
    FunctionEnd,
    FunctionStart,
    Source,
)
from ..values import Stored
from .rewind import Gap, Mark, Rewind, Truth, Weighing
from .schedule import Schedule

_TOLERANCES: Final = {torch.bfloat16: 5e-2, torch.float16: 1e-2}
_TOLERANCE: Final = 1e-4


class Observed(NamedTuple):
    """What a Function's backward was given for each output, and returned for each argument."""

    given: Sequence[Tensor | None]
    returned: Sequence[Tensor | None]
    tolerance: float


class FunctionCalls:
    """What the tapes say of each call, whichever losses are being followed."""

    def __init__(self, schedule: Schedule, weighing: Weighing) -> None:
        self._schedule, self._weighing = schedule, weighing
        self._starts: dict[tuple[int, int], FunctionStart] = {}
        self._backwards: dict[tuple[int, object], list[FunctionBackward]] = defaultdict(list)
        self._differs: dict[FunctionEnd, bool] = {}
        signatures: dict[tuple[int, int], object] = {}
        for entry, rank in schedule.rank_of.items():
            if isinstance(entry, FunctionStart):
                self._starts[rank, entry.route] = entry
            elif isinstance(entry, FunctionEnd):
                signatures[rank, entry.route] = entry.signature
            elif isinstance(entry, FunctionBackward):
                self._backwards[rank, entry.route].append(entry)
                if signature := signatures.get((rank, entry.route)):
                    self._backwards[rank, signature].append(entry)

    def backwards_of(self, end: FunctionEnd) -> Sequence[FunctionBackward]:
        """Under a reentrant checkpoint, it is the repeated call that has a backward."""
        rank = self._schedule.rank_of[end]
        return self._backwards.get((rank, end.route)) or self._backwards.get(
            (rank, end.signature), ()
        )

    def observed(self, end: FunctionEnd, passes: frozenset[int]) -> Observed | None:
        calls = [each for each in self.backwards_of(end) if each.backward in passes]
        if not calls or any(each.communicates or not each.given for each in calls):
            return None
        dtypes = (each.dtype for each in (*calls[0].given, *calls[0].returned) if each)
        tolerance = max((_TOLERANCES.get(each, _TOLERANCE) for each in dtypes), default=_TOLERANCE)
        given, returned = (
            _added([each.given for each in calls]),
            _added([c.returned for c in calls]),
        )
        return Observed(given, [*returned, *[None] * len(end.inputs)][: len(end.inputs)], tolerance)

    def differs_from_forward(self, end: FunctionEnd, observed: Observed) -> bool:
        if end not in self._differs:
            self._differs[end] = self._compare(end, observed)
        return self._differs[end]

    def _compare(self, end: FunctionEnd, observed: Observed) -> bool:
        schedule, rank = self._schedule, self._schedule.rank_of[end]
        rewind = _BodyRewind(schedule, self._weighing)
        for at, (region, given) in enumerate(zip(end.outputs, observed.given, strict=False)):
            if region is not None and given is not None:
                rewind.give(rank, Source(region, end.aliases.get(at, DIRECT)), given)
        first, last = schedule.position[self._starts[rank, end.route]], schedule.position[end]
        for moment in reversed(schedule.moments[first:last]):
            if moment.rank == rank:
                rewind.undo(moment)
        returned: dict[Source, Tensor] = {}
        for source, share in zip(end.inputs, observed.returned, strict=True):
            # A weight's gradient may be put aside for later, or added to a buffer.
            if source and (share is not None or (rank, source.route) not in self._weighing.reads):
                share = (
                    torch.zeros(source.region.shape) if share is None else _fitted(share, source)
                )
                returned[source] = returned.get(source, 0) + share
        for source, share in returned.items():
            derived = rewind.buffers[rank].peek(source.region, source.route or DIRECT)
            gap = share if derived is None else share - derived
            if not gap.norm() <= 10 * observed.tolerance * share.norm():
                return True
        return False


class _BodyRewind(Rewind):
    """Through one forward, which ends at its inputs, be they weights or not."""

    def give(self, rank: int, source: Source, share: Tensor, marks: object = ()) -> None:
        self.buffers[rank].add(source.region, source.route or DIRECT, share)


class RewindWithFunctions(Rewind):
    """With `by_forward`, only a Function that cannot be seen into defines its own gradient."""

    def __init__(
        self,
        schedule: Schedule,
        weighing: Weighing,
        calls: FunctionCalls,
        *,
        by_forward: bool = False,
        rounds: bool = False,
    ) -> None:
        super().__init__(schedule, weighing, rounds=rounds)
        self._calls, self._by_forward = calls, by_forward
        self._numbers: dict[int, frozenset[int]] = {}
        self._taken: dict[Entry, tuple[Tensor, Tensor, Observed]] = {}
        self._due: dict[
            tuple[int, int], tuple[FunctionEnd, Sequence[Tensor | None], set[Mark]]
        ] = {}

    def run(self, passes: Mapping[BackwardEntry, float]) -> Truth:
        rank_of = self.schedule.rank_of
        for rank in range(len(self.schedule.tapes)):
            own = (
                each.number for each, counts in passes.items() if counts and rank_of[each] == rank
            )
            self._numbers[rank] = frozenset(own)
        return super().run(passes)

    def is_waiting(self) -> bool:
        return bool(self._due) or super().is_waiting()

    def undo_function(
        self, rank: int, entry: FunctionStart | FunctionEnd, is_landing: bool
    ) -> None:
        if isinstance(entry, FunctionStart):
            # Only now, since its forward may have written to its inputs.
            if due := self._due.pop((rank, entry.route), None):
                for source, share in zip(due[0].inputs, due[1], strict=True):
                    if source is not None and share is not None:
                        self.give(rank, source, _fitted(share, source), due[2])
        elif is_landing:
            self._take_outputs(rank, entry)
        elif entry in self._taken:
            self._scale(rank, entry)
        elif entry.is_opaque and self._outputs_share(rank, entry) is not None:
            reason = f"`{entry.name}` runs a kernel that cannot be seen into"
            self._give_up(rank, entry, reason + ", and makes collectives" * entry.communicates)
        else:
            super().undo_function(rank, entry, is_landing)

    def _take_outputs(self, rank: int, end: FunctionEnd) -> None:
        if not any(region in self.buffers[rank] for region in end.outputs):
            return
        if self._by_forward and not end.is_opaque:
            return
        observed = self._calls.observed(end, self._numbers[rank])
        if observed and (end.is_opaque or self._calls.differs_from_forward(end, observed)):
            true = self._outputs_share(rank, end)
            if true is not None:
                self._taken[end] = true, _joined(end, observed.given), observed
                self._due[rank, end.route] = end, (), set(self.marks_on(rank, end.outputs))

    def _outputs_share(self, rank: int, end: FunctionEnd) -> Tensor | None:
        shares: list[Tensor | None] = []
        for at, region in enumerate(end.outputs):
            if region is not None and at in end.aliases:
                shares.append(self.buffers[rank].take(region, end.route.__eq__).get(end.route))
            else:
                shares.append(region and self.take(rank, region))
        return None if all(each is None for each in shares) else _joined(end, shares)

    def _scale(self, rank: int, end: FunctionEnd) -> None:
        true, given, observed = self._taken[end]
        factor = _factor(true, given, observed.tolerance)
        # Ranks that hold the same values may split their gradient in any way.
        twins = [self._taken[each] for each in self.schedule.members[end] if each in self._taken]
        if factor is None and all(each[0].shape == true.shape for each in twins):
            all_true, all_given, _ = zip(*twins, strict=True)
            totals = torch.stack(all_true).sum(0), torch.stack(all_given).sum(0)
            factor = _factor(*totals, observed.tolerance)
        marks = self._due[rank, end.route][2]
        if factor is None:
            reason = f"`{end.name}` defines its own gradient, and was given one that is not true"
            self._give_up(rank, end, reason, marks)
            return
        if not end.is_opaque:
            self.truth.own_gradients.append(end)
        shares = [None if each is None else each * factor for each in observed.returned]
        self._due[rank, end.route] = end, shares, marks

    def _give_up(
        self, rank: int, end: FunctionEnd, reason: str, marks: set[Mark] | None = None
    ) -> None:
        unknown = [each and torch.full(each.region.shape, torch.nan) for each in end.inputs]
        gaps: set[Mark] = {each for each in marks or () if isinstance(each, Gap)}
        self._due[rank, end.route] = end, unknown, gaps or {Gap(reason, end.site)}


def _added(calls: Sequence[Sequence[Stored | None]]) -> list[Tensor | None]:
    totals: list[Tensor | None] = []
    for stored in zip(*calls, strict=False):
        values = [each.load() for each in stored if each]
        real = [(torch.view_as_real(x) if x.is_complex() else x).double() for x in values]
        totals.append(sum(real[1:], real[0]) if real else None)
    return totals


def _fitted(share: Tensor, source: Source) -> Tensor:
    """Autograd sums a gradient that was returned in a broadcast shape."""
    shape = source.region.shape
    return (
        share.reshape(shape) if share.numel() == source.region.numel else share.sum_to_size(shape)
    )


def _joined(end: FunctionEnd, shares: Sequence[Tensor | None]) -> Tensor:
    parts = [
        torch.zeros(region.numel) if share is None else share.flatten()
        for region, share in zip(end.outputs, shares, strict=False)
        if region is not None
    ]
    return torch.cat([each.double() for each in parts])


def _factor(true: Tensor, given: Tensor, tolerance: float) -> float | None:
    """The multiple that `true` is of `given`, if it is one."""
    factor = float(true @ given / (given @ given)) if given.any() else 1.0
    return factor if (true - factor * given).norm() <= tolerance * true.norm() else None
