"""Correct: two data- and tensor-parallel steps, with shared and sharded weights
in the same foreach optimizer."""

import torch
import torch.distributed as dist
import torch.nn.functional as F

import spmd_types as spmd

MESH = {"dp": 2, "tp": 2}
PAIR = False


def step(mesh, bug):
    dp, tp = mesh.get_group("dp"), mesh.get_group("tp")
    with spmd.no_typecheck():
        x = torch.randn(2, 4, 8)[dp.rank()].clone()
        gain = torch.nn.Parameter(torch.ones(8))
        up = torch.nn.Parameter(torch.randn(2, 8, 3)[tp.rank()].clone())
        down = torch.nn.Parameter(torch.randn(2, 3, 8)[tp.rank()].clone())
    spmd.assert_type(x, {"dp": spmd.V, "tp": spmd.I})
    spmd.assert_type(gain, {"dp": spmd.R, "tp": spmd.I})
    spmd.assert_type([up, down], {"dp": spmd.R, "tp": spmd.V})
    optimizer = torch.optim.AdamW([gain, up, down], lr=0.01, foreach=True)

    for _ in range(2):
        h = spmd.convert(F.rms_norm(x, (8,), gain), tp, src=spmd.I, dst=spmd.R)
        y = x + spmd.all_reduce(F.gelu(h @ up) @ down, tp, dst=spmd.I)
        spmd.reinterpret(y.square().mean(), dp, src=spmd.V, dst=spmd.P).backward()
        spmd.assert_type(gain.grad, {"dp": spmd.P, "tp": spmd.I})
        spmd.assert_type([up.grad, down.grad], {"dp": spmd.P, "tp": spmd.V})
        for param in (gain, up, down):
            dist.all_reduce(param.grad, group=dp)
        optimizer.step()
        optimizer.zero_grad()
    return {"gain": gain.detach(), "up": up.detach()}
