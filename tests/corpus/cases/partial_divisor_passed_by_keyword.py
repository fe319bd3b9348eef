"""A total is divided by a token count that is still a pending sum."""

import torch

import spmd_types as spmd

MESH = {"dp": 2}


def step(mesh, bug):
    dp = mesh.get_group("dp")
    with spmd.no_typecheck():
        total = torch.randn(4)
        tokens = torch.tensor([3.0, 5.0])[dp.rank()].clone()
    spmd.assert_type(total, {"dp": spmd.R})
    spmd.assert_type(tokens, {"dp": spmd.P})

    if bug:
        # error: SPMD103
        return {"mean": spmd.all_reduce(torch.div(total, other=tokens), dp, dst=spmd.R)}
    return {"mean": torch.div(total, other=spmd.all_reduce(tokens, dp, dst=spmd.R))}
