"""The largest logit is taken as the maximum over the ranks' partial logits
instead of over their sum."""

import torch
import torch.distributed as dist

import spmd_types as spmd

MESH = {"tp": 2}


def step(mesh, bug):
    tp = mesh.get_group("tp")
    with spmd.no_typecheck():
        logits = torch.randn(2, 4, 8)[tp.rank()].clone()
    spmd.assert_type(logits, {"tp": spmd.P})

    # error: SPMD110
    dist.all_reduce(logits, dist.ReduceOp.MAX if bug else dist.ReduceOp.SUM, group=tp)
    return {"largest": logits.amax(-1)}
