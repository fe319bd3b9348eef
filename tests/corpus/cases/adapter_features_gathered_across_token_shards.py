"""Each rank holds different tokens, yet an adapter's first factor is split by
output feature. Gathering the features joins values computed from different
tokens; the shapes fit and the result is wrong."""

import torch
import torch.nn.functional as F

import spmd_types as spmd

MESH = {"tp": 2}
GLOBAL = True


def step(mesh, bug):
    tp = mesh.get_group("tp")
    with spmd.no_typecheck():
        x = torch.randn(2, 3, 8)[tp.rank()].clone()
        whole = torch.randn(4, 8)
        first = torch.nn.Parameter((whole.chunk(2)[tp.rank()] if bug else whole).clone())
        second = torch.nn.Parameter(torch.randn(6, 4))
    spmd.assert_type(x, {"tp": spmd.S(0)})
    spmd.assert_type(first, {"tp": spmd.S(0) if bug else spmd.R})
    spmd.assert_type(second, {"tp": spmd.R})

    # error: SPMD303
    features = F.linear(x, first)
    if bug:
        features = spmd.all_gather(features, tp, src=spmd.S(1), dst=spmd.R)
    return {"y": F.linear(features, second).detach()}
