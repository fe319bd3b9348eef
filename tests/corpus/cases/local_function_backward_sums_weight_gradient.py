"""A fused linear is declared local but sums its weight's gradient in backward,
and the usual data-parallel reduction then sums it a second time."""

import torch
import torch.distributed as dist

import spmd_types as spmd

MESH = {"dp": 2}


@spmd.register_local_autograd_function
class FusedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w, group):
        ctx.save_for_backward(x, w)
        ctx.group = group
        return x @ w

    @staticmethod
    # error: SPMD204
    def backward(ctx, grad):
        x, w = ctx.saved_tensors
        grad_w = x.t() @ grad
        if ctx.group is not None:
            dist.all_reduce(grad_w, group=ctx.group)
        return grad @ w.t(), grad_w, None


def step(mesh, bug):
    dp = mesh.get_group("dp")
    with spmd.no_typecheck():
        x = torch.randn(2, 4, 8)[dp.rank()].clone()
        w = torch.randn(8, 3, requires_grad=True)
    spmd.assert_type(x, {"dp": spmd.V})
    spmd.assert_type(w, {"dp": spmd.I})

    shared = spmd.convert(w, dp, src=spmd.I, dst=spmd.R)
    y = FusedLinear.apply(x, shared, dp if bug else None)
    spmd.all_reduce(y.square().sum(), dp, dst=spmd.I).backward()
    return {"w.grad": w.grad}
