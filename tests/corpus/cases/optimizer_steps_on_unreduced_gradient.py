"""Data-parallel training steps the optimizer before the gradients are summed
across ranks, so the replicas of the weight drift apart."""

import torch
import torch.distributed as dist

import spmd_types as spmd

MESH = {"dp": 2}


def step(mesh, bug):
    dp = mesh.get_group("dp")
    with spmd.no_typecheck():
        w = torch.nn.Parameter(torch.randn(8))
        x = torch.randn(2, 4, 8)[dp.rank()].clone()
    spmd.assert_type(w, {"dp": spmd.R})
    spmd.assert_type(x, {"dp": spmd.V})
    optimizer = torch.optim.SGD([w], lr=0.1)

    loss = (x @ w).square().sum()
    spmd.reinterpret(loss, dp, src=spmd.V, dst=spmd.P).backward()
    if not bug:
        dist.all_reduce(w.grad, group=dp)
    # error: SPMD201
    optimizer.step()
    return {"w": w.detach()}
