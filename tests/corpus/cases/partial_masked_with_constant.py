"""Masked scores are set to a finite constant before the reduction, which then
counts the constant once for each rank."""

import torch

import spmd_types as spmd

MESH = {"tp": 2}


def step(mesh, bug):
    tp = mesh.get_group("tp")
    with spmd.no_typecheck():
        scores = torch.randn(2, 4, 4)[tp.rank()].clone()
    spmd.assert_type(scores, {"tp": spmd.P})
    future = torch.ones(4, 4, dtype=torch.bool).triu(1)

    if bug:
        # error: SPMD104
        return {"y": spmd.all_reduce(scores.masked_fill(future, -5.0), tp, dst=spmd.R)}
    return {"y": spmd.all_reduce(scores, tp, dst=spmd.R).masked_fill(future, -5.0)}
