"""Softmax is taken over each rank's slice of the vocabulary."""

import torch

import spmd_types as spmd

MESH = {"tp": 2}
GLOBAL = True


def step(mesh, bug):
    tp = mesh.get_group("tp")
    with spmd.no_typecheck():
        logits = torch.randn(4, 12).chunk(2, 1)[tp.rank()].clone()
    spmd.assert_type(logits, {"tp": spmd.S(1)})

    if bug:
        # error: SPMD302
        return {"p": spmd.all_gather(logits.softmax(-1), tp, src=spmd.S(1), dst=spmd.R)}
    return {"p": spmd.all_gather(logits, tp, src=spmd.S(1), dst=spmd.R).softmax(-1)}
