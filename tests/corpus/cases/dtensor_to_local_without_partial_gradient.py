"""A replicated DTensor weight is unwrapped for use on local data without saying
that its gradient will be a pending sum."""

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate

import spmd_types as spmd

MESH = {"dp": 2}


def step(mesh, bug):
    dp = mesh.get_group("dp")
    with spmd.no_typecheck():
        w = DTensor.from_local(torch.randn(8), mesh, [Replicate()]).requires_grad_()
        x = torch.randn(2, 4, 8)[dp.rank()].clone()
    spmd.assert_type(x, {"dp": spmd.V})

    local = w.to_local(grad_placements=None if bug else [Partial()])
    # error: SPMD102
    spmd.all_reduce((x @ local).square().sum(), dp, dst=spmd.I).backward()
    with spmd.no_typecheck():
        return {"w.grad": w.grad.full_tensor()}
