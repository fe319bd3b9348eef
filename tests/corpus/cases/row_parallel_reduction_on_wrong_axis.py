"""The output of a row-parallel matmul is summed over the data-parallel axis
instead of the tensor-parallel one."""

import torch

import spmd_types as spmd

MESH = {"dp": 2, "tp": 2}


def step(mesh, bug):
    dp, tp = mesh.get_group("dp"), mesh.get_group("tp")
    with spmd.no_typecheck():
        x = torch.randn(2, 2, 4, 3)[dp.rank(), tp.rank()].clone()
        w = torch.randn(2, 3, 8)[tp.rank()].clone()
    spmd.assert_type(x, {"dp": spmd.V, "tp": spmd.V})
    spmd.assert_type(w, {"dp": spmd.R, "tp": spmd.V})

    y = spmd.reinterpret(x @ w, tp, src=spmd.V, dst=spmd.P)
    y = spmd.all_reduce(y, dp if bug else tp, dst=spmd.R)
    # error: SPMD103
    return {"y": y.tanh()}
