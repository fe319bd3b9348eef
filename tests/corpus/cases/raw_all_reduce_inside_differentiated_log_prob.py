"""Token log-probabilities over a split vocabulary are assembled with in-place
collectives that autograd does not see. The values are right, but a rank that
does not own the target token gets no gradient for it."""

import torch
import torch.distributed as dist

import spmd_types as spmd

MESH = {"tp": 2}


def step(mesh, bug):
    tp = mesh.get_group("tp")
    with spmd.no_typecheck():
        logits = torch.randn(2, 4, 5)[tp.rank()].clone().requires_grad_()
        targets = torch.nn.functional.one_hot(torch.tensor([0, 3, 6, 9]), 10)
        owned = targets.chunk(2, dim=-1)[tp.rank()].float()
    spmd.assert_type([logits, owned], {"tp": spmd.V})

    def total(x, dst):
        if not bug:
            return spmd.all_reduce(x, tp, src=spmd.V, dst=dst)
        # error: SPMD208
        dist.all_reduce(x, group=tp)
        return x

    normalizer = total(logits.exp().sum(-1, keepdim=True), spmd.R)
    local = ((logits - normalizer.log()) * owned).sum(-1)
    log_probs = total(local, spmd.I)
    (-log_probs.mean()).backward()
    return {"log_probs": log_probs.detach(), "logits.grad": logits.grad}
