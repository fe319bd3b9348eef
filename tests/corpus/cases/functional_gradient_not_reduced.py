"""The gradient from torch.func.grad, over this rank's rows of the batch, updates
a replicated weight without being summed."""

import torch

import spmd_types as spmd

MESH = {"dp": 2}
GLOBAL = True


def step(mesh, bug):
    dp = mesh.get_group("dp")
    with spmd.no_typecheck():
        w = torch.randn(8, 3)
        x = torch.randn(8, 8).chunk(2)[dp.rank()].clone()
    spmd.assert_type(w, {"dp": spmd.R})
    spmd.assert_type(x, {"dp": spmd.S(0)})

    grad = torch.func.grad(lambda w: (x @ w).square().sum())(w)
    if not bug:
        grad = spmd.all_reduce(grad, dp, dst=spmd.R)
    # error: SPMD104
    return {"w": w - 0.1 * grad}
