"""Choosing the ranks to replay, and replaying them in turn."""

from __future__ import annotations

import contextlib
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Final

from .._script.files import journal
from .._script.records import RankResult, ShowProgress
from .._script.watch import Watch
from .process import ReplayProcess
from .records import OUTLOOK, DryRunSpec, Replay, ReplayRequest

MOST_DEFAULT_RANKS: Final = 5
_MOST_EXTRA_REPLAYS: Final = 32
_MOST_AHEAD: Final = 3
_MOST_FALSE_STARTS: Final = 2
SECONDS_BEFORE_OVERLAP = 1.0


def replay_ranks(
    spec: DryRunSpec, show: ShowProgress, also: Callable[[Replay], Iterable[int]] = lambda first: ()
) -> list[Replay]:
    """Sorted by rank. It gives up at the first whose script fails. `also` may ask for more."""
    with (
        tempfile.TemporaryDirectory(prefix="spmd-types-") as scratch,
        contextlib.closing(_Turns(spec, show, scratch)) as turns,
    ):
        first = turns.replay(min(spec.ranks or [0]))
        turns.wanted = sorted(spec.ranks or {*peers(first, spec.world_size), *also(first)})
        for rank in turns.wanted:
            if rank not in turns.replays and not any(x.failure for x in turns.replays.values()):
                turns.replay(rank)
    return [turns.replays[rank] for rank in sorted(turns.replays)]


class _Turns:
    """Each rank sees the values and the files that those before it have left.

    If replays are slow, later ones start ahead of their turn. One is kept only if it has missed
    nothing that way, so the outcome is the same.
    """

    def __init__(self, spec: DryRunSpec, show: ShowProgress, scratch: str) -> None:
        self.replays: dict[int, Replay] = {}
        self.wanted: Sequence[int] = sorted(spec.ranks or ())
        self._spec, self._scratch, self._watch = spec, scratch, Watch(spec.timeout, show)
        self._known: dict[Any, Any] = {}
        self._ranks_in: dict[Any, Sequence[int]] = {}
        """For each call in `_known`."""
        self._overlays: dict[int, str] = {}
        self._spare, self._false_starts = _MOST_EXTRA_REPLAYS, 0
        self._ahead: dict[int, ReplayProcess] = {}
        self._is_slow = False

    def replay(self, rank: int) -> Replay:
        waiting = [rank]
        while True:
            made = self.replays[waiting[-1]] = self._take_turn(waiting[-1])
            self._known.update(made.learnt)
            self._ranks_in.update({call: made.call_logs[call[0]].ranks for call in made.learnt})
            # It may have failed for want of what another rank sends. If so, that one goes first.
            needed = [each for each in made.missed[-1:] if made.failure and each != made.rank]
            if needed and self._spare > 0 and (made.learnt or needed[0] not in self.replays):
                self._spare -= 1
                del self.replays[made.rank]
                waiting = [*(each for each in waiting if each != needed[0]), needed[0]]
            elif made.failure or len(waiting) == 1:
                return made
            else:
                waiting.pop()

    def close(self) -> None:
        while self._ahead:
            self._ahead.popitem()[1].close()

    def _take_turn(self, rank: int) -> Replay:
        if rank in self._ahead and self._has_missed_something(self._ahead[rank].request):
            self._false_starts += 1
            self.close()
        process = self._ahead.pop(rank, None) or ReplayProcess(self._request(rank, {}))
        if process.request.overlay is not None:
            self._overlays[rank] = process.request.overlay

        def look_ahead(so_far: RankResult) -> None:
            self._is_slow |= time.monotonic() - process.started_at >= SECONDS_BEFORE_OVERLAP
            depends, groups, learnt = so_far.observed[OUTLOOK]
            seen = Replay(rank=rank, depends_on_rank=depends, groups=groups)
            wanted = self.wanted or sorted(peers(seen, self._spec.world_size))
            self._start_ahead([each for each in wanted if each != rank], learnt)

        self._start_ahead([each for each in self.wanted if each != rank], {})
        return process.finish(self._watch, self._ahead.values(), look_ahead)

    def _start_ahead(self, ranks: Sequence[int], learnt: Mapping[Any, Any]) -> None:
        """Not with real values, which take memory, or with real files, which cannot be undone."""
        spec, cores = self._spec, os.cpu_count() or 1
        may_overlap = self._is_slow and spec.holds_back_writes and not spec.real and cores > 1
        if may_overlap and self._false_starts < _MOST_FALSE_STARTS:
            waiting = [each for each in ranks if each not in self.replays | self._ahead]
            for rank in waiting[: min(cores, _MOST_AHEAD) - len(self._ahead)]:
                self._ahead[rank] = ReplayProcess(self._request(rank, learnt), is_ahead=True)
                self._ahead[rank].start()

    def _request(self, rank: int, learnt: Mapping[Any, Any]) -> ReplayRequest:
        overlay = None
        if self._spec.holds_back_writes:
            overlay = os.path.realpath(tempfile.mkdtemp(dir=self._scratch, prefix=""))
        earlier = self._overlays_before(rank)
        return ReplayRequest(self._spec, rank, overlay, earlier, {**self._known, **learnt})

    def _overlays_before(self, rank: int) -> list[str]:
        return [self._overlays[x] for x in self.replays if x != rank and x in self._overlays]

    def _has_missed_something(self, request: ReplayRequest) -> bool:
        calls = (call for call, ranks in self._ranks_in.items() if request.rank in ranks)
        if any(request.known.get(call) != self._known[call] for call in calls):
            return True
        unseen = {*self._overlays_before(request.rank)} ^ {*request.earlier_overlays}
        return any(journal.read(folder, with_meetings=False) for folder in unseen)


def peers(first: Replay, world_size: int) -> list[int]:
    """For each axis, the rank that is farthest from `first` along it."""
    if not first.depends_on_rank:
        return []
    chosen: list[int] = []
    for ranks in (*sorted(first.groups, key=len), range(world_size)):
        if len(ranks) > 1 and not any(rank in ranks for rank in chosen):
            chosen.append(max(ranks))
    partners = (log.ranks for log in first.call_logs.values() if log.is_transfer)
    chosen += [rank for pair in partners for rank in pair]
    return [rank for rank in dict.fromkeys(chosen) if rank != first.rank][: MOST_DEFAULT_RANKS - 1]
