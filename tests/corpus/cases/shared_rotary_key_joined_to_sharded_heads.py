"""Latent attention computes one positional key for all heads and appends it to
each head's own key. The heads are split across ranks, and the shared key's
gradient is never summed over them."""

import torch
import torch.nn.functional as F

import spmd_types as spmd

MESH = {"tp": 2}


def step(mesh, bug):
    tp = mesh.get_group("tp")
    with spmd.no_typecheck():
        x = torch.randn(5, 8)
        compress = torch.nn.Parameter(torch.randn(6, 8) / 4)
        expand = torch.nn.Parameter(torch.randn(2, 8, 4)[tp.rank()].clone())
        queries = torch.randn(2, 2, 5, 6)[tp.rank()].clone()
    spmd.assert_type([x, compress], {"tp": spmd.I})
    spmd.assert_type([expand, queries], {"tp": spmd.V})

    latent, positional = F.linear(x, compress).split([4, 2], dim=-1)
    latent = spmd.convert(latent, tp, src=spmd.I, dst=spmd.R)
    if not bug:
        positional = spmd.convert(positional, tp, src=spmd.I, dst=spmd.R)
    own = F.linear(latent, expand).view(5, 2, 4).transpose(0, 1)
    # error: SPMD102
    keys = torch.cat([own, positional.expand(2, 5, 2)], dim=-1)
    local = ((queries @ keys.transpose(1, 2)).softmax(-1) @ own).square().sum()
    spmd.all_reduce(local, tp, src=spmd.V, dst=spmd.I).backward()
    return {"compress.grad": compress.grad}
