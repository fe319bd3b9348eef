"""An activation is summed in place by a raw all-reduce that autograd does not
see, so the matching sum is missing from the backward pass."""

import torch
import torch.distributed as dist

import spmd_types as spmd

MESH = {"tp": 2}


def step(mesh, bug):
    tp = mesh.get_group("tp")
    with spmd.no_typecheck():
        x = torch.randn(2, 4, 3)[tp.rank()].clone()
        down = torch.randn(2, 3, 8)[tp.rank()].clone().requires_grad_()
        up = torch.randn(2, 8, 3)[tp.rank()].clone()
    spmd.assert_type([x, down, up], {"tp": spmd.V})

    h = spmd.reinterpret(x @ down, tp, src=spmd.V, dst=spmd.P).clone()
    if bug:
        # error: SPMD208
        dist.all_reduce(h, group=tp)
    else:
        h = spmd.all_reduce(h, tp, dst=spmd.R)
    spmd.all_reduce((h @ up).square().sum(), tp, dst=spmd.I).backward()
    return {"down.grad": down.grad}
