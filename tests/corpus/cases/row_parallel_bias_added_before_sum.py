"""A row-parallel linear adds its bias on every rank before the outputs are
summed, so the result contains the bias once per rank."""

import torch
import torch.nn.functional as F

import spmd_types as spmd

MESH = {"tp": 2}


def step(mesh, bug):
    tp = mesh.get_group("tp")
    with spmd.no_typecheck():
        x = torch.randn(2, 4, 6)[tp.rank()].clone()
        weight = torch.nn.Parameter(torch.randn(2, 8, 6)[tp.rank()].clone())
        bias = torch.nn.Parameter(torch.randn(8))
    spmd.assert_type([x, weight], {"tp": spmd.V})
    spmd.assert_type(bias, {"tp": spmd.I})

    if bug:
        # error: SPMD102
        y = spmd.all_reduce(F.linear(x, weight, bias), tp, src=spmd.V, dst=spmd.I)
    else:
        y = spmd.all_reduce(F.linear(x, weight), tp, src=spmd.V, dst=spmd.I) + bias
    y.square().mean().backward()
    return {"y": y.detach(), "bias.grad": bias.grad}
