"""Correct: cross entropy over a sharded vocabulary, stabilised by a raw MAX
all-reduce of detached logits."""

import torch
import torch.distributed as dist
import torch.nn.functional as F

import spmd_types as spmd

MESH = {"tp": 2}
PAIR = False


def step(mesh, bug):
    tp = mesh.get_group("tp")
    with spmd.no_typecheck():
        logits = torch.randn(2, 4, 5)[tp.rank()].clone().requires_grad_()
        is_target = F.one_hot(torch.tensor([1, 7, 4, 9]), 10).chunk(2, 1)[tp.rank()].clone()
    spmd.assert_type([logits, is_target], {"tp": spmd.V})

    largest = logits.detach().amax(-1, keepdim=True)
    dist.all_reduce(largest, dist.ReduceOp.MAX, group=tp)
    shifted = logits - largest
    normaliser = spmd.all_reduce(shifted.exp().sum(-1), tp, dst=spmd.I)
    target = spmd.all_reduce((shifted * is_target).sum(-1), tp, dst=spmd.I)
    (normaliser.log() - target).mean().backward()
    return {"logits.grad": logits.grad}
