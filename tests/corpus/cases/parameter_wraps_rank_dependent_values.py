"""A bias initialised from this rank's batch is wrapped in nn.Parameter and
declared replicated."""

import torch

import spmd_types as spmd

MESH = {"dp": 2}


def step(mesh, bug):
    dp = mesh.get_group("dp")
    with spmd.no_typecheck():
        x = torch.randn(2, 4, 8)[dp.rank()].clone()
    spmd.assert_type(x, {"dp": spmd.V})

    sample = x if bug else spmd.all_gather(x, dp, src=spmd.S(0), dst=spmd.R)
    bias = torch.nn.Parameter(-sample.mean(0))
    # error: SPMD001
    spmd.assert_type(bias, {"dp": spmd.R})
    return {"y": (x + bias).detach()}
