"""Running a script on real ranks, and collecting what each rank found."""

from __future__ import annotations

import contextlib
import importlib
import math
import os
import pickle
import sys
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import wait
from typing import Any

import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from .._core.diagnostics.errors import SpmdTypeError
from .._launch.failures import died
from .._launch.fork_server import SocketChannel
from .._launch.launcher import LocalJob, RankProcess
from .._launch.polling import poll
from .._launch.watchdog import format_dump, last_words
from .._torch.private import PrefixStore, Store
from .cards import CARDS
from .records import RankResult, Results, ScriptSpec, ShowProgress
from .run import run_script

# After one rank has failed, how long the others have to say what they found.
_GRACE_SECONDS = 15.0
# A TCPStore refuses one of over 8 MiB, and recordings can be larger.
_LARGEST_MESSAGE = 4 << 20
# It imports much of PyTorch, so only a job that needs it does.
_STAND_INS = f"{__package__}.stubs.real.rank"


def _stuck(error: BaseException) -> RankResult:
    assert isinstance(error, SpmdTypeError)
    return RankResult((error.diagnostic,))


def serve(channel: SocketChannel) -> None:
    """Sends words of progress, and then a `RankResult`."""
    spec: ScriptSpec = channel.recv()
    if not spec.keeps_stdout:
        os.dup2(2, 1)
    last_words.append(lambda error: channel.send(_stuck(error)))
    channel.send(_run_on_device(spec, channel.send))


def _run_on_device(spec: ScriptSpec, show: Callable[[str], None] = lambda _: None) -> RankResult:
    if spec.device == "cpu":
        importlib.import_module(_STAND_INS).install(CARDS[spec.gpu])
    return run_script(spec, show)


def run_locally(spec: ScriptSpec, show: ShowProgress) -> Results:
    # Every optimizer imports Dynamo, which is better done once.
    preload = ["torch._dynamo", *[_STAND_INS] * (spec.device == "cpu")]
    with contextlib.closing(LocalJob(serve, spec.world_size, preload)) as job:
        job.start()
        for rank in job.ranks:
            with contextlib.suppress(OSError):  # It has died, which is reported below.
                rank.channel.send(spec)
        results: dict[int, RankResult] = {}
        deadline = math.inf
        while len(results) < spec.world_size and (left := deadline - time.monotonic()) > 0:
            running = [rank for rank in job.ranks if rank.number not in results]
            sources: dict[Any, RankProcess] = {
                end: r for r in running for end in (r.channel, r.status_socket)
            }
            for rank in {sources[end] for end in wait(list(sources), min(left, 3600))}:
                message = _receive(rank)
                if isinstance(message, str):
                    show(rank.number, message)
                    continue
                results[rank.number] = message
                if not message.finished:
                    deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        # The script's threads and exit handlers may still be saving something.
        for rank in job.ranks if deadline == math.inf else ():
            wait([rank.status_socket])
    return results


def _receive(rank: RankProcess) -> RankResult | str:
    with contextlib.suppress(EOFError, OSError):
        if wait([rank.channel.fileno()], 0):
            message: RankResult | str = rank.channel.recv()
            return message
    death = died(rank.number, rank.exit_status(), format_dump(rank.dump()))
    return RankResult(failure=str(death), has_died=True)


def launched_world_size() -> int | None:
    """The size of the job, if torchrun or the like has started this process as one of its ranks."""
    if not all(name in os.environ for name in ("RANK", "MASTER_ADDR", "MASTER_PORT")):
        return None
    size = os.environ.get("WORLD_SIZE", "")
    return int(size) if size.isdecimal() else None


def run_as_rank(spec: ScriptSpec, report: Callable[[Results], int]) -> int:
    """Be a rank of a launched job. One rank calls `report`, and all return its exit status."""
    store, rank, world_size = next(rendezvous("env://"))
    meeting = PrefixStore("spmd_types.run", store)
    stdout = os.dup(1)

    def conclude(result: RankResult) -> int:
        sys.stdout.flush()
        os.dup2(stdout, 1)
        return _conclude(meeting, rank, world_size, result, report)

    if not spec.keeps_stdout:
        os.dup2(2, 1)
    last_words.append(lambda error: os._exit(conclude(_stuck(error))))
    return conclude(_run_on_device(spec))


def _conclude(
    store: Store, rank: int, size: int, result: RankResult, report: Callable[[Results], int]
) -> int:
    """A launcher ends every rank when one exits with an error, so none may before the report."""
    try:
        _post(store, rank, pickle.dumps(result))
        store.add("results", 1)
        store.add("failures", not result.finished)
        poll(lambda: store.add("results", 0) == size or store.add("failures", 0) > 0, math.inf)
        poll(lambda: store.add("results", 0) == size, _GRACE_SECONDS)
        reports = (rank == 0 or not store.check(["result/0"])) and store.add("reporter", 1) == 1
        if reports:
            store.set("status", str(report(dict(_results(store, size)))))
        poll(lambda: store.check(["status"]), math.inf)
        status = int(store.get("status"))
        store.add("informed", 1)
        if rank == 0:  # The store may end with this process.
            poll(lambda: store.add("informed", 0) >= store.add("results", 0), _GRACE_SECONDS)
        return status
    except dist.DistError:
        return report({rank: result})


def _post(store: Store, rank: int, data: bytes) -> None:
    for at in range(0, len(data), _LARGEST_MESSAGE):
        store.append(f"data/{rank}", data[at : at + _LARGEST_MESSAGE])  # type: ignore[attr-defined]
    store.set(f"result/{rank}", "")


def _results(store: Store, size: int) -> Iterator[tuple[int, RankResult]]:
    for rank in range(size):
        if store.check([f"result/{rank}"]):
            yield rank, pickle.loads(store.get(f"data/{rank}"))
