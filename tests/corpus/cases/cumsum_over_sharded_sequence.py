"""Positions come from a cumulative sum over a sharded sequence, so the count
starts again on each rank."""

import torch

import spmd_types as spmd

MESH = {"cp": 2}
GLOBAL = True


def step(mesh, bug):
    cp = mesh.get_group("cp")
    with spmd.no_typecheck():
        mask = torch.ones(3, 8).chunk(2, 1)[cp.rank()].clone()
    spmd.assert_type(mask, {"cp": spmd.S(1)})

    if bug:
        # error: SPMD302
        return {"positions": mask.cumsum(1)}
    full = spmd.all_gather(mask, cp, src=spmd.S(1), dst=spmd.R)
    return {"positions": spmd.convert(full.cumsum(1), cp, src=spmd.R, dst=spmd.S(1))}
