"""The router runs identically on every rank, and its scores scale expert
outputs that are still split across ranks. Nothing sums the scores' gradient,
so the forward pass is right and the router's gradient is one rank's share."""

import torch
import torch.nn.functional as F

import spmd_types as spmd

MESH = {"tp": 2}


def step(mesh, bug):
    tp = mesh.get_group("tp")
    with spmd.no_typecheck():
        x = torch.randn(4, 8)
        router = torch.nn.Parameter(torch.randn(1, 8) / 4)
        up = torch.nn.Parameter(torch.randn(2, 6, 8)[tp.rank()].clone())
        down = torch.nn.Parameter(torch.randn(2, 8, 6)[tp.rank()].clone())
    spmd.assert_type([x, router], {"tp": spmd.I})
    spmd.assert_type([up, down], {"tp": spmd.V})

    scores = F.linear(x, router).sigmoid()
    if not bug:
        scores = spmd.convert(scores, tp, src=spmd.I, dst=spmd.R)
    h = spmd.convert(x, tp, src=spmd.I, dst=spmd.R)
    # error: SPMD102
    local = scores * F.linear(F.silu(F.linear(h, up)), down)
    spmd.all_reduce(local, tp, src=spmd.V, dst=spmd.I).square().mean().backward()
    return {"router.grad": router.grad}
