"""A gradient pending over both the data and the context axis is summed over the
data axis alone, not over the two flattened together."""

import torch

import spmd_types as spmd

MESH = {"dp": 2, "cp": 2}


def step(mesh, bug):
    with spmd.no_typecheck():
        dp, dp_cp = mesh.get_group("dp"), mesh._flatten("dp_cp").get_group()
        w = torch.nn.Parameter(torch.randn(8))
        x = torch.randn(4, 3, 8)[dp_cp.rank()].clone()
    spmd.assert_type(w, spmd.R)
    spmd.assert_type(x, spmd.V)

    loss = (x @ w).square().sum()
    spmd.reinterpret(loss, dp_cp, src=spmd.V, dst=spmd.P).backward()
    grad = spmd.assert_type(w.grad, spmd.P)
    with torch.no_grad():
        # error: SPMD104
        w.sub_(spmd.all_reduce(grad, dp if bug else dp_cp, dst=spmd.R), alpha=0.1)
    return {"w": w.detach()}
