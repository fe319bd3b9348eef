"""Running collectives in the background, behind handles that behave as NCCL's do."""

from __future__ import annotations

import collections
import contextlib
import datetime
import queue
import threading
from collections.abc import Callable, Sequence
from typing import Any, Final

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d

from ...._torch.patching import for_good
from ...._torch.private import DisableDispatch, DisableTorchFunction, work_from_future
from .groups import stands_for_nccl

_failures: Final[list[Exception]] = []
"""As on NCCL, nothing works after a call has failed."""


class Task:
    """The part of a call that waits for other ranks."""

    def __init__(self, body: Callable[[], object], results: Sequence[Tensor]) -> None:
        self._body, self._results = body, list(results)
        self._future: torch.futures.Future[Any] = torch.futures.Future()
        self.done = threading.Event()
        self.is_transfer = False
        self.work = work_from_future(self._future.then(_value_or_failure))
        # While we hold the handle, the script is given this same Python object.
        _running[id(self.work)] = self

    def run(self) -> None:
        try:
            with DisableTorchFunction(), DisableDispatch(), torch.inference_mode():
                self._body()
        except Exception as error:
            _failures.append(error)
        del self._body
        self.done.set()
        self._future.set_result(self._results)
        del _running[id(self.work)]


def _value_or_failure(future: Any) -> Any:
    _raise_any_failure()
    return future.value()


def _raise_any_failure() -> None:
    if _failures:
        raise _failures[0]


class _Stream:
    """A group's collectives run one after the other, so each sees what the one before wrote."""

    def __init__(self) -> None:
        self.last: Task | None = None
        self._tasks: queue.SimpleQueue[Task] = queue.SimpleQueue()
        _in_background(self._serve)

    def add(self, task: Task) -> None:
        self.last = task
        self._tasks.put(task)

    def _serve(self) -> None:
        while True:
            self._tasks.get().run()


_running: Final[dict[int, Task]] = {}
_streams: Final[dict[dist.ProcessGroup, _Stream]] = collections.defaultdict(_Stream)
_coalescing: Final[dict[dist.ProcessGroup, list[Task]]] = {}


def _in_background(body: Callable[[], None]) -> None:
    threading.Thread(target=body, name="spmd_types.nccl", daemon=True).start()


def start_collective(group: dist.ProcessGroup, task: Task, is_async: bool) -> None:
    _raise_any_failure()
    _coalescing.get(group, []).append(task)
    _streams[group].add(task)
    if not is_async:
        task.done.wait()
        _raise_any_failure()


def start_transfer(group: dist.ProcessGroup, task: Task) -> None:
    _raise_any_failure()
    _coalescing.get(group, []).append(task)
    task.is_transfer = True
    _in_background(task.run)


def synchronize(*_: Any, **__: Any) -> None:
    """Wait for every call so far, as `torch.cuda.synchronize` does."""
    for task in list(_running.values()):
        task.work.wait()


def install() -> None:
    ours = work_from_future(torch.futures.Future())._get_op_type()

    @for_good.wrap(dist.Work, "wait")
    def wait(original: Any, work: Any, timeout: datetime.timedelta | None = None) -> Any:
        is_plain = type(work) is dist.Work
        if not is_plain or work._get_op_type() != ours:
            return original(work) if timeout is None else original(work, timeout)
        task = _running.get(id(work))
        if task and not task.done.wait(timeout.total_seconds() if timeout else None):
            raise dist.DistBackendError(f"the call did not complete within {timeout}")
        _raise_any_failure()
        return original(work)

    @for_good.wrap(dist.Work, "get_future")
    def get_future(original: Any, work: Any) -> Any:
        # NCCL's future is complete at once, so its callbacks run on the script's own thread.
        if (task := _running.get(id(work))) and not task.is_transfer:
            work.wait()
        return original(work)

    @for_good.wrap(dist.ProcessGroup, "_start_coalescing")
    def start_block(original: Any, group: Any, device: Any) -> None:
        if not stands_for_nccl(group):
            original(group, device)
        _coalescing[group] = []

    @for_good.wrap(dist.ProcessGroup, "_end_coalescing")
    def end_block(original: Any, group: Any, device: Any) -> Any:
        parts = _coalescing.pop(group)
        if not stands_for_nccl(group):
            return original(group, device)
        whole = Task(lambda: [part.done.wait() for part in parts], ())
        start_transfer(group, whole)
        return whole.work

    @for_good.wrap(distributed_c10d, "destroy_process_group", also=[dist])
    def destroy(original: Any, group: Any = None) -> None:
        for owner, stream in list(_streams.items()):
            if stream.last and group in (None, dist.group.WORLD, owner):
                with contextlib.suppress(RuntimeError):
                    stream.last.work.wait()
        original(group)
