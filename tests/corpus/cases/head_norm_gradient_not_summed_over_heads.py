"""One norm weight is shared by all query heads, and the heads are split across
ranks. The training step never sums that weight's gradient, so each rank's
AdamW update reflects only its own heads."""

import torch
import torch.distributed as dist
import torch.nn.functional as F

import spmd_types as spmd

MESH = {"tp": 2}


def step(mesh, bug):
    tp = mesh.get_group("tp")
    with spmd.no_typecheck():
        x = torch.randn(4, 8)
        keys = torch.randn(2, 4, 2, 16)[tp.rank()].clone()
        projection = torch.nn.Parameter(torch.randn(2, 32, 8)[tp.rank()].clone())
        gain = torch.nn.Parameter(torch.ones(16))
    spmd.assert_type([x, gain], {"tp": spmd.R})
    spmd.assert_type([keys, projection], {"tp": spmd.V})
    optimizer = torch.optim.AdamW([projection, gain], lr=0.1)

    queries = F.rms_norm(F.linear(x, projection).view(4, 2, 16), (16,), gain)
    local = (queries * keys).sum(-1).square().sum()
    spmd.all_reduce(local, tp, src=spmd.V, dst=spmd.I).backward()

    if not bug:
        dist.all_reduce(gain.grad, group=tp)
    # error: SPMD201
    optimizer.step()
    return {"gain": gain.detach()}
