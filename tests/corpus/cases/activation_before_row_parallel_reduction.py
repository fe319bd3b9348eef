"""The activation is applied to the partial output of a row-parallel matmul,
before the ranks' contributions are summed."""

import torch
import torch.nn.functional as F

import spmd_types as spmd

MESH = {"tp": 2}


def step(mesh, bug):
    tp = mesh.get_group("tp")
    with spmd.no_typecheck():
        x = torch.randn(2, 4, 3)[tp.rank()].clone()
        w = torch.randn(2, 3, 8)[tp.rank()].clone()
    spmd.assert_type([x, w], {"tp": spmd.V})

    y = spmd.reinterpret(x @ w, tp, src=spmd.V, dst=spmd.P)
    if bug:
        # error: SPMD103
        return {"y": spmd.all_reduce(F.gelu(y), tp, dst=spmd.I)}
    return {"y": F.gelu(spmd.all_reduce(y, tp, dst=spmd.I))}
