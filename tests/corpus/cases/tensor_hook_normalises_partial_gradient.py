"""A hook that normalises a gradient sits before the reduction, so it normalises
each rank's share instead of their sum."""

import torch

import spmd_types as spmd

MESH = {"dp": 2}


def step(mesh, bug):
    dp = mesh.get_group("dp")
    with spmd.no_typecheck():
        w = torch.randn(8, requires_grad=True)
        x = torch.randn(2, 4, 8)[dp.rank()].clone()
    spmd.assert_type(w, {"dp": spmd.I})
    spmd.assert_type(x, {"dp": spmd.V})

    shared = spmd.convert(w, dp, src=spmd.I, dst=spmd.R)
    # error: SPMD103
    (shared if bug else w).register_hook(lambda grad: grad / grad.norm())
    spmd.all_reduce((x @ shared).square().sum(), dp, dst=spmd.I).backward()
    return {"w.grad": w.grad}
