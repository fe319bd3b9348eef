"""A rank of a pool: it takes calls from its channel, one at a time, and answers each."""

from __future__ import annotations

import contextlib
import os
import random
import sys
import time
import traceback
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from .._runtime.mesh.current import set_current_mesh
from .._torch.private import count_function_modes
from .failures import lost_a_peer
from .fork_server import SocketChannel, Surroundings, redirect_output
from .pickling import dumps, loads
from .watchdog import ECHO, last_words

DEVICE_TYPES = {"gloo": "cpu", "nccl": "cuda"}
SLOW_IMPORTS = (
    "numpy.random",
    "torch._dynamo",
    "torch.distributed.tensor",
    "torch.fx.experimental.symbolic_shapes",
    "pytest",
    "spmd_types.checker",
    "spmd_types._audit",
)
"""Safe to import before a fork, and worth it once they are seen to be used."""

# Each group holds threads and sockets, so ranks that have made this many are replaced.
_MOST_GROUPS = 64


@dataclass(frozen=True)
class CallRequest:
    work: bytes
    """The pickled function and its arguments."""
    mesh: tuple[tuple[str, int], ...]
    backend: str
    surroundings: Surroundings


class Started:
    """The imports are done and the mesh is built."""


@dataclass(frozen=True)
class Returned:
    value: bytes
    reusable: bool
    audited_blocks: int
    imported: list[str]


@dataclass(frozen=True)
class Raised:
    error: bytes | None
    traceback: str
    time: float
    is_echo: bool
    """Whether it looks like the result of another rank's failure."""
    imported: list[str]


def serve(channel: SocketChannel) -> None:
    meshes: dict[tuple[tuple[str, int], ...], DeviceMesh] = {}
    last_words.append(lambda error: channel.send(_raised(error)))
    while True:
        try:
            redirect_output(*channel.recv_files(2))
            call: CallRequest = channel.recv()
        except (EOFError, OSError):
            os._exit(0)
        reply: Returned | Raised
        try:
            reply = _answer(call, channel, meshes)
        except BaseException as error:
            # The groups stay open, so that the other ranks wait instead of failing in turn.
            reply = _raised(error)
        channel.send(reply)


def _answer(
    call: CallRequest, channel: SocketChannel, meshes: dict[tuple[tuple[str, int], ...], DeviceMesh]
) -> Returned:
    call.surroundings.adopt()
    rank, device_type = int(os.environ["RANK"]), DEVICE_TYPES[call.backend]
    if device_type == "cuda":
        torch.cuda.set_device(rank)
    if not dist.is_initialized():
        dist.init_process_group(call.backend)
    if call.mesh not in meshes:
        names, sizes = zip(*call.mesh, strict=True)
        meshes[call.mesh] = init_device_mesh(device_type, sizes, mesh_dim_names=names)
    mesh, groups = meshes[call.mesh], set(_groups())
    torch.set_default_dtype(torch.float32)
    function, args = loads(call.work)
    seed_generators(rank)
    channel.send(Started())
    with set_current_mesh(mesh), torch.enable_grad():
        result = function(mesh, *args)
    try:
        value = dumps(result)
    except Exception as error:
        raise TypeError(f"the result of `fn` cannot be pickled: {error}") from error
    reusable = groups <= _groups() and len(_groups()) <= _MOST_GROUPS and not Lockstep.is_broken
    # A mode left behind, such as a default device, would change the next call.
    reusable = reusable and not count_function_modes()
    return Returned(value, reusable, Lockstep.blocks, slow_imports())


def seed_generators(seed: int) -> None:
    random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed(seed)


def slow_imports() -> list[str]:
    return [name for name in SLOW_IMPORTS if name in sys.modules]


def _groups() -> set[dist.ProcessGroup]:
    return set(dist.distributed_c10d._world.pg_map)


def _raised(error: BaseException) -> Raised:
    now, pickled = time.monotonic(), None
    # These two would end the caller's process.
    if not isinstance(error, SystemExit | KeyboardInterrupt):
        with contextlib.suppress(Exception):
            pickled = dumps(error)
    entry = error.__traceback__
    while entry and entry.tb_next and entry.tb_frame.f_globals is globals():
        entry = entry.tb_next
    text = "".join(traceback.format_exception(type(error), error, entry))
    is_echo = vars(error).get(ECHO, lost_a_peer(text))
    return Raised(pickled, text, now, is_echo, slow_imports())


class Lockstep:
    blocks = 0
    """How many audited blocks this process has entered. Their numbers tell them apart."""
    is_broken = False
    """Whether one failed with a collective unmatched, which spoils its process group."""
