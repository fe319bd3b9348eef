"""A constant is added to a sum that has not been reduced yet, so the reduced
value contains the constant once per rank."""

import torch

import spmd_types as spmd

MESH = {"dp": 2}


def step(mesh, bug):
    dp = mesh.get_group("dp")
    with spmd.no_typecheck():
        x = torch.randn(2, 5)[dp.rank()].clone()
    spmd.assert_type(x, {"dp": spmd.V})

    pending = spmd.reinterpret(x.square().sum(), dp, src=spmd.V, dst=spmd.P)
    if bug:
        # error: SPMD104
        total = spmd.all_reduce(pending + 0.5, dp, dst=spmd.R)
    else:
        total = spmd.all_reduce(pending, dp, dst=spmd.R) + 0.5
    return {"normalized": x * total.rsqrt()}
