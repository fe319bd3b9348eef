"""Local expert counts are added through a view of a replicated buffer, and the
buffer then updates a replicated bias as though it were still the same everywhere."""

import torch

import spmd_types as spmd

MESH = {"dp": 2}


def step(mesh, bug):
    dp = mesh.get_group("dp")
    with spmd.no_typecheck():
        bias = torch.nn.Parameter(torch.randn(2, 4))
        counts = torch.rand(2, 4)[dp.rank()].clone()
    spmd.assert_type(bias, {"dp": spmd.R})
    spmd.assert_type(counts, {"dp": spmd.V})

    load = torch.ones(2, 4)
    load[1].add_(counts if bug else spmd.all_reduce(counts, dp, dst=spmd.R))
    with torch.no_grad():
        # error: SPMD107
        bias.sub_(load, alpha=0.1)
    return {"bias": bias.detach()}
