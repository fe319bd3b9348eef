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
from .._launch.fork_server import Channel
from .._script import executed_lines
from .._script.run import Script, run_script
from .._script.steps import Steps
from . import dataless
from .collectives import Network
from .kernels import NoDevices
from .records import Order, Replay
from .stubs import checkpoints, cuda, devices, process_groups

load_integrations()  # Once, in the server that forks the ranks.


def serve(channel: Channel) -> None:
    """Sends words of progress, and then a `Replay`."""
    os.dup2(2, 1)
    channel.send(replay(channel.recv(), channel.send))


def replay(order: Order, show: Callable[[str], None]) -> Replay:
    """This changes PyTorch for the rest of the process."""
    setup = order.setup
    reads_rank = threading.Event()
    network = Network(order.rank, order.known)
    process_groups.install(order.rank, setup.world_size, reads_rank.set)
    network.install()
    cuda.install(process_groups.ranks_per_node(setup.world_size))
    checkpoints.install(order.shelf)
    dataless.install()
    torch.compiler.set_stance("force_eager")
    _seed()
    gc.freeze()  # Collections would otherwise walk, and so copy, all that the server imported.
    devices.install(NoDevices(network.communicate, setup.real))
    steps = Steps(setup.steps, show)
    lines = executed_lines.watch_lines(None if setup.is_module else setup.target)
    recorders = {name: make() for name, make in setup.recorders.items()}
    run = run_script(
        Script(setup.target, setup.args, setup.is_module),
        local=setup.local,
        strict=setup.strict,
        # Last, so that the others have seen the step at which it stops the script.
        observers=(*recorders.values(), steps),
    )
    sys.settrace(None)
    return Replay(
        order.rank,
        run.diagnostics,
        run.summary,
        run.failure,
        run.finished,
        stopped=steps.has_stopped,
        steps=steps.done,
        saw_types=steps.saw_types,
        saw_wrapper=steps.saw_wrapper,
        depends_on_rank=reads_rank.is_set() or any(x.is_transfer for x in network.lanes.values()),
        groups=network.groups,
        lanes=network.lanes,
        learnt=network.learnt,
        missed=network.missed,
        lines=lines,
        recordings={name: recorder.result() for name, recorder in recorders.items()},
    )


def _seed() -> None:
    """So that a run can be repeated."""
    random.seed(0)
    torch.default_generator.manual_seed(0)
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed(0)
