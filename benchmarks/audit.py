"""What the audit costs, and that it changes nothing: `python benchmarks/audit.py`.

It fails if the default audit adds more than 25% to a checked step, or if a long audited run of the
example transformer raises an alarm or ends with other bits than a plain one.
"""

import argparse
import contextlib
import statistics
import sys
import time
from pathlib import Path

import torch

import spmd_types as spmd
from spmd_types.testing import run

sys.path.insert(0, str(Path(__file__).parents[1]))
from examples import transformer

MESH = {"dp": 2, "tp": 2}
MOST_ADDED = 0.25
WAYS = {
    "plain": None,
    "checked": False,
    "audited": True,
    "with a tolerance": spmd.Audit(tolerance=1e-5),
    "thorough": spmd.Audit(thorough=True),
}


def time_steps(mesh, config, rounds):
    """CPU and wall seconds of a step in each way. Each has its own block, the dearest use."""
    model = transformer.build(config, mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    times = {way: [] for way in WAYS}
    for step in range(rounds + 1):
        for way, audit in WAYS.items():
            checking = spmd.typecheck(local=False, audit=audit)
            batch = transformer.batch(config, mesh, step)
            torch.distributed.barrier()
            cpu, wall = time.process_time(), time.perf_counter()
            with contextlib.nullcontext() if audit is None else checking:
                transformer.train_step(model, optimizer, mesh, *batch).item()
            times[way].append((time.process_time() - cpu, time.perf_counter() - wall))
    return {way: taken[1:] for way, taken in times.items()}


def cost(args):
    config = transformer.Config(2, args.width, args.width // 64, 2048, 1, args.length)
    ranks = run(time_steps, config, args.rounds, mesh=MESH, backend=args.backend, timeout=None)
    print(f"{config} on {MESH}, median of {args.rounds} steps, mean of the ranks")
    seconds = {
        way: [
            statistics.mean(statistics.median(t[clock] for t in rank[way]) for rank in ranks)
            for clock in (0, 1)
        ]
        for way in WAYS
    }
    for way, taken in seconds.items():
        cells = (
            f"{clock} {own * 1000:7.0f} ms {own / checked - 1:+7.1%}"
            for clock, own, checked in zip(("CPU", "wall"), taken, seconds["checked"], strict=True)
        )
        print(f"{way:18}{'    '.join(cells)}")
    # On a GPU the host's time says little; on a shared CPU, the clock's.
    clock = int(args.backend == "nccl")
    return seconds["audited"][clock] / seconds["checked"][clock] - 1 <= MOST_ADDED


def train_twice(mesh, steps):
    plain, plain_losses = transformer.train(mesh, steps)
    with spmd.typecheck(local=False, audit=True):
        audited, losses = transformer.train(mesh, steps)
    pairs = zip(plain.parameters(), audited.parameters(), strict=True)
    same = (
        torch.equal(a.detach().view(torch.int32), b.detach().view(torch.int32)) for a, b in pairs
    )
    return losses == plain_losses and all(same)


def soak(args):
    same = all(run(train_twice, args.steps, mesh=MESH, backend=args.backend, timeout=None))
    print(f"{args.steps} audited steps: no alarm, and {'the same' if same else 'OTHER'} bits")
    return same


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", choices=["cost", "soak"])
    parser.add_argument("--backend", choices=["gloo", "nccl"], default="gloo")
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args()
    results = [part(args) for part in (cost, soak) if args.only in (None, part.__name__)]
    return all(results)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
