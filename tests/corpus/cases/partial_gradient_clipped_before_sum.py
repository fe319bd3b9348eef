"""A replicated adapter factor's gradient is clipped while it is still one term
of a sum across ranks, so each term is shrunk by a different amount."""

import torch
import torch.distributed as dist
import torch.nn.functional as F

import spmd_types as spmd

MESH = {"tp": 2}


def step(mesh, bug):
    tp = mesh.get_group("tp")
    with spmd.no_typecheck():
        x = torch.randn(4, 8)
        first = torch.nn.Parameter(torch.randn(2, 8))
        second = torch.randn(2, 6, 2)[tp.rank()].clone()
    spmd.assert_type([x, first], {"tp": spmd.R})
    spmd.assert_type(second, {"tp": spmd.V})
    optimizer = torch.optim.SGD([first], lr=0.1)

    local = F.linear(F.linear(x, first), second).square().sum()
    spmd.all_reduce(local, tp, src=spmd.V, dst=spmd.I).backward()

    if bug:
        # error: SPMD201
        torch.nn.utils.clip_grad_norm_([first], 1.0)
        dist.all_reduce(first.grad, group=tp)
    else:
        dist.all_reduce(first.grad, group=tp)
        torch.nn.utils.clip_grad_norm_([first], 1.0)
    optimizer.step()
    return {"first": first.detach()}
