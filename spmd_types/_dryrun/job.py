"""Choosing the ranks to replay, and replaying them in turn."""

from __future__ import annotations

import contextlib
import dataclasses
import tempfile
from multiprocessing.connection import wait
from typing import Any, Final

from .._launch.failures import died
from .._launch.fork_server import Request, Surroundings
from .._launch.launcher import RankProcess
from .._launch.watchdog import format_dump
from .._script.records import ShowProgress
from .records import DryRunSpec, Replay, ReplayRequest

MOST_DEFAULT_RANKS: Final = 5
_MOST_EXTRA_REPLAYS: Final = 32


def replay_ranks(spec: DryRunSpec, show: ShowProgress) -> list[Replay]:
    """Sorted by rank. It gives up at the first whose script fails."""
    replays: dict[int, Replay] = {}
    known: dict[Any, Any] = {}
    spare = _MOST_EXTRA_REPLAYS

    def replay(rank: int) -> Replay:
        nonlocal spare
        waiting = [rank]
        while True:
            made = replays[waiting[-1]] = _replay(
                ReplayRequest(spec, waiting[-1], scratch, known), show
            )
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
        for rank in sorted(spec.ranks or peers(first, spec.world_size)):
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


def _replay(request: ReplayRequest, show: ShowProgress) -> Replay:
    show(request.rank, "starting")
    here = dataclasses.replace(Surroundings.here(), directory=request.spec.directory)
    rank = RankProcess(request.rank, Request(f"{__package__}.rank", "serve", here, ()))
    try:
        rank.await_start()
        with contextlib.suppress(EOFError, OSError):
            rank.channel.send(request)
            while rank.channel.fileno() in wait([rank.channel.fileno(), rank.status_socket]):
                message = rank.channel.recv()
                if isinstance(message, Replay):
                    return message
                show(request.rank, message)
        death = died(request.rank, rank.exit_status(), format_dump(rank.dump()))
        return Replay(rank=request.rank, failure=str(death))
    finally:
        rank.kill()
        rank.close()
