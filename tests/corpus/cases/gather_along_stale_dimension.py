"""A tensor is transposed and then gathered along the dimension that was sharded
before the transpose."""

import torch

import spmd_types as spmd

MESH = {"tp": 2}
GLOBAL = True


def step(mesh, bug):
    tp = mesh.get_group("tp")
    with spmd.no_typecheck():
        x = torch.randn(8, 4).chunk(2)[tp.rank()].clone()
    spmd.assert_type(x, {"tp": spmd.S(0)})

    # error: SPMD305
    return {"y": spmd.all_gather(x.t(), tp, src=spmd.S(0 if bug else 1), dst=spmd.R)}
