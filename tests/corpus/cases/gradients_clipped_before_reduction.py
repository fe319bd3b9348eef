"""Gradients are clipped by norm while they are still each rank's share."""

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

    spmd.reinterpret((x @ w).square().sum(), dp, src=spmd.V, dst=spmd.P).backward()
    spmd.assert_type(w.grad, {"dp": spmd.P})
    if bug:
        # error: SPMD201
        torch.nn.utils.clip_grad_norm_([w], 1.0)
    dist.all_reduce(w.grad, group=dp)
    if not bug:
        torch.nn.utils.clip_grad_norm_([w], 1.0)
    return {"w.grad": w.grad}
