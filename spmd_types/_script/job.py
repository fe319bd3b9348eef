"""Running a script on real ranks, and collecting what each rank found."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import math
import os
import pickle
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator

import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from .._core.diagnostics.errors import SpmdTypeError
from .._launch.failures import died
from .._launch.fork_server import SocketChannel
from .._launch.launcher import LocalJob
from .._launch.polling import poll
from .._launch.torchrun import attempt
from .._launch.watchdog import last_words
from .._torch.patching import Original, Patches
from .._torch.private import PrefixStore, Store
from .cards import CARDS
from .files import journal
from .files.holding import hold_back_writes
from .files.own import let_through
from .records import RankResult, Results, ScriptSpec, ShowProgress
from .run import run_script
from .spawning import join_the_local_job
from .watch import ENDINGS, LineToParent, Watch, with_earlier_observations

# After one rank has failed, how long the others have to say what they found.
_GRACE_SECONDS = 15.0
# A TCPStore refuses one of over 8 MiB, and recordings can be larger.
_LARGEST_MESSAGE = 4 << 20
# It imports much of PyTorch, so only a job that needs it does.
_STAND_INS = f"{__package__}.stubs.real.rank"


def serve(channel: SocketChannel) -> None:
    """Sends what `Watch` expects."""
    spec, overlay = channel.recv()
    _direct_output(spec)
    line = LineToParent(channel)
    last_words.append(lambda error: line.send(_stuck(line.latest, error)))
    if overlay is not None:
        for folder in spec.own_folders:
            let_through(folder)
        hold_back_writes(overlay)
    join_the_local_job()
    line.send(_run_on_device(spec, line.send, line.tell))


def _direct_output(spec: ScriptSpec) -> None:
    if spec.shown_ranks is not None and int(os.environ["RANK"]) not in spec.shown_ranks:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        os.dup2(2, 1)
    elif not spec.keeps_stdout:
        os.dup2(2, 1)


def _stuck(so_far: RankResult, error: BaseException) -> RankResult:
    assert isinstance(error, SpmdTypeError)
    return dataclasses.replace(so_far, diagnostics=(*so_far.diagnostics, error.diagnostic))


def _run_on_device(
    spec: ScriptSpec, show: Callable[[str], None], tell: Callable[[RankResult], None]
) -> RankResult:
    if spec.device == "cpu":
        importlib.import_module(_STAND_INS).install(CARDS[spec.gpu])
    return run_script(spec, show, tell)


def run_locally(spec: ScriptSpec, show: ShowProgress) -> Results:
    # Every optimizer imports Dynamo, which is better done once.
    preload = ["torch._dynamo", *[_STAND_INS] * (spec.device == "cpu")]
    with tempfile.TemporaryDirectory(prefix="spmd-types-") as scratch:
        overlay = os.path.realpath(scratch) if spec.holds_back_writes else None
        with contextlib.closing(LocalJob(serve, spec.world_size, preload)) as job:
            job.start()
            for rank in job.ranks:
                with contextlib.suppress(OSError):  # It has died, which the watch reports.
                    rank.channel.send((spec, overlay))
            watch = Watch(spec.timeout, show)
            results = watch.results_of(job.ranks, _GRACE_SECONDS)
            if all(each.finished for each in results.values()):
                watch.await_ends(job.ranks)
        held_back = journal.changed_paths(overlay) if overlay else ()
    return {rank: dataclasses.replace(each, held_back=held_back) for rank, each in results.items()}


def launched_world_size() -> int | None:
    """The size of the job, if torchrun or the like has started this process as one of its ranks."""
    if not all(name in os.environ for name in ("RANK", "MASTER_ADDR", "MASTER_PORT")):
        return None
    size = os.environ.get("WORLD_SIZE", "")
    return int(size) if size.isdecimal() else None


def run_as_rank(spec: ScriptSpec, report: Callable[[Results], int]) -> int:
    """Be a rank of a launched job. One rank calls `report`, and all return its exit status."""
    store, rank, world_size = next(rendezvous("env://"))
    # Under --max-restarts, the store outlives the ranks.
    meeting = PrefixStore(f"spmd_types.run/{attempt()}", store)
    outputs, process, exit_now = (os.dup(1), os.dup(2)), os.getpid(), os._exit
    latest = RankResult()

    def tell(so_far: RankResult) -> None:
        nonlocal latest
        news = so_far.diagnostics[len(latest.diagnostics) :]
        latest = with_earlier_observations(so_far, latest)
        for each in news:  # If every rank crashes, none is left to report.
            os.write(outputs[1], f"rank {rank} found {each.code} at {each.location}\n".encode())
        if news:
            with contextlib.suppress(dist.DistError):
                meeting.set(f"interim/{rank}", pickle.dumps(so_far.diagnostics))  # type: ignore[arg-type]

    def conclude(result: RankResult) -> int:
        # The launcher asks every rank to end when one has. It kills those that take too long.
        for number in ENDINGS if threading.current_thread() is threading.main_thread() else ():
            signal.signal(number, signal.SIG_IGN)
        sys.stdout.flush()
        for descriptor, output in enumerate(outputs, 1):
            os.dup2(output, descriptor)
        return _conclude(meeting, rank, world_size, result, report)

    patches = Patches()

    @patches.wrap(os, "_exit")
    def conclude_and_exit(_: Original, status: int) -> None:
        if os.getpid() == process:
            failure = str(died(rank, status, ""))
            status = conclude(dataclasses.replace(latest, failure=failure, has_died=True))
        exit_now(status)

    _direct_output(spec)
    last_words.append(lambda error: exit_now(conclude(_stuck(latest, error))))
    signal.signal(signal.SIGTERM, _interrupt)
    os.register_at_fork(after_in_child=_restore_termination)
    with patches.applied():
        result = _run_on_device(spec, lambda doing: None, tell)
    return conclude(result)


def _interrupt(*_: object) -> None:
    raise KeyboardInterrupt("the launcher asked this rank to end")


def _restore_termination() -> None:
    if signal.getsignal(signal.SIGTERM) is _interrupt:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _conclude(
    store: Store, rank: int, size: int, result: RankResult, report: Callable[[Results], int]
) -> int:
    """A launcher ends every rank when one exits with an error, so none may before the report."""
    try:
        _post(store, rank, pickle.dumps(result))
        store.add("results", 1)
        store.add("failures", not result.finished)
        poll(lambda: store.add("results", 0) == size or store.add("failures", 0) > 0, math.inf)
        grace = _GRACE_SECONDS / 5 if result.was_interrupted else _GRACE_SECONDS  # So were all.
        poll(lambda: store.add("results", 0) == size, grace)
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
        elif store.check([f"interim/{rank}"]):
            yield rank, RankResult(pickle.loads(store.get(f"interim/{rank}")))
