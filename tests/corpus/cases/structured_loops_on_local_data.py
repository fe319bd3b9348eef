"""Correct: map and while_loop run on this rank's data, and the result is reduced."""

import torch
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import while_loop

import spmd_types as spmd

MESH = {"dp": 2}
PAIR = False


def step(mesh, bug):
    dp = mesh.get_group("dp")
    with spmd.no_typecheck():
        x = torch.randn(2, 4, 8)[dp.rank()].clone()
        w = torch.randn(8, 8)
    spmd.assert_type(x, {"dp": spmd.V})
    spmd.assert_type(w, {"dp": spmd.R})

    h = map_rows(lambda row, w: (row @ w).tanh(), x, w)
    _, h = while_loop(lambda i, h: i < 3, lambda i, h: (i + 1, h.sin()), (torch.tensor(0), h))
    return {"total": spmd.all_reduce(h.sum(), dp, dst=spmd.R)}
