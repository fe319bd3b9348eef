"""What checking costs for torchtitan's llama3 debug model, as clients/torchtitan_step.py runs it.

.venv-clients/bin/python benchmarks/titan.py step [ROUNDS]    a checked step, and the floor
.venv-clients/bin/python benchmarks/titan.py loop [STEPS]     a loop with steps=3, every=1000

Times are CPU time, and the runs that are compared take turns, a step at a time.
"""

import compileall
import contextlib
import multiprocessing
import statistics
import sys
import time
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode
from torch.testing._internal.distributed.fake_pg import FakeStore

import spmd_types as spmd

sys.path.insert(0, str(Path(__file__).parents[1] / "clients"))
import torchtitan_step

WARM_UP = 3


class EmptyMode(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs) if kwargs else func(*args)


def stepper(check, steps):
    torch.set_num_threads(1)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=4)
    return torchtitan_step.build(torchtitan_step.parse(["--check", check, "--steps", str(steps)]))


def timed(function):
    start = time.process_time()
    function()
    return time.process_time() - start


@contextlib.contextmanager
def in_place_of_checker(block):
    """Have torchtitan enter `block()` wherever it would turn checking on."""
    from torchtitan.distributed import ParallelismContext

    activate = ParallelismContext.activate_spmd

    @contextlib.contextmanager
    def activate_with_block(self, *, typechecking=False):
        with activate(self), block() if typechecking else contextlib.nullcontext():
            yield

    with mock.patch.object(ParallelismContext, "activate_spmd", activate_with_block):
        yield


@contextlib.contextmanager
def paused():
    """The mode, the patches and the bookkeeping for FSDP and backward, with no op typed."""
    with spmd.typecheck(local=False), spmd.no_typecheck():
        yield


def step(rounds=60):
    blocks = {
        "unchecked": contextlib.nullcontext,
        "empty mode": EmptyMode,
        "paused": paused,
        "checked": lambda: spmd.typecheck(local=False),
    }
    train, seconds = stepper("global", 4 * (rounds + WARM_UP)), {name: [] for name in blocks}
    for _ in range(rounds + WARM_UP):
        for name, block in blocks.items():
            with in_place_of_checker(block):
                seconds[name].append(timed(train))
    for name, each in seconds.items():
        ratios = [a / b for a, b in zip(each, seconds["unchecked"], strict=True)][WARM_UP:]
        low, _, high = statistics.quantiles(ratios)
        ms, base = (statistics.median(x[WARM_UP:]) * 1e3 for x in (each, seconds["unchecked"]))
        print(f"{name}: {ms:.1f} ms, {ms / base:.2f}x; quartiles of rounds {low:.2f} to {high:.2f}")


def take_turns(order, steps, line):
    train = stepper("global", 2 * steps)
    line.send(None)
    for is_checked in order:
        if is_checked:
            block = spmd.typecheck("permissive", on_error="raise", steps=3, every=1000)
        else:
            block = in_place_of_checker(contextlib.nullcontext)
        start = time.process_time()
        with block as findings:
            for _ in range(steps):
                line.recv()
                line.send(timed(train))
        line.send((time.process_time() - start, findings and findings.summary.checked_steps))


def loop(steps=1000):
    """Two processes can differ by 2% on the same work, so each runs both loops, in turn."""
    compileall.compile_dir(Path(spmd.__file__).parent, quiet=1)  # As pip leaves it.
    lines = []
    for order in ((False, True), (True, False)):
        line, theirs = multiprocessing.Pipe()
        multiprocessing.Process(target=take_turns, args=(order, steps, theirs), daemon=True).start()
        theirs.close()
        line.recv()
        lines.append(line)
    halves = [one_half(each, steps) for each in (lines, lines[::-1])]
    unchecked, checked, between = map(statistics.mean, zip(*halves, strict=True))
    print(f"{steps} steps: unchecked {unchecked:.2f} s, checked {checked:.2f} s,")
    print(f"{checked / unchecked:.4f}x; {between * 1e3:.2f} ms for each step that is not checked")


def one_half(lines, steps):
    """The first of `lines` leads to the unchecked loop."""
    seconds = [[], []]
    for number in range(steps):
        for at in (number % 2, 1 - number % 2):
            lines[at].send(None)
            seconds[at].append(lines[at].recv())
    (unchecked, _), (checked, numbers) = (line.recv() for line in lines)
    print(f"one half: {checked / unchecked:.4f}x, checked in {numbers}")
    extra = [b - a for a, b in zip(*seconds, strict=True)]
    between = [x for n, x in enumerate(extra, 1) if n not in numbers and n + 1 not in numbers]
    return unchecked, checked, statistics.mean(between)


if __name__ == "__main__":
    name, *counts = sys.argv[1:] or ["step"]
    {"step": step, "loop": loop}[name](*map(int, counts))
