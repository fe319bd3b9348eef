"""Initial weights are broadcast over the tensor-parallel axis instead of the
data-parallel one, so the shards are overwritten and the replicas still differ."""

import torch
import torch.distributed as dist

import spmd_types as spmd

MESH = {"dp": 2, "tp": 2}


def step(mesh, bug):
    dp, tp = mesh.get_group("dp"), mesh.get_group("tp")
    with spmd.no_typecheck():
        w = torch.nn.Parameter(torch.empty(8))
        initial = torch.randn(2, 2, 8)[dp.rank(), tp.rank()].clone()
    spmd.assert_type(w, {"dp": spmd.R, "tp": spmd.V})
    spmd.assert_type(initial, {"dp": spmd.V, "tp": spmd.V})

    dist.broadcast(initial, group=tp if bug else dp, group_src=0)
    with torch.no_grad():
        # error: SPMD107
        w.copy_(initial)
    return {"w": w.detach()}
