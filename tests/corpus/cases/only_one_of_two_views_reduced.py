"""A sum and a count are packed in one tensor and only the sum's view is reduced,
so the mean divides by this rank's count."""

import torch
import torch.distributed as dist

import spmd_types as spmd

MESH = {"dp": 2}


def step(mesh, bug):
    dp = mesh.get_group("dp")
    with spmd.no_typecheck():
        packed = torch.tensor([[6.0, 3.0], [4.0, 5.0]])[dp.rank()].clone()
    spmd.assert_type(packed, {"dp": spmd.P})

    if not bug:
        dist.all_reduce(packed, group=dp)
    total, count = packed.chunk(2)
    if bug:
        dist.all_reduce(total, group=dp)
    # error: SPMD103
    return {"mean": total / count}
