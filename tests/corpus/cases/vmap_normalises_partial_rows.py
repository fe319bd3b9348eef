"""Rows of a pending sum are normalised under vmap before they are reduced."""

import torch

import spmd_types as spmd

MESH = {"tp": 2}


def step(mesh, bug):
    tp = mesh.get_group("tp")
    with spmd.no_typecheck():
        x = torch.randn(2, 4, 8)[tp.rank()].clone()
    spmd.assert_type(x, {"tp": spmd.P})

    # error: SPMD103
    normalise = torch.vmap(lambda row: row / row.norm())
    if bug:
        return {"y": spmd.all_reduce(normalise(x), tp, dst=spmd.R)}
    return {"y": normalise(spmd.all_reduce(x, tp, dst=spmd.R))}
