"""The accumulated gradient is summed across ranks after every microbatch, so the
first microbatch is summed twice."""

import torch
import torch.distributed as dist

import spmd_types as spmd

MESH = {"dp": 2}


def step(mesh, bug):
    dp = mesh.get_group("dp")
    with spmd.no_typecheck():
        w = torch.nn.Parameter(torch.randn(8))
        batches = torch.randn(2, 2, 4, 8)[dp.rank()].clone()
    spmd.assert_type(w, {"dp": spmd.R})
    spmd.assert_type(batches, {"dp": spmd.V})
    last = False

    def synchronise(param):
        if last or bug:
            # error: SPMD206
            dist.all_reduce(param.grad, group=dp)

    w.register_post_accumulate_grad_hook(synchronise)
    for i, x in enumerate(batches.unbind()):
        last = i == len(batches) - 1
        spmd.reinterpret((x @ w).square().sum(), dp, src=spmd.V, dst=spmd.P).backward()
    return {"w.grad": w.grad}
