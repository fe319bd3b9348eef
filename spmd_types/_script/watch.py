"""Hearing local ranks out, however they end. The watching side needs no torch."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import signal
import socket
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from multiprocessing.connection import wait
from typing import Any, Final

from .._launch.failures import died, format_ranks
from .._launch.fork_server import SocketChannel
from .._launch.launcher import RankProcess, dumps_of
from .._launch.watchdog import main_thread_frames
from .records import Interim, RankResult, ShowProgress

ENDINGS: Final = (signal.SIGINT, signal.SIGTERM)
SILENCE_SECONDS = 60.0
_STACK_SECONDS: Final = 3.0
_PACKAGE: Final = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")


def with_earlier_observations(result: RankResult, earlier: RankResult) -> RankResult:
    """News of a finding comes without them."""
    return dataclasses.replace(result, observed={**earlier.observed, **result.observed})


class LineToParent:
    """A rank sends words of progress and `Interim`s, from any thread, and then its result."""

    def __init__(self, channel: SocketChannel) -> None:
        self.latest = RankResult()
        self._channel, self._lock = channel, threading.RLock()

    def send(self, message: str | Interim | RankResult) -> None:
        with self._lock:
            self._channel.send(message)

    def tell(self, so_far: RankResult) -> None:
        self.latest = with_earlier_observations(so_far, self.latest)
        self.send(Interim(so_far))


class Watch:
    """`timeout` is that of `ScriptSpec`. It runs from when the first ranks have started."""

    def __init__(self, timeout: float | None, show: ShowProgress) -> None:
        self.show = show
        self._timeout, self._deadline = timeout, math.inf
        self._latest: dict[int, RankResult] = {}
        self._kept: weakref.WeakKeyDictionary[RankProcess, list[Any]] = weakref.WeakKeyDictionary()
        """The messages of ranks that run ahead of their turn. None is the end of them."""
        self._ahead: Callable[[], Iterable[RankProcess]] = tuple
        self._on_interim: Callable[[RankResult], None] = lambda so_far: None

    def results_of(
        self,
        ranks: Sequence[RankProcess],
        grace: float = 0.0,
        *,
        ahead: Callable[[], Iterable[RankProcess]] = tuple,
        on_interim: Callable[[RankResult], None] = lambda so_far: None,
    ) -> dict[int, RankResult]:
        """After one rank has failed, the others have `grace` seconds to end.

        What the ranks in `ahead()` send is kept for a later call, so that they need not wait.
        """
        self._ahead, self._on_interim = ahead, on_interim
        self._deadline = min(self._deadline, time.monotonic() + (self._timeout or math.inf))
        self._latest = {}
        results: dict[int, RankResult] = {}
        with _interruptions() as interruption:
            self._collect(ranks, grace, results, interruption)
            was_interrupted = bool(wait([interruption], 0))
        running = [rank for rank in ranks if rank.number not in results]
        if was_interrupted or time.monotonic() >= self._deadline:
            for number, dump in dumps_of(running, _STACK_SECONDS).items():
                results[number] = dataclasses.replace(
                    self._latest.get(number, RankResult()),
                    failure=_own_stack(dump) or "  outside the script",
                    was_interrupted=was_interrupted,
                    timed_out=not was_interrupted,
                )
        return {**{n: each for n, each in self._latest.items() if each.diagnostics}, **results}

    def await_ends(self, ranks: Sequence[RankProcess]) -> None:
        """The script's threads and exit handlers may still be saving something."""
        with _interruptions() as interruption:
            for rank in ranks:
                while (left := self._deadline - time.monotonic()) > 0:
                    if wait([rank.status_socket, interruption], min(left, SILENCE_SECONDS)):
                        break
                    _say(f"rank {rank.number} has finished, but its process goes on")

    def _collect(
        self,
        ranks: Sequence[RankProcess],
        grace: float,
        results: dict[int, RankResult],
        interruption: socket.socket,
    ) -> None:
        deadline, heard_at, silence = self._deadline, time.monotonic(), SILENCE_SECONDS
        while len(results) < len(ranks) and (now := time.monotonic()) < deadline:
            running = [rank for rank in ranks if rank.number not in results]
            if now >= heard_at + silence:
                if self._timeout is not None:
                    _announce_silence(running, silence)
                silence *= 2
            sources: dict[Any, RankProcess] = {
                end: rank for rank in running for end in (rank.channel, rank.status_socket)
            }
            early: dict[Any, RankProcess] = {
                x.channel: x for x in self._ahead() if None not in self._kept.get(x, ())[-1:]
            }
            ready: list[Any] = [rank.channel for rank in running if self._kept.get(rank)]
            seconds = min(deadline, heard_at + silence) - now
            ready = ready or wait([*sources, *early, interruption], seconds)
            if ready == [interruption]:
                return
            for rank in (early[end] for end in ready if end in early):
                self._kept.setdefault(rank, []).append(_next_message(rank))
            for rank in {sources[end] for end in ready if end in sources}:
                heard_at, silence = time.monotonic(), SILENCE_SECONDS
                if (result := self._receive(rank)) is not None:
                    results[rank.number] = result
                    if not result.finished:
                        deadline = min(deadline, heard_at + grace)

    def _receive(self, rank: RankProcess) -> RankResult | None:
        """None if the rank goes on."""
        latest, kept = self._latest.get(rank.number, RankResult()), self._kept.get(rank)
        message = kept.pop(0) if kept else _next_message(rank)
        if isinstance(message, RankResult):
            return message
        if isinstance(message, Interim):
            self._latest[rank.number] = with_earlier_observations(message.result, latest)
            self._on_interim(message.result)
        elif isinstance(message, str):
            self.show(rank.number, message)
        else:
            death = died(rank.number, rank.exit_status(), _own_stack(rank.dump()))
            return dataclasses.replace(latest, failure=str(death), has_died=True)
        return None


def _next_message(rank: RankProcess) -> Any:
    with contextlib.suppress(EOFError, OSError):
        return rank.channel.recv() if wait([rank.channel.fileno()], 0) else None
    return None


def _own_stack(dump: str) -> str:
    frames = [
        frame
        for frame in main_thread_frames(dump)
        if not frame.filename.startswith(_PACKAGE)
        and "runpy" not in os.path.basename(frame.filename)
    ]
    return "".join(traceback.format_list(frames)).rstrip()


def _announce_silence(ranks: Sequence[RankProcess], seconds: float) -> None:
    ranks_at: dict[str, list[int]] = {}
    for number, dump in dumps_of(ranks, _STACK_SECONDS).items():
        ranks_at.setdefault(_own_stack(dump), []).append(number)
    _say(f"no step has ended for {seconds:g} s. Ctrl-C reports what was found; see also --timeout")
    for stack, numbers in ranks_at.items():
        print(f"{format_ranks(numbers)}:\n{stack}", file=sys.stderr, flush=True)


def _say(text: str) -> None:
    print(f"spmd-types: {text}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def _interruptions() -> Iterator[socket.socket]:
    """A socket that Ctrl-C makes readable, so that no message is cut in two.

    SIGTERM, with which a CI job is cancelled, does the same.
    """
    readable, writable = socket.socketpair()
    is_main = threading.current_thread() is threading.main_thread()
    with readable, writable, contextlib.ExitStack() as restore:
        for number in ENDINGS if is_main else ():
            before = signal.signal(number, lambda *_: writable.send(b"!"))
            restore.callback(signal.signal, number, before)
        yield readable
