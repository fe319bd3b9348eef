"""Inside a non-reentrant checkpoint, the activation comes before the reduction."""

import torch
from torch.utils.checkpoint import checkpoint

import spmd_types as spmd

MESH = {"tp": 2}


def step(mesh, bug):
    tp = mesh.get_group("tp")
    with spmd.no_typecheck():
        x = torch.randn(2, 4, 3)[tp.rank()].clone().requires_grad_()
        w = torch.randn(2, 3, 8)[tp.rank()].clone().requires_grad_()
    spmd.assert_type([x, w], {"tp": spmd.V})

    def block(x):
        y = spmd.reinterpret(x @ w, tp, src=spmd.V, dst=spmd.P)
        if bug:
            # error: SPMD103
            return spmd.all_reduce(y.tanh(), tp, dst=spmd.I)
        return spmd.all_reduce(y, tp, dst=spmd.I).tanh()

    checkpoint(block, x, use_reentrant=False).square().sum().backward()
    return {"w.grad": w.grad}
