"""The process of one replayed rank."""

from __future__ import annotations

import dataclasses
import gc
import os
import random
import sys
import threading
from typing import Final

import torch
import torch._dynamo

from .._checker.loader import load_integrations
from .._launch.fork_server import SocketChannel
from .._script import executed_lines
from .._script.cards import CARDS
from .._script.files.holding import hold_back_writes
from .._script.files.own import let_through
from .._script.records import RankResult
from .._script.run import run_script
from .._script.stubs import generators
from .._script.watch import LineToParent
from . import dataless, loops
from .collectives import Network
from .handover import Handover
from .kernels import NoDevices
from .records import OUTLOOK, Outlook, Replay, ReplayRequest
from .stubs import checkpoints, devices, process_groups

_UNUSUAL_SEED: Final = 1 << 30

load_integrations()  # Once, in the server that forks the ranks.


def serve(channel: SocketChannel) -> None:
    """Sends what `Watch` expects, with a `Replay` as the result."""
    gc.freeze()  # Collections would otherwise walk, and so copy, all that the server imported.
    os.dup2(2, 1)
    line = LineToParent(channel)
    line.send(replay(channel.recv(), line))


def replay(request: ReplayRequest, line: LineToParent) -> Replay:
    """This changes PyTorch for the rest of the process."""
    spec = request.spec
    reads_rank = threading.Event()
    network = Network(request.rank, request.known)
    process_groups.install(request.rank, spec.world_size, reads_rank)
    network.install()
    if request.overlay is not None:
        for folder in spec.own_folders:
            let_through(folder)
        overlay = hold_back_writes(request.overlay, keeps_versions=True)
        network.on_call = Handover(overlay, request.earlier_overlays, network.call_logs).meet
    checkpoints.install()
    dataless.install()
    if not spec.real:
        loops.install()
    gpus = process_groups.ranks_per_node(spec.world_size)
    devices.install(NoDevices(network.communicate, spec.real), CARDS[spec.gpu], gpus)
    _seed(request.rank)
    lines = executed_lines.watch_lines(None if spec.is_module else spec.target)

    def tell(so_far: RankResult) -> None:
        outlook = Outlook(reads_rank.is_set(), network.groups, network.learnt)
        line.tell(dataclasses.replace(so_far, observed={**so_far.observed, OUTLOOK: outlook}))

    result = run_script(spec, line.send, tell)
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


def _seed(rank: int) -> None:
    """So that a run can be repeated. Ranks that the script does not seed draw differently."""
    random.seed(rank and _UNUSUAL_SEED + rank)
    torch.default_generator.manual_seed(rank and _UNUSUAL_SEED + rank)
    generators.seed_all(rank and _UNUSUAL_SEED + rank)
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed(rank and _UNUSUAL_SEED + rank)
