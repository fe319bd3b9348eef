"""The gradient norm adds up every local gradient and sums the total across
ranks. That is right for split weights, but a replicated weight's gradient is
counted once per rank and the norm comes out too large."""

import torch
import torch.nn.functional as F

import spmd_types as spmd

MESH = {"tp": 2}
GLOBAL = True


def step(mesh, bug):
    tp = mesh.get_group("tp")
    with spmd.no_typecheck():
        x = torch.randn(4, 8)
        gain = torch.nn.Parameter(torch.randn(8))
        weight = torch.nn.Parameter(torch.randn(2, 6, 8)[tp.rank()].clone())
    spmd.assert_type([x, gain], {"tp": spmd.I})
    spmd.assert_type(weight, {"tp": spmd.S(0)})

    y = F.linear(spmd.convert(x * gain, tp, src=spmd.I, dst=spmd.R), weight)
    spmd.all_reduce((y * y).sum(), tp, dst=spmd.I).backward()
    spmd.assert_type(gain.grad, {"tp": spmd.I})
    spmd.assert_type(weight.grad, {"tp": spmd.S(0)})

    split, replicated = (weight.grad * weight.grad).sum(), (gain.grad * gain.grad).sum()
    if bug:
        # error: SPMD104
        total = spmd.all_reduce(split + replicated, tp, dst=spmd.I)
    else:
        total = spmd.all_reduce(split, tp, dst=spmd.I) + replicated
    return {"norm": total.sqrt()}
