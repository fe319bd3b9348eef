"""torch.autograd.backward starts from a loss whose all-reduce sums again in
backward, so the gradient is multiplied by the number of ranks."""

import torch

import spmd_types as spmd

MESH = {"tp": 2}


def step(mesh, bug):
    tp = mesh.get_group("tp")
    with spmd.no_typecheck():
        w = torch.randn(2, 8)[tp.rank()].clone().requires_grad_()
    spmd.assert_type(w, {"tp": spmd.V})

    loss = spmd.all_reduce(w.square().sum(), tp, dst=spmd.R if bug else spmd.I)
    # error: SPMD202
    torch.autograd.backward([loss])
    return {"w.grad": w.grad}
