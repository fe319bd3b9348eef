"""Choosing the ranks to replay, and replaying them in turn."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Callable, Iterable
from typing import Any, Final

from .._launch.fork_server import Request, Surroundings
from .._launch.launcher import RankProcess
from .._script.files import journal
from .._script.records import RankResult, ShowProgress
from .._script.watch import Watch
from .records import DryRunSpec, Replay, ReplayRequest

MOST_DEFAULT_RANKS: Final = 5
_MOST_EXTRA_REPLAYS: Final = 32


def replay_ranks(
    spec: DryRunSpec, show: ShowProgress, also: Callable[[Replay], Iterable[int]] = lambda first: ()
) -> list[Replay]:
    """Sorted by rank. It gives up at the first whose script fails. `also` may ask for more."""
    replays: dict[int, Replay] = {}
    known: dict[Any, Any] = {}
    overlays: dict[int, str] = {}
    watch = Watch(spec.timeout, show)
    spare = _MOST_EXTRA_REPLAYS

    def replay(rank: int) -> Replay:
        nonlocal spare
        waiting = [rank]
        while True:
            now = waiting[-1]
            earlier = [overlays[each] for each in replays if each != now and each in overlays]
            if spec.holds_back_writes:
                overlays[now] = os.path.realpath(tempfile.mkdtemp(dir=scratch, prefix=""))
            request = ReplayRequest(spec, now, overlays.get(now), earlier, known)
            made = replays[now] = _replay(request, watch)
            known.update(made.learnt)
            # It may have failed for want of what another rank sends. If so, that one goes first.
            needed = [each for each in made.missed[-1:] if made.failure and each != made.rank]
            if needed and spare > 0 and (made.learnt or needed[0] not in replays):
                spare -= 1
                del replays[made.rank]
                waiting = [*(each for each in waiting if each != needed[0]), needed[0]]
            elif made.failure or len(waiting) == 1:
                return made
            else:
                waiting.pop()

    with tempfile.TemporaryDirectory(prefix="spmd-types-") as scratch:
        first = replay(min(spec.ranks or [0]))
        for rank in sorted(spec.ranks or {*peers(first, spec.world_size), *also(first)}):
            if rank not in replays and not any(each.failure for each in replays.values()):
                replay(rank)
    return [replays[rank] for rank in sorted(replays)]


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


def _replay(request: ReplayRequest, watch: Watch) -> Replay:
    watch.show(request.rank, "starting")
    here = dataclasses.replace(Surroundings.here(), directory=request.spec.directory)
    rank = RankProcess(request.rank, Request(f"{__package__}.rank", "serve", here, ()))
    try:
        rank.await_start()
        with contextlib.suppress(OSError):  # It has died, which the watch reports.
            rank.channel.send(request)
        result = watch.results_of([rank])[request.rank]
    except KeyboardInterrupt:
        result = RankResult(failure="  while it was starting", was_interrupted=True)
    finally:
        rank.kill()
        rank.close()
    made = result if isinstance(result, Replay) else Replay(**vars(result), rank=request.rank)
    held_back = journal.changed_paths(request.overlay) if request.overlay else ()
    return dataclasses.replace(made, held_back=held_back)
