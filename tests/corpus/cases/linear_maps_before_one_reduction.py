"""Correct: a pending sum goes through maps that are all linear, and is reduced
once at the end."""

import torch
import torch.nn.functional as F

import spmd_types as spmd

MESH = {"tp": 2}
PAIR = False


def step(mesh, bug):
    tp = mesh.get_group("tp")
    with spmd.no_typecheck():
        table = torch.randn(2, 10, 6)[tp.rank()].clone()
        w, kernel = torch.randn(4, 6), torch.randn(3, 3, 2)
    spmd.assert_type(table, {"tp": spmd.P})
    spmd.assert_type([w, kernel], {"tp": spmd.R})
    ids = torch.tensor([[1, 4, 0], [7, 0, 0]])
    padding = (ids == 0).unsqueeze(-1)

    h = F.embedding(ids, table).masked_fill(padding, 0.0)
    h = F.conv1d(F.pad(F.linear(h, w), (1, 0)), kernel)
    h = torch.where(padding, 0.0, h)[:, :2].to(torch.float64)
    total = torch.zeros(2, 4, dtype=torch.float64)
    for part in h:
        total += part
    total = torch.zeros_like(total).index_add(0, torch.tensor([1, 1]), total)
    return {"total": spmd.all_reduce(total, tp, dst=spmd.R)}
