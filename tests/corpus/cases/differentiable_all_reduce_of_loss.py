"""The loss is summed with torch.distributed.nn's all-reduce, whose backward sums
again, so the gradient is multiplied by the number of ranks."""

import torch
import torch.distributed.nn.functional as dist_nn

import spmd_types as spmd

MESH = {"tp": 2}


def step(mesh, bug):
    tp = mesh.get_group("tp")
    with spmd.no_typecheck():
        w = torch.randn(2, 8)[tp.rank()].clone().requires_grad_()
    spmd.assert_type(w, {"tp": spmd.V})

    local = w.square().sum()
    loss = dist_nn.all_reduce(local, group=tp) if bug else spmd.all_reduce(local, tp, dst=spmd.I)
    # error: SPMD202
    loss.backward()
    return {"w.grad": w.grad}
