"""What checking costs for a whole training step, over many steps, and for a large bucket.

python benchmarks/step.py [step] [memory] [bucket]       times are CPU time
"""

import contextlib
import gc
import sys
import time
import tracemalloc
from pathlib import Path

import torch
import torch.distributed as dist

import spmd_types as spmd
from spmd_types.testing import fake_mesh

sys.path.insert(0, str(Path(__file__).parents[1]))
from examples import transformer


def stepper(mesh, config):
    model = transformer.build(config, mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, foreach=True)
    batch = transformer.batch(config, mesh, 0)
    return lambda: transformer.train_step(model, optimizer, mesh, *batch)


def timed(function):
    start = time.thread_time()
    function()
    return (time.thread_time() - start) * 1e3


def step(mesh):
    sizes = {
        "tiny": transformer.Config(layers=4),
        "width 1024": transformer.Config(layers=4, width=1024, heads=8, length=128),
    }
    contexts = {
        "off": contextlib.nullcontext,
        "local": spmd.typecheck,
        "global": lambda: spmd.typecheck(local=False),
    }
    for name, config in sizes.items():
        steps = {mode: stepper(mesh, config) for mode in contexts}
        best = dict.fromkeys(contexts, float("inf"))
        for _ in range(20 if name == "tiny" else 5):
            for mode, context in contexts.items():
                with context():
                    best[mode] = min(best[mode], timed(steps[mode]))
        shown = (f"{mode} {ms:.1f} ms ({ms / best['off']:.2f}x)" for mode, ms in best.items())
        print(f"step, {name}: " + ", ".join(shown))


def memory(mesh):
    train = stepper(mesh, transformer.Config(layers=1))
    with spmd.typecheck(local=False):
        train()
        tracemalloc.start()
        for done in range(1, 1001):
            train()
            if done in (100, 1000):
                gc.collect()
                held, objects = tracemalloc.get_traced_memory()[0], len(gc.get_objects())
                print(f"memory, after {done} steps: {held / 1024:.0f} KiB, {objects} objects")
    tracemalloc.stop()


def bucket(mesh):
    def fill_reduce_and_apply(flat, views, weights, shares):
        flat.zero_()
        for view, share in zip(views, shares, strict=True):
            view.add_(share)
        dist.all_reduce(flat.div_(2), group=mesh.get_group("dp"))
        for weight, view in zip(weights, views, strict=True):
            weight.sub_(view)

    for count in (100, 1000, 10_000):
        kinds = [{"tp": (spmd.V, spmd.I)[at % 2]} for at in range(count)]
        weights = [spmd.assert_type(torch.ones(8), {"dp": spmd.R}, kind) for kind in kinds]
        shares = [spmd.assert_type(torch.ones(8), {"dp": spmd.P}, kind) for kind in kinds]
        with spmd.typecheck():
            flat = torch.zeros(8 * count)
            arguments = flat, flat.split(8), weights, shares
            ms = min(timed(lambda a=arguments: fill_reduce_and_apply(*a)) for _ in range(3))
        print(f"bucket of {count} views: {ms:.1f} ms, {ms * 1e3 / count:.0f} us for each")


if __name__ == "__main__":
    torch.set_num_threads(1)
    with fake_mesh(dp=2, tp=2) as mesh:
        for benchmark in (step, memory, bucket):
            if benchmark.__name__ in sys.argv or len(sys.argv) == 1:
                benchmark(mesh)
