"""Token counts are divided into whole blocks before they are summed, so each
rank's remainder is lost."""

import torch

import spmd_types as spmd

MESH = {"dp": 2}


def step(mesh, bug):
    dp = mesh.get_group("dp")
    with spmd.no_typecheck():
        counts = torch.tensor([[3, 6, 7], [5, 3, 2]])[dp.rank()].clone()
    spmd.assert_type(counts, {"dp": spmd.P})

    def blocks(n):
        # error: SPMD103
        return torch.div(n, 4, rounding_mode="floor")

    if bug:
        return {"blocks": spmd.all_reduce(blocks(counts), dp, dst=spmd.R)}
    return {"blocks": blocks(spmd.all_reduce(counts, dp, dst=spmd.R))}
