"""What a collective or an annotation costs with checking off, in microseconds of CPU time.

It uses the public API alone, so it runs with any `spmd_types` on the path. Tensors are tiny and the
process group is fake: what is left is the cost of the call.

    OMP_NUM_THREADS=1 python benchmarks/collectives.py
"""

import time

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

import spmd_types as spmd
from spmd_types import I, P, R, S, V

CALLS, REPEATS = 100, 15


def microseconds(call):
    best = float("inf")
    for _ in range(REPEATS):
        start = time.process_time()
        for _ in range(CALLS):
            call()
        best = min(best, time.process_time() - start)
    return best / CALLS * 1e6


def operations(tp):
    return {
        "all_reduce": lambda x: spmd.all_reduce(x, tp, dst=R),
        "all_reduce by name": lambda x: spmd.all_reduce(x, "tp", dst=I),
        "all_gather V": lambda x: spmd.all_gather(x, tp, dst=R),
        "all_gather S(0)": lambda x: spmd.all_gather(x, tp, src=S(0), dst=R),
        "all_gather S(1)": lambda x: spmd.all_gather(x, tp, src=S(1), dst=R),
        "reduce_scatter V": lambda x: spmd.reduce_scatter(x, tp),
        "reduce_scatter S(0)": lambda x: spmd.reduce_scatter(x, tp, dst=S(0)),
        "reduce_scatter S(1)": lambda x: spmd.reduce_scatter(x, tp, dst=S(1)),
        "all_to_all V": lambda x: spmd.all_to_all(x, tp),
        "all_to_all S(0), S(1)": lambda x: spmd.all_to_all(x, tp, src=S(0), dst=S(1)),
        "convert I, R": lambda x: spmd.convert(x, tp, src=I, dst=R),
        "convert R, P": lambda x: spmd.convert(x, tp, src=R, dst=P),
        "convert R, S(1)": lambda x: spmd.convert(x, tp, src=R, dst=S(1)),
        "convert R, R": lambda x: spmd.convert(x, tp, src=R, dst=R),
        "reinterpret V, P": lambda x: spmd.reinterpret(x, tp, src=V, dst=P),
        "reinterpret I, V": lambda x: spmd.reinterpret(x, tp, src=I, dst=V),
        "redistribute S(1), R": lambda x: spmd.redistribute(x, tp, src=S(1), dst=R),
    }


def annotations(tp):
    spec = spmd.PartitionSpec(("dp", "tp"), None)
    return {
        "assert_type group": lambda x: spmd.assert_type(x, {tp: V}),
        "assert_type names": lambda x: spmd.assert_type(x, {"dp": V, "tp": R}),
        "assert_type bare": lambda x: spmd.assert_type(x, R),
        "assert_type S(d)": lambda x: spmd.assert_type(x, {"dp": S(0), "tp": S(1)}),
        "assert_type spec": lambda x: spmd.assert_type(x, {}, spec),
    }


def report(name, *calls):
    print(f"{name:24}" + "".join(f"{microseconds(call):12.1f}" for call in calls))


def time_operation(name, run):
    plain, leaf = torch.ones(4, 8), torch.ones(4, 8, requires_grad=True)
    seed = torch.ones_like(run(plain))
    report(
        name,
        lambda: run(plain),
        lambda: run(leaf),
        lambda: torch.autograd.grad(run(leaf), leaf, seed),
    )


def time_annotation(name, run):
    plain, typed = torch.ones(4, 8), run(torch.ones(4, 8))
    parameter = run(torch.nn.Parameter(torch.ones(4, 8)))
    report(name, lambda: run(plain.detach()), lambda: run(typed), lambda: run(parameter))


def main():
    dist.init_process_group("fake", rank=0, world_size=8, store=FakeStore())
    mesh = init_device_mesh("cpu", (2, 4), mesh_dim_names=("dp", "tp"))
    with spmd.set_current_mesh(mesh):
        print(f"{'':24}{'no grad':>12}{'forward':>12}{'+ backward':>12}")
        for name, run in operations(mesh.get_group("tp")).items():
            time_operation(name, run)
        print(f"{'':24}{'untyped':>12}{'typed':>12}{'parameter':>12}")
        for name, run in annotations(mesh.get_group("tp")).items():
            time_annotation(name, run)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
