"""A metric is summed by a functional all-reduce and its result is summed again."""

import torch
import torch.distributed._functional_collectives as funcol

import spmd_types as spmd

MESH = {"dp": 2}


def step(mesh, bug):
    dp = mesh.get_group("dp")
    with spmd.no_typecheck():
        hits = torch.rand(2, 4)[dp.rank()].clone()
    spmd.assert_type(hits, {"dp": spmd.V})

    for _ in range(2 if bug else 1):
        # error: SPMD111
        hits = funcol.wait_tensor(funcol.all_reduce(hits, "sum", dp))
    return {"accuracy": hits / 8}
