"""The sequence-parallel gather before a column-parallel matmul is the one whose
backward slices, so the input's gradient is never summed."""

import torch

import spmd_types as spmd

MESH = {"tp": 2}


def step(mesh, bug):
    tp = mesh.get_group("tp")
    with spmd.no_typecheck():
        x = torch.randn(2, 3, 8)[tp.rank()].clone().requires_grad_()
        w = torch.randn(2, 8, 4)[tp.rank()].clone().requires_grad_()
    spmd.assert_type([x, w], {"tp": spmd.V})

    full = spmd.all_gather(x, tp, src=spmd.S(0), dst=spmd.I if bug else spmd.R)
    # error: SPMD102
    spmd.all_reduce((full @ w).square().sum(), tp, dst=spmd.I).backward()
    return {"x.grad": x.grad}
