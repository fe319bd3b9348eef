"""A fused backward writes the weight's gradient straight into a side buffer and
hands autograd a placeholder of zeros. The trainer sums the placeholder across
ranks and then updates the weight from the unsummed buffer."""

import torch
import torch.distributed as dist

import spmd_types as spmd

MESH = {"tp": 2}


@spmd.register_local_autograd_function
class FusedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        ctx.buffer = weight.gradient_buffer
        return x @ weight.t()

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        ctx.buffer.add_(grad.t() @ x)
        return grad @ weight, torch.zeros_like(weight)


def step(mesh, bug):
    tp = mesh.get_group("tp")
    with spmd.no_typecheck():
        weight = torch.nn.Parameter(torch.randn(3, 8))
        x = torch.randn(2, 4, 8)[tp.rank()].clone().requires_grad_()
    spmd.assert_type(weight, {"tp": spmd.R})
    spmd.assert_type(x, {"tp": spmd.V})
    weight.gradient_buffer = torch.zeros_like(weight)

    local = FusedLinear.apply(x, weight).square().sum()
    spmd.all_reduce(local, tp, src=spmd.V, dst=spmd.I).backward()

    dist.all_reduce(weight.grad if bug else weight.gradient_buffer, group=tp)
    with torch.no_grad():
        # error: SPMD107
        weight.sub_(weight.gradient_buffer, alpha=0.01)
    return {"weight": weight.detach()}
