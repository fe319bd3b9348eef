"""A column-parallel linear takes its input without the conversion whose
backward sums the input's gradient, so each rank keeps only its own share."""

import torch

import spmd_types as spmd

MESH = {"tp": 2}


def step(mesh, bug):
    tp = mesh.get_group("tp")
    with spmd.no_typecheck():
        x = torch.randn(4, 8, requires_grad=True)
        w = torch.randn(2, 6, 8)[tp.rank()].clone().requires_grad_()
    spmd.assert_type(x, {"tp": spmd.I})
    spmd.assert_type(w, {"tp": spmd.V})

    h = x if bug else spmd.convert(x, tp, src=spmd.I, dst=spmd.R)
    # error: SPMD102
    local = torch.nn.functional.linear(h, w).square().sum()
    spmd.all_reduce(local, tp, src=spmd.V, dst=spmd.I).backward()
    return {"x.grad": x.grad, "w.grad": w.grad}
