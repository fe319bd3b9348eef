"""torch.cond skips the update of a replicated weight on an overflow flag that
only some ranks have raised."""

import torch

import spmd_types as spmd

MESH = {"dp": 2}


def step(mesh, bug):
    dp = mesh.get_group("dp")
    with spmd.no_typecheck():
        w = torch.nn.Parameter(torch.randn(8))
        update = torch.randn(8)
        overflows = torch.tensor([0.0, 1.0])[dp.rank()].clone()
    spmd.assert_type([w, update], {"dp": spmd.R})
    spmd.assert_type(overflows, {"dp": spmd.V})

    if not bug:
        overflows = spmd.all_reduce(overflows, dp, dst=spmd.R)
    change = torch.cond(overflows > 0, lambda u: u * 0.0, lambda u: u * 0.1, (update,))
    with torch.no_grad():
        # error: SPMD107
        w.sub_(change)
    return {"w": w.detach()}
