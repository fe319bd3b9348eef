"""The process of one replayed rank."""

from __future__ import annotations

import gc
import os
import random
import sys
import threading
from collections.abc import Callable

import torch
import torch._dynamo

from .._checker.loader import load_integrations
from .._launch.fork_server import SocketChannel
from .._script import executed_lines
from .._script.cards import CARDS
from .._script.run import run_script
from . import dataless
from .collectives import Network
from .kernels import NoDevices
from .records import Replay, ReplayRequest
from .stubs import checkpoints, devices, process_groups

load_integrations()  # Once, in the server that forks the ranks.


def serve(channel: SocketChannel) -> None:
    """Sends words of progress, and then a `Replay`."""
    os.dup2(2, 1)
    channel.send(replay(channel.recv(), channel.send))


def replay(request: ReplayRequest, show: Callable[[str], None]) -> Replay:
    """This changes PyTorch for the rest of the process."""
    spec = request.spec
    reads_rank = threading.Event()
    network = Network(request.rank, request.known)
    process_groups.install(request.rank, spec.world_size, reads_rank.set)
    network.install()
    checkpoints.install(request.scratch_folder)
    dataless.install()
    _seed()
    gc.freeze()  # Collections would otherwise walk, and so copy, all that the server imported.
    gpus = process_groups.ranks_per_node(spec.world_size)
    devices.install(NoDevices(network.communicate, spec.real), CARDS[spec.gpu], gpus)
    lines = executed_lines.watch_lines(None if spec.is_module else spec.target)
    result = run_script(spec, show)
    sys.settrace(None)
    return Replay(
        **vars(result),
        rank=request.rank,
        depends_on_rank=reads_rank.is_set()
        or any(x.is_transfer for x in network.call_logs.values()),
        groups=network.groups,
        call_logs=network.call_logs,
        learnt=network.learnt,
        missed=network.missed,
        lines=lines,
    )


def _seed() -> None:
    """So that a run can be repeated."""
    random.seed(0)
    torch.default_generator.manual_seed(0)
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed(0)
