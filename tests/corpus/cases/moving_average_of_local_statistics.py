"""A replicated codebook is moved, through a detached alias, towards the mean of
this rank's batch, so its replicas drift apart."""

import torch

import spmd_types as spmd

MESH = {"dp": 2}


def step(mesh, bug):
    dp = mesh.get_group("dp")
    with spmd.no_typecheck():
        codebook = torch.nn.Parameter(torch.randn(8))
        x = torch.randn(2, 4, 8)[dp.rank()].clone()
    spmd.assert_type(codebook, {"dp": spmd.R})
    spmd.assert_type(x, {"dp": spmd.V})

    mean = x.mean(0)
    if not bug:
        mean = spmd.all_reduce(mean, dp, dst=spmd.R) / dp.size()
    # error: SPMD107
    codebook.detach().lerp_(mean, 0.1)
    return {"codebook": codebook.detach()}
