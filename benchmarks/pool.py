"""How much a warm pool saves: `python benchmarks/pool.py`. Fails below 20 times."""

import statistics
import sys
import time

import torch
import torch.distributed as dist

from spmd_types.testing import run

MESH = {"dp": 2, "tp": 2}
LEAST_SPEEDUP = 20


def step(mesh):
    x = torch.ones(1024)
    dist.all_reduce(x, group=mesh.get_group("tp"))
    return x.sum().item()


def seconds():
    start = time.perf_counter()
    assert run(step, mesh=MESH) == [2048] * 4
    return time.perf_counter() - start


def seconds_after_a_failure():
    try:
        run(lambda mesh: 1 / 0, mesh=MESH)
    except ZeroDivisionError:
        return seconds()


def main():
    fresh, second = seconds(), seconds()
    rows = {
        "fresh launch": fresh,
        "second call": second,
        "warm call, median of 50": statistics.median(seconds() for _ in range(50)),
        "after a failure, median of 5": statistics.median(
            seconds_after_a_failure() for _ in range(5)
        ),
    }
    for name, taken in rows.items():
        print(f"{name:30}{taken * 1000:9.1f} ms{fresh / taken:8.0f}x")
    return fresh / second >= LEAST_SPEEDUP


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
