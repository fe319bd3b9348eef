"""Correct: a pending loss is read for logging, then averaged and gathered with raw
collectives into fresh buffers."""

import torch
import torch.distributed as dist

import spmd_types as spmd

MESH = {"dp": 2}
PAIR = False


def step(mesh, bug):
    dp = mesh.get_group("dp")
    with spmd.no_typecheck():
        w = torch.nn.Parameter(torch.randn(8))
        x = torch.randn(2, 4, 8)[dp.rank()].clone()
    spmd.assert_type(w, {"dp": spmd.R})
    spmd.assert_type(x, {"dp": spmd.V})

    errors = (x @ w).square()
    loss = spmd.reinterpret(errors.mean(), dp, src=spmd.V, dst=spmd.P)
    loss.backward()
    log = [loss.item(), w.grad.tolist(), repr(w.grad)]
    average = loss.detach().clone()
    dist.all_reduce(average, dist.ReduceOp.AVG, group=dp)
    everyone = torch.empty(8)
    dist.all_gather_into_tensor(everyone, errors.detach(), group=dp)
    log.append(f"{average.exp():.3f}")
    return {"excess": everyone - average}
