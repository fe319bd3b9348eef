"""A custom op that mutates its argument applies this rank's update to a
replicated weight."""

import torch

import spmd_types as spmd

MESH = {"dp": 2}


@torch.library.custom_op("corpus::apply_update", mutates_args=["param"])
def apply_update(param: torch.Tensor, update: torch.Tensor) -> None:
    param.sub_(update, alpha=0.1)


def step(mesh, bug):
    dp = mesh.get_group("dp")
    with spmd.no_typecheck():
        w = torch.nn.Parameter(torch.randn(8))
        update = torch.randn(2, 8)[dp.rank()].clone()
    spmd.assert_type(w, {"dp": spmd.R})
    spmd.assert_type(update, {"dp": spmd.V})

    if not bug:
        update = spmd.all_reduce(update, dp, dst=spmd.R)
    with torch.no_grad():
        # error: SPMD107
        apply_update(w, update)
    return {"w": w.detach()}
