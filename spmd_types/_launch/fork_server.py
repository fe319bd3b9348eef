"""A process that imports torch once, forks ranks from it, and kills them when its parent ends.

It is a fresh interpreter that never computes or touches a device, so forking it is safe.
`multiprocessing`'s own server would run the user's `__main__` again, and leaves orphans.

Each rank has a status socket to the parent. The server writes the rank's id to it, and later
its exit status. When the parent shuts it down, the rank's process group is killed.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib
import os
import select
import signal
import socket
import struct
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.reduction import recvfds, sendfds
from typing import Any, NoReturn

from .watchdog import die_with, dump_stacks_to

NUMBER = struct.Struct("i")


class SocketChannel:
    """One end of a socket pair, which carries pickled messages and open files."""

    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self._socket = socket.socket(fileno=descriptor)
        self._socket.setblocking(True)
        self._connection = Connection(os.dup(descriptor))
        self.send, self.recv = self._connection.send, self._connection.recv

    def fileno(self) -> int:
        return self._socket.fileno()

    def send_files(self, descriptors: Sequence[int]) -> None:
        sendfds(self._socket, list(descriptors))

    def recv_files(self, count: int) -> list[int]:
        return recvfds(self._socket, count)

    def close(self) -> None:
        self._connection.close()
        self._socket.close()


@dataclass(frozen=True)
class Surroundings:
    """What a child would inherit if it were started now."""

    environment: dict[str, str]
    directory: str
    path: list[str]

    @staticmethod
    def here() -> Surroundings:
        return Surroundings(dict(os.environ), os.getcwd(), list(sys.path))

    def adopt(self) -> None:
        for name in os.environ.keys() - self.environment.keys():
            del os.environ[name]
        os.environ.update(self.environment)
        os.chdir(self.directory)
        sys.path[:] = self.path


@dataclass(frozen=True)
class Request:
    """Start a rank that calls `module.function(channel)`."""

    module: str
    function: str
    surroundings: Surroundings
    preload: Sequence[str]


def redirect_output(stdout: int, stderr: int) -> None:
    for source, target in ((stdout, 1), (stderr, 2)):
        os.dup2(source, target)
        os.close(source)


def _import_for_good(name: str) -> None:
    """Imports make little garbage, and each collection would walk all that they have made."""
    gc.disable()
    try:
        importlib.import_module(name)
    finally:
        gc.enable()


def serve(descriptor: int, parent: int) -> None:
    """Serve until `parent` ends. Returns only in a rank, once that has done its work."""
    _Server(SocketChannel(descriptor), parent).serve_until_forked()()


class _Server:
    def __init__(self, requests: SocketChannel, parent: int) -> None:
        self._requests, self._parent = requests, parent
        self._status_sockets: dict[int, socket.socket] = {}
        self._killed: set[int] = set()
        self._signals, self._wakeup = socket.socketpair()

    def serve_until_forked(self) -> Callable[[], None]:
        self._wakeup.setblocking(False)
        signal.set_wakeup_fd(self._wakeup.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGTERM, self._quit)
        # The sockets stay open if the parent has forked, and nobody reads them during an import.
        signal.signal(signal.SIGALRM, self._check_parent)
        signal.siginterrupt(signal.SIGALRM, False)
        signal.setitimer(signal.ITIMER_REAL, 1, 1)
        while True:
            held = {
                s.fileno(): pid
                for pid, s in self._status_sockets.items()
                if pid not in self._killed
            }
            poller = select.poll()
            for source in (self._requests.fileno(), self._signals.fileno(), *held):
                poller.register(source, select.POLLIN)
            ready = {source for source, _ in poller.poll()}
            for source in ready & held.keys():
                self._kill(held[source])
            if self._signals.fileno() in ready:
                self._signals.recv(4096)
                self._reap()
            if self._requests.fileno() in ready and (rank := self._fork()):
                return rank

    def _fork(self) -> Callable[[], None] | None:
        try:
            files = self._requests.recv_files(5)
            request: Request = self._requests.recv()
        except (EOFError, OSError):
            self._quit()
        # Elsewhere, system libraries that torch loads do not survive a fork.
        for name in (*request.preload, request.module) if sys.platform == "linux" else ():
            with contextlib.suppress(Exception):  # A rank that needs it will report the failure.
                _import_for_good(name)
        server, status_socket = os.getpid(), socket.socket(fileno=files.pop(0))
        pid = os.fork()
        if pid == 0:
            self._forget(status_socket)
            return functools.partial(_be_rank, request, server, *files)
        self._status_sockets[pid] = status_socket
        with contextlib.suppress(OSError):
            os.setpgid(pid, pid)
        with contextlib.suppress(OSError):
            status_socket.sendall(NUMBER.pack(pid))
        for file in files:
            os.close(file)
        return None

    def _forget(self, status_socket: socket.socket) -> None:
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGALRM):
            signal.signal(number, signal.SIG_DFL)
        self._requests.close()
        for end in (status_socket, self._signals, self._wakeup, *self._status_sockets.values()):
            end.close()

    def _kill(self, pid: int) -> None:
        self._killed.add(pid)
        with contextlib.suppress(OSError):
            os.killpg(pid, signal.SIGKILL)

    def _reap(self) -> None:
        for pid in list(self._status_sockets):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                self._kill(pid)  # Whatever it started, such as a data loader's workers.
                self._killed.remove(pid)
                with self._status_sockets.pop(pid) as status_socket, contextlib.suppress(OSError):
                    status_socket.sendall(NUMBER.pack(os.waitstatus_to_exitcode(status)))

    def _check_parent(self, *_: Any) -> None:
        if os.getppid() != self._parent:
            self._quit()

    def _quit(self, *_: Any) -> NoReturn:
        for pid in self._status_sockets:
            self._kill(pid)
        with contextlib.suppress(ChildProcessError):
            while True:
                os.wait()
        os._exit(0)


def _be_rank(
    request: Request, server: int, channel: int, stacks: int, stdout: int, stderr: int
) -> None:
    os.setpgid(0, 0)
    die_with(server)
    redirect_output(stdout, stderr)
    dump_stacks_to(stacks)
    request.surroundings.adopt()
    # Separate processes would not share these states. Python's own is reseeded by the fork.
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    getattr(importlib.import_module(request.module), request.function)(SocketChannel(channel))
