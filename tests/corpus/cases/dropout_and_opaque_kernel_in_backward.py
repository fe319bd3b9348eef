"""Correct: dropout runs on an invariant activation with synchronised generators,
and a local function computes both passes outside torch."""

import torch
import torch.nn.functional as F

import spmd_types as spmd

MESH = {"tp": 2}
PAIR = False


@spmd.register_local_autograd_function
class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.array = x.detach().numpy()
        return torch.from_numpy(ctx.array**2)

    @staticmethod
    def backward(ctx, grad):
        return torch.from_numpy(2 * ctx.array * grad.numpy())


def step(mesh, bug):
    tp = mesh.get_group("tp")
    with spmd.no_typecheck():
        x = torch.randn(4, 8, requires_grad=True)
        w = torch.randn(2, 8, 3)[tp.rank()].clone().requires_grad_()
    spmd.assert_type(x, {"tp": spmd.I})
    spmd.assert_type(w, {"tp": spmd.V})

    h = spmd.convert(Square.apply(F.dropout(x, 0.5)), tp, src=spmd.I, dst=spmd.R)
    spmd.all_reduce(Square.apply(h @ w).sum(), tp, dst=spmd.I).backward()
    return {"x.grad": x.grad, "w.grad": w.grad}
