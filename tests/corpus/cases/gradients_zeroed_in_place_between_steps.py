"""Correct: two steps of two microbatches each, with the reduced gradient zeroed
in place and reused."""

import torch
import torch.distributed as dist

import spmd_types as spmd

MESH = {"dp": 2}
PAIR = False


def step(mesh, bug):
    dp = mesh.get_group("dp")
    with spmd.no_typecheck():
        w = torch.nn.Parameter(torch.randn(8))
        data = torch.randn(2, 2, 2, 4, 8)[dp.rank()].clone()
    spmd.assert_type(w, {"dp": spmd.R})
    spmd.assert_type(data, {"dp": spmd.V})
    optimizer = torch.optim.SGD([w], lr=0.01, momentum=0.9, weight_decay=0.1)

    for batch in data.unbind():
        for x in batch.unbind():
            spmd.reinterpret((x @ w).square().mean(), dp, src=spmd.V, dst=spmd.P).backward()
        spmd.assert_type(w.grad, {"dp": spmd.P})
        w.grad.div_(2 * dp.size())
        dist.all_reduce(w.grad, group=dp)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
    return {"w": w.detach()}
