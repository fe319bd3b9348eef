"""Every rank passes the whole upstream gradient to a replicated output, whose
gradient should be a pending sum, so it is counted once for each rank."""

import torch

import spmd_types as spmd

MESH = {"tp": 2}


def step(mesh, bug):
    tp = mesh.get_group("tp")
    with spmd.no_typecheck():
        x = torch.randn(2, 4, 3)[tp.rank()].clone()
        w = torch.randn(2, 3, 8)[tp.rank()].clone().requires_grad_()
        upstream = torch.randn(4, 8)
    spmd.assert_type([x, w], {"tp": spmd.V})
    spmd.assert_type(upstream, {"tp": spmd.R})

    y = spmd.all_reduce(x @ w, tp, dst=spmd.R)
    if not bug:
        upstream = spmd.convert(upstream, tp, src=spmd.R, dst=spmd.P)
    # error: SPMD203
    y.backward(gradient=upstream)
    return {"w.grad": w.grad}
