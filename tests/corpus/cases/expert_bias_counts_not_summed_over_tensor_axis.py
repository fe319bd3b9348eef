"""A routing bias is nudged towards underused experts after each step. Tokens are
split over two mesh axes but their counts are summed over one, so the replicas
of the bias move in different directions."""

import torch
import torch.distributed as dist

import spmd_types as spmd

MESH = {"dp": 2, "tp": 2}


@torch.no_grad()
def step(mesh, bug):
    dp, tp = mesh.get_group("dp"), mesh.get_group("tp")
    with spmd.no_typecheck():
        bias = torch.randn(8) / 100
        scores = torch.rand(2, 2, 16, 8)[dp.rank(), tp.rank()].clone()
    spmd.assert_type(bias, {"dp": spmd.R, "tp": spmd.R})
    spmd.assert_type(scores, {"dp": spmd.V, "tp": spmd.V})

    biased = scores + bias
    counts = (biased == biased.amax(-1, keepdim=True)).float().sum(0)
    spmd.assert_type(counts, {"dp": spmd.P, "tp": spmd.P})

    for group in (dp,) if bug else (dp, tp):
        dist.all_reduce(counts, group=group)
    # error: SPMD103
    bias.add_(torch.sign(counts.mean() - counts), alpha=0.001)
    return {"bias": bias}
