"""The backward of a gather to R takes this rank's slice of the pending gradient
instead of reduce-scattering it."""

import torch
import torch.distributed as dist

import spmd_types as spmd

MESH = {"tp": 2}


class Gather(torch.autograd.Function):
    @staticmethod
    def spmd_typecheck(*, x, group):
        return spmd.rules.all_gather(x, group, src=spmd.S(0), dst=spmd.R)

    @staticmethod
    def forward(ctx, x, group, only_slice):
        ctx.group, ctx.only_slice, ctx.shape = group, only_slice, x.shape
        full = x.new_empty(group.size() * x.shape[0], *x.shape[1:])
        dist.all_gather_into_tensor(full, x, group=group)
        return full

    @staticmethod
    # error: SPMD204
    def backward(ctx, grad):
        if ctx.only_slice:
            return grad.chunk(ctx.group.size())[ctx.group.rank()], None, None
        shard = torch.empty(ctx.shape)
        dist.reduce_scatter_tensor(shard, grad.contiguous(), group=ctx.group)
        return shard, None, None


def step(mesh, bug):
    tp = mesh.get_group("tp")
    with spmd.no_typecheck():
        x = torch.randn(2, 3, 8)[tp.rank()].clone().requires_grad_()
        w = torch.randn(2, 8, 4)[tp.rank()].clone()
    spmd.assert_type(x, {"tp": spmd.S(0)})
    spmd.assert_type(w, {"tp": spmd.V})

    y = Gather.apply(x, tp, bug) @ w
    spmd.all_reduce(y.square().sum(), tp, dst=spmd.I).backward()
    return {"x.grad": x.grad}
