"""Dropped tokens take the replicated residual while the rest is a pending sum,
so the reduction counts the residual once for each rank."""

import torch

import spmd_types as spmd

MESH = {"tp": 2}


def step(mesh, bug):
    tp = mesh.get_group("tp")
    with spmd.no_typecheck():
        routed = torch.randn(2, 4, 6)[tp.rank()].clone()
        residual = torch.randn(4, 6)
    spmd.assert_type(routed, {"tp": spmd.P})
    spmd.assert_type(residual, {"tp": spmd.R})
    kept = torch.tensor([[True], [False], [True], [False]])

    if bug:
        # error: SPMD104
        return {"y": spmd.all_reduce(torch.where(kept, routed, residual), tp, dst=spmd.R)}
    return {"y": torch.where(kept, spmd.all_reduce(routed, tp, dst=spmd.R), residual)}
