"""Each rank stores one shard of the weight and of its gradient, and clips by the
norm of that shard alone. The shards are scaled by different amounts, which
changes the direction of the update."""

import torch
import torch.nn.functional as F

import spmd_types as spmd

MESH = {"dp": 2}
GLOBAL = True


def step(mesh, bug):
    dp = mesh.get_group("dp")
    with spmd.no_typecheck():
        x = torch.randn(2, 4, 8)[dp.rank()].clone()
        shard = torch.nn.Parameter(torch.randn(2, 3, 8)[dp.rank()].clone())
    spmd.assert_type([x, shard], {"dp": spmd.S(0)})

    y = F.linear(x, spmd.all_gather(shard, dp, src=spmd.S(0), dst=spmd.R))
    (y * y).sum().backward()
    gradient = spmd.assert_type(shard.grad, {"dp": spmd.S(0)})

    squares = (gradient * gradient).sum()
    if not bug:
        squares = spmd.all_reduce(squares, dp, dst=spmd.R)
    # error: SPMD103
    gradient.mul_(squares.rsqrt().clamp(max=1.0))
    return {"shard.grad": gradient}
