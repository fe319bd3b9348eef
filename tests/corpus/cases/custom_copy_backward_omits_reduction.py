"""The function that enters the tensor-parallel region declares a conversion from
I to R, but its backward does not sum the gradient."""

import torch
import torch.distributed as dist

import spmd_types as spmd

MESH = {"tp": 2}


class EnterRegion(torch.autograd.Function):
    @staticmethod
    def spmd_typecheck(*, x, group):
        return spmd.rules.convert(x, group, src=spmd.I, dst=spmd.R)

    @staticmethod
    def forward(ctx, x, group, reduce):
        ctx.group, ctx.reduce = group, reduce
        return x.clone()

    @staticmethod
    # error: SPMD204
    def backward(ctx, grad):
        grad = grad.clone()
        if ctx.reduce:
            dist.all_reduce(grad, group=ctx.group)
        return grad, None, None


def step(mesh, bug):
    tp = mesh.get_group("tp")
    with spmd.no_typecheck():
        x = torch.randn(4, 8, requires_grad=True)
        w = torch.randn(2, 8, 3)[tp.rank()].clone()
    spmd.assert_type(x, {"tp": spmd.I})
    spmd.assert_type(w, {"tp": spmd.V})

    y = EnterRegion.apply(x, tp, not bug) @ w
    spmd.all_reduce(y.square().sum(), tp, dst=spmd.I).backward()
    return {"x.grad": x.grad}
