"""Inside a reentrant checkpoint, a column-parallel matmul takes its input without
the conversion whose backward sums the input's gradient."""

import torch
from torch.utils.checkpoint import checkpoint

import spmd_types as spmd

MESH = {"tp": 2}


def step(mesh, bug):
    tp = mesh.get_group("tp")
    with spmd.no_typecheck():
        x = torch.randn(4, 8, requires_grad=True)
        up = torch.randn(2, 8, 3)[tp.rank()].clone().requires_grad_()
        down = torch.randn(2, 3, 8)[tp.rank()].clone().requires_grad_()
    spmd.assert_type(x, {"tp": spmd.I})
    spmd.assert_type([up, down], {"tp": spmd.V})

    def block(x):
        h = x if bug else spmd.convert(x, tp, src=spmd.I, dst=spmd.R)
        # error: SPMD102
        return spmd.all_reduce((h @ up).tanh() @ down, tp, dst=spmd.I)

    checkpoint(block, x, use_reentrant=True).square().sum().backward()
    return {"x.grad": x.grad}
