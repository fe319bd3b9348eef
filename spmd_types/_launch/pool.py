"""Ranks that stay warm between calls."""

from __future__ import annotations

import atexit
import contextlib
import math
import os
import queue
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from typing_extensions import Self, TypeVarTuple, Unpack

from .._runtime.mesh.fake import mesh_size
from .._torch.frames import frame_at
from . import worker
from .failures import RankError, died, timed_out
from .fork_server import Surroundings
from .launcher import MOST_LOCAL_RANKS, STARTUP_SECONDS, LocalJob, RankProcess
from .pickling import dumps, loads
from .watchdog import format_dump

DEFAULT_TIMEOUT = 300.0

# How long a broken connection waits for news of what broke it.
_GRACE_SECONDS = 5.0
_T = TypeVar("_T")
_Args = TypeVarTuple("_Args")

_seen_imports: set[str] = set()


def why_unavailable(backend: str, world_size: int) -> str | None:
    """What keeps this machine from running that many ranks on `backend`, if anything."""
    if not dist.is_backend_available(backend):
        return f"this build of PyTorch has no {backend} backend"
    if backend == "nccl" and (found := torch.cuda.device_count()) < world_size:
        return f"nccl needs a GPU for each of {world_size} ranks, and this machine has {found}"
    return None


@dataclass
class _Task:
    work: bytes
    mesh: tuple[tuple[str, int], ...]
    timeout: float
    caller: traceback.StackSummary
    awaited: bool
    """Whether a failure will be raised in the caller's own frames."""
    surroundings: Surroundings = field(default_factory=Surroundings.here)
    future: Future[list[Any]] = field(default_factory=Future)
    abandoned: bool = False


class RankPool:
    """`world_size` local ranks, which serve any mesh of that size, one call at a time.

    They start with the first call, and are replaced after one that fails.
    """

    def __init__(self, world_size: int, backend: str = "gloo") -> None:
        if type(world_size) is not int or not 1 <= world_size <= MOST_LOCAL_RANKS:
            raise ValueError(
                f"the number of real ranks must be from 1 to {MOST_LOCAL_RANKS}, got {world_size!r}"
            )
        if backend not in tuple(worker.DEVICE_TYPES):
            raise ValueError(f"`backend` must be 'gloo' or 'nccl', got {backend!r}")
        if reason := why_unavailable(backend, world_size):
            raise RuntimeError(reason)
        self.world_size, self.backend = world_size, backend
        self._tasks: queue.SimpleQueue[_Task | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._closed = False
        self._job: LocalJob | None = None
        self._running: _Task | None = None
        # A daemon, unlike an executor's thread, does not keep Ctrl-C waiting for a hung call.
        self._thread = threading.Thread(target=self._serve, name="RankPool", daemon=True)
        self._thread.start()
        _open_pools.add(self)

    def submit(
        self,
        fn: Callable[[DeviceMesh, Unpack[_Args]], _T],
        /,
        *args: Unpack[_Args],
        mesh: Mapping[str, int],
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> Future[list[_T]]:
        """Queue `fn(device_mesh, *args)` for every rank. The result is a list in rank order."""
        return self._enqueue(fn, args, mesh, timeout, awaited=False).future

    def run(
        self,
        fn: Callable[[DeviceMesh, Unpack[_Args]], _T],
        /,
        *args: Unpack[_Args],
        mesh: Mapping[str, int],
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> list[_T]:
        """`submit`, and wait. An interrupted wait ends the call."""
        __tracebackhide__ = True
        if threading.current_thread() is self._thread:
            raise RuntimeError("a future's callback cannot wait for its own pool; use submit")
        task = self._enqueue(fn, args, mesh, timeout, awaited=True)
        try:
            error = task.future.exception()
        except BaseException:
            self._abandon(task)
            raise
        if error is not None:
            raise error
        return task.future.result()

    def close(self) -> None:
        """End the ranks now. Calls that have not finished raise `CancelledError`."""
        with self._lock:
            self._closed = True
            self._tasks.put(None)
        if running := self._running:
            self._abandon(running)
        if threading.current_thread() is not self._thread:
            self._thread.join()
        _open_pools.discard(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Like an executor, finish the calls submitted, unless the block failed."""
        try:
            if kind is None:
                with self._lock:
                    self._tasks.put(None)
                self._thread.join()
        finally:
            self.close()

    def _enqueue(
        self,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        mesh: Mapping[str, int],
        timeout: float | None,
        awaited: bool,
    ) -> _Task:
        if not callable(fn):
            raise TypeError(f"`fn` must be callable, got {type(fn).__name__}")
        if (size := world_size_of(mesh)) != self.world_size:
            raise ValueError(f"`mesh` has {size} ranks, but this pool has {self.world_size}")
        if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
            raise ValueError(f"`timeout` must be a positive number of seconds, got {timeout!r}")
        try:
            work = dumps((fn, args))
        except Exception as error:
            raise TypeError(
                f"`fn`, something it refers to, or an argument cannot be pickled: {error}"
            ) from error
        frames = traceback.walk_stack(frame_at())
        outside = (pair for pair in frames if pair[0].f_globals is not globals())
        caller = traceback.StackSummary.extract(outside, limit=8, lookup_lines=False)
        task = _Task(work, tuple(mesh.items()), timeout or math.inf, caller, awaited)
        with self._lock:
            if self._closed or not self._thread.is_alive():
                raise RuntimeError("this pool is closed")
            self._tasks.put(task)
        return task

    def _abandon(self, task: _Task) -> None:
        with self._lock:
            task.abandoned = True
            if self._running is task and self._job is not None:
                self._job.kill()

    def _serve(self) -> None:
        while task := self._tasks.get():
            with self._lock:
                self._running = task
                unwanted = self._closed or task.abandoned
            if unwanted:
                task.future.cancel()
            if not task.future.set_running_or_notify_cancel():
                continue
            try:
                results = self._execute(task)
            except BaseException as error:
                self._end_job()
                task.future.set_exception(CancelledError() if task.abandoned else error)
            else:
                task.future.set_result(results)
        self._end_job()

    def _execute(self, task: _Task) -> list[Any]:
        __tracebackhide__ = True
        if self._job is not None and any(rank.has_ended() for rank in self._job.ranks):
            self._end_job()
        if self._job is None:
            self._job = LocalJob(
                worker.serve, self.world_size, {*_seen_imports, *worker.slow_imports()}
            )
            self._job.start()
        job = self._job
        if task.abandoned:
            raise CancelledError
        for rank in job.ranks:
            surroundings = job.surroundings(rank.number, task.surroundings)
            with contextlib.suppress(OSError):  # It has died, which `_collect` reports.
                rank.channel.send_files([1, 2])
                rank.channel.send(
                    worker.CallRequest(task.work, task.mesh, self.backend, surroundings)
                )
        outcome = _collect(job, task.timeout)
        if isinstance(outcome, _CallFailure):
            raise outcome.exception(task)
        with self._lock:
            self._running = None
        in_step = len({reply.audited_blocks for reply in outcome}) == 1
        if task.abandoned or not in_step or not all(reply.reusable for reply in outcome):
            self._end_job()
        return [loads(reply.value) for reply in outcome]

    def _end_job(self) -> None:
        job, self._job = self._job, None
        if job is not None:
            job.close()


@dataclass(frozen=True)
class _CallFailure:
    report: RankError
    raised: worker.Raised | None = None

    def precedence(self) -> tuple[bool, float]:
        """A death comes first, since an exception kills no other rank."""
        return (self.raised.is_echo, self.raised.time) if self.raised else (False, -math.inf)

    def exception(self, task: _Task) -> BaseException:
        """What the rank raised, if that can be rebuilt here, with the report as its cause."""
        report = self.report
        report.caller_traceback = "".join(traceback.format_list(task.caller[::-1]))
        if not task.awaited:
            report.args = (f"{report}\n\nSubmitted from:\n{report.caller_traceback.rstrip()}",)
        if self.raised is None or self.raised.error is None:
            return report
        try:
            error: BaseException = loads(self.raised.error)
            error.__cause__ = report
        except Exception:
            return report
        return error


def _collect(job: LocalJob, timeout: float) -> list[worker.Returned] | _CallFailure:
    """Every rank's reply, or the failure that came first."""
    running, starting = set(job.ranks), set(job.ranks)
    returned: dict[int, worker.Returned] = {}
    failures: list[_CallFailure] = []
    deadline = time.monotonic() + STARTUP_SECONDS
    while running:
        sources: dict[Any, RankProcess] = {
            end: r for r in running for end in (r.channel, r.status_socket)
        }
        ready = wait(list(sources), min(max(deadline - time.monotonic(), 0), 3600))
        if not ready and time.monotonic() >= deadline:
            break
        for rank in {sources[source] for source in ready}:
            reply = _receive(rank)
            if isinstance(reply, worker.Started):
                starting.remove(rank)
                if not starting and not failures:
                    deadline = time.monotonic() + timeout
                continue
            running.remove(rank)
            if isinstance(reply, worker.Returned):
                returned[rank.number] = reply
            else:
                failures.append(reply)
                grace = _GRACE_SECONDS if reply.raised and reply.raised.is_echo else 0
                deadline = min(deadline, time.monotonic() + grace)
    if failures:
        return min(failures, key=_CallFailure.precedence)
    if running:
        headline = f"the ranks did not finish within {timeout:g} seconds"
        if starting:
            headline = f"the ranks did not start within {STARTUP_SECONDS:g} seconds"
        return _CallFailure(
            timed_out(headline, job.stacks(rank.number for rank in running), returned)
        )
    return [reply for _, reply in sorted(returned.items())]


def _receive(rank: RankProcess) -> worker.Started | worker.Returned | _CallFailure:
    reply: worker.Started | worker.Returned | worker.Raised | None = None
    with contextlib.suppress(EOFError, OSError):
        if wait([rank.channel.fileno()], 0):
            reply = rank.channel.recv()
    if reply is None:
        return _CallFailure(died(rank.number, rank.exit_status(), format_dump(rank.dump())))
    if not isinstance(reply, worker.Started):
        _seen_imports.update(reply.imported)
    if isinstance(reply, worker.Raised):
        message = f"rank {rank.number} failed:\n\n{reply.traceback.rstrip()}"
        return _CallFailure(RankError(message, rank.number, reply.traceback), reply)
    return reply


def world_size_of(mesh: Mapping[str, int]) -> int:
    if not isinstance(mesh, Mapping) or not all(isinstance(name, str) for name in mesh):
        raise TypeError(
            f"`mesh` maps axis names to sizes, as in {{'dp': 2, 'tp': 2}}; got {mesh!r}"
        )
    return mesh_size(mesh, "`mesh`")


_open_pools: set[RankPool] = set()
_shared_pools: dict[tuple[int, str], RankPool] = {}
_shared_lock = threading.Lock()


def shared_pool(world_size: int, backend: str = "gloo") -> RankPool:
    """The pool that `run` uses for this many ranks."""
    with _shared_lock:
        if _shared_pools.get((world_size, backend)) not in _open_pools:
            _shared_pools[world_size, backend] = RankPool(world_size, backend)
        return _shared_pools[world_size, backend]


def close_shared_pools() -> None:
    while _shared_pools:
        _shared_pools.popitem()[1].close()


def run(
    fn: Callable[[DeviceMesh, Unpack[_Args]], _T],
    /,
    *args: Unpack[_Args],
    mesh: Mapping[str, int],
    backend: str = "gloo",
    timeout: float | None = DEFAULT_TIMEOUT,
) -> list[_T]:
    """Call `fn(device_mesh, *args)` on real local ranks, and return their results in rank order.

    The mesh is current, and each rank's generators are seeded with its rank. Closures and functions
    of `__main__` work too. The ranks listen on loopback, and end with this process.

    An exception of `fn` is raised here, with a `RankError` as its `__cause__`. `sys.exit` gives
    `RankError`, a process that ends `RankDied`, and a call that takes too long `RankTimeout`. The
    first failure wins over those that it led to.
    """
    __tracebackhide__ = True
    return shared_pool(world_size_of(mesh), backend).run(fn, *args, mesh=mesh, timeout=timeout)


@atexit.register
def _close_all_pools() -> None:
    for pool in list(_open_pools):
        pool.close()


os.register_at_fork(after_in_child=_open_pools.clear)
