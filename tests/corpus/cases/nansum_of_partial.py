"""NaNs are skipped before the reduction, so an element that is NaN in the sum
still contributes the other rank's share."""

import torch

import spmd_types as spmd

MESH = {"tp": 2}


def step(mesh, bug):
    tp = mesh.get_group("tp")
    with spmd.no_typecheck():
        shares = torch.randn(2, 8)
        shares[0, 3] = torch.nan
        x = shares[tp.rank()].clone()
    spmd.assert_type(x, {"tp": spmd.P})

    if bug:
        # error: SPMD103
        return {"total": spmd.all_reduce(torch.nansum(x), tp, dst=spmd.R)}
    return {"total": torch.nansum(spmd.all_reduce(x, tp, dst=spmd.R))}
