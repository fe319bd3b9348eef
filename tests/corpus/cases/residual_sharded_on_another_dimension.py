"""The branch is scattered along the batch while the residual is sharded along
the sequence; the local shapes broadcast, so the sum goes through."""

import torch

import spmd_types as spmd

MESH = {"tp": 2}
GLOBAL = True


def step(mesh, bug):
    tp = mesh.get_group("tp")
    with spmd.no_typecheck():
        residual = torch.randn(2, 2, 8).chunk(2, 1)[tp.rank()].clone()
        branch = torch.randn(2, 2, 2, 8)[tp.rank()].clone()
    spmd.assert_type(residual, {"tp": spmd.S(1)})
    spmd.assert_type(branch, {"tp": spmd.P})

    # error: SPMD302
    return {"y": residual + spmd.reduce_scatter(branch, tp, dst=spmd.S(0 if bug else 1))}
