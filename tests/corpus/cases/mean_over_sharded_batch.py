"""Features are centred on the mean of the local rows, not of the whole batch."""

import torch

import spmd_types as spmd

MESH = {"dp": 2}
GLOBAL = True


def step(mesh, bug):
    dp = mesh.get_group("dp")
    with spmd.no_typecheck():
        x = torch.randn(8, 6).chunk(2)[dp.rank()].clone()
    spmd.assert_type(x, {"dp": spmd.S(0)})

    # error: SPMD302
    mean = x.mean(0) if bug else spmd.all_reduce(x.sum(0), dp, dst=spmd.R) / 8
    return {"centred": x - mean}
