"""Rows sharded over two axes are gathered over the outer axis first, which
leaves them out of order."""

import torch

import spmd_types as spmd

MESH = {"dp": 2, "tp": 2}
GLOBAL = True


def step(mesh, bug):
    dp, tp = mesh.get_group("dp"), mesh.get_group("tp")
    with spmd.no_typecheck():
        w = torch.randn(8, 3).chunk(4)[2 * dp.rank() + tp.rank()].clone()
    spmd.assert_type(w, {}, spmd.PartitionSpec((dp, tp), None))

    for group in (dp, tp) if bug else (tp, dp):
        # error: SPMD306
        w = spmd.all_gather(w, group, src=spmd.S(0), dst=spmd.R)
    return {"w": w}
