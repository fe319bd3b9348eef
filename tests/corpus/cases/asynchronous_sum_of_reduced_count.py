"""A token count that has already been summed is summed again by an asynchronous
all-reduce."""

import torch
import torch.distributed as dist

import spmd_types as spmd

MESH = {"dp": 2}


def step(mesh, bug):
    dp = mesh.get_group("dp")
    with spmd.no_typecheck():
        tokens = torch.tensor([[3.0], [5.0]])[dp.rank()].clone()
    spmd.assert_type(tokens, {"dp": spmd.P})

    for _ in range(2 if bug else 1):
        # error: SPMD111
        dist.all_reduce(tokens, group=dp, async_op=True).wait()
    return {"scale": tokens.reciprocal()}
