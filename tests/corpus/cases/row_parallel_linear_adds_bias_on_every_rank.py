"""The bias is passed to a row-parallel linear, so the reduction counts it once
for each rank."""

import torch
import torch.nn.functional as F

import spmd_types as spmd

MESH = {"tp": 2}
GLOBAL = True


def step(mesh, bug):
    tp = mesh.get_group("tp")
    with spmd.no_typecheck():
        x = torch.randn(4, 8).chunk(2, 1)[tp.rank()].clone()
        w = torch.randn(6, 8).chunk(2, 1)[tp.rank()].clone()
        bias = torch.randn(6)
    spmd.assert_type([x, w], {"tp": spmd.S(1)})
    spmd.assert_type(bias, {"tp": spmd.R})

    if bug:
        # error: SPMD104
        return {"y": spmd.all_reduce(F.linear(x, w, bias), tp, dst=spmd.R)}
    return {"y": spmd.all_reduce(F.linear(x, w), tp, dst=spmd.R) + bias}
