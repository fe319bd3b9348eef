"""Starting local ranks as torchrun would, on loopback, and ending them."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from multiprocessing.connection import wait
from pathlib import Path
from typing import IO

from .fork_server import NUMBER, Request, SocketChannel, Surroundings
from .torchrun import LOOPBACK, rank_variables
from .watchdog import STACK_SIGNAL, format_dump, is_whole

MOST_LOCAL_RANKS = 128
STARTUP_SECONDS = 600.0

_PATIENCE_SECONDS = 20.0
_BOOTSTRAP = (
    "import sys; sys.path[:] = sys.argv[3:]; del sys.argv[3:]; "
    "from spmd_types._launch.fork_server import serve; serve(*map(int, sys.argv[1:]))"
)


class _ForkServer:
    """This process's fork server, started on first use and again if it has ended."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._lock = threading.Lock()
        self._running: tuple[subprocess.Popen[bytes], SocketChannel] | None = None

    def send(self, request: Request, files: Sequence[int]) -> None:
        with self._lock:
            if self._running is None or self._running[0].poll() is not None:
                self.stop()
                self._running = self._start()
            self._running[1].send_files(files)
            self._running[1].send(request)

    def _start(self) -> tuple[subprocess.Popen[bytes], SocketChannel]:
        ours, theirs = socket.socketpair()
        path = [*map(str, sys.path), str(Path(__file__).parents[2])]
        with theirs:
            process = subprocess.Popen(
                [
                    sys.executable,
                    "-u",
                    "-c",
                    _BOOTSTRAP,
                    str(theirs.fileno()),
                    str(os.getpid()),
                    *path,
                ],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env={"OMP_NUM_THREADS": "1", **os.environ},
                pass_fds=[theirs.fileno()],
                # Ctrl-C is for the parent, which then ends the ranks.
                start_new_session=True,
            )
        return process, SocketChannel(ours.detach())

    def stop(self) -> None:
        running, self._running = self._running, None
        if running is not None:
            running[0].terminate()
            running[0].wait()
            running[1].close()


fork_server = _ForkServer()
atexit.register(fork_server.stop)
os.register_at_fork(after_in_child=fork_server.forget)


class RankProcess:
    """`channel` leads to its entry function. `status_socket` is readable once it has ended."""

    def __init__(self, number: int, request: Request, output: IO[bytes] | None = None) -> None:
        self.number = number
        self.pid: int | None = None
        self._status: int | None = None
        self._stacks = tempfile.TemporaryFile()  # noqa: SIM115
        self.status_socket, far_status = socket.socketpair()
        channel, far_channel = socket.socketpair()
        self.channel = SocketChannel(channel.detach())
        with far_status, far_channel:
            files = [far_status.fileno(), far_channel.fileno(), self._stacks.fileno()]
            fork_server.send(request, files + ([output.fileno()] * 2 if output else [1, 2]))

    def _read_number(self, seconds: float) -> int | None:
        if not wait([self.status_socket], seconds):
            return None
        data = self.status_socket.recv(NUMBER.size)
        return NUMBER.unpack(data)[0] if data else None

    def await_start(self) -> None:
        self.pid = self._read_number(STARTUP_SECONDS)
        if self.pid is None:
            raise RuntimeError(f"rank {self.number} could not be started; see standard error")

    def exit_status(self) -> int | None:
        """Wait a while for the end. Minus the signal's number if killed; None if not known."""
        if self._status is None and self.pid is not None:
            self._status = self._read_number(_PATIENCE_SECONDS)
        return self._status

    def has_ended(self) -> bool:
        return bool(wait([self.status_socket], 0))

    def dump(self) -> str:
        """The stacks written so far, on request or by a crash."""
        return os.pread(self._stacks.fileno(), 1 << 20, 0).decode(errors="replace")

    def request_dump(self) -> None:
        self._stacks.seek(0)
        self._stacks.truncate()
        if self.pid is not None and not self.has_ended():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, STACK_SIGNAL)
                os.kill(self.pid, signal.SIGCONT)

    def kill(self) -> None:
        with contextlib.suppress(OSError):
            self.status_socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self.exit_status()
        self.status_socket.close()
        self.channel.close()
        self._stacks.close()


def dumps_of(ranks: Sequence[RankProcess], seconds: float = _PATIENCE_SECONDS) -> dict[int, str]:
    """Ask these ranks for their stacks, and wait for them."""
    for rank in ranks:
        rank.request_dump()
    deadline = time.monotonic() + seconds
    for rank in ranks:
        while not (is_whole(rank.dump()) or rank.has_ended() or time.monotonic() > deadline):
            time.sleep(0.02)
    return {rank.number: rank.dump() for rank in ranks}


class LocalJob:
    """Ranks that each call `entry(channel)`, in which `init_process_group()` works.

    `entry` is a module-level function. `preload` names modules to import before forking, which
    must neither start threads nor touch a device.
    """

    def __init__(
        self, entry: Callable[[SocketChannel], None], world_size: int, preload: Iterable[str] = ()
    ) -> None:
        # `check` starts its ranks without loading torch.
        from .._torch.private import TCPStore

        self.world_size = world_size
        self.ranks: list[RankProcess] = []
        self._entry, self._preload = entry, ("torch", *preload)
        self._killed = False
        # Left to itself, a TCPStore listens on every interface.
        listener = socket.create_server((LOOPBACK, 0))
        self._port = listener.getsockname()[1]
        self._store: TCPStore | None = TCPStore(
            LOOPBACK,
            self._port,
            is_master=True,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )

    def start(self) -> None:
        here, entry = Surroundings.here(), self._entry
        for number in range(self.world_size):
            if self._killed:
                raise RuntimeError("the ranks were ended while they were starting")
            surroundings = self.surroundings(number, here)
            request = Request(entry.__module__, entry.__name__, surroundings, self._preload)
            self.ranks.append(RankProcess(number, request))
            self.ranks[-1].await_start()

    def surroundings(self, rank: int, base: Surroundings) -> Surroundings:
        """`base`, with the variables that torchrun sets."""
        ours = rank_variables(rank, self.world_size, self.world_size, self._port)
        environment = {"OMP_NUM_THREADS": "1", **base.environment, **ours}
        return dataclasses.replace(base, environment=environment)

    def stacks(self, numbers: Iterable[int]) -> dict[int, str]:
        """What these ranks are doing now. The text is empty for one that does not answer."""
        dumps = dumps_of([self.ranks[number] for number in numbers])
        return {number: format_dump(dump) for number, dump in dumps.items()}

    def kill(self) -> None:
        """Have the ranks killed, without waiting. Any thread may call this."""
        self._killed = True
        for rank in self.ranks:
            rank.kill()

    def close(self) -> None:
        """Kill the ranks, wait until they are gone, and release everything."""
        self.kill()
        for rank in self.ranks:
            rank.close()
        self._store = None
