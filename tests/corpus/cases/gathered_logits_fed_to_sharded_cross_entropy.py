"""The output layer is asked to gather its logits, but the loss still treats them
as one slice of the vocabulary and sums the softmax denominator across ranks.
The loss is too high by the logarithm of the number of ranks."""

import torch

import spmd_types as spmd

MESH = {"tp": 2}


def step(mesh, bug):
    tp = mesh.get_group("tp")
    with spmd.no_typecheck():
        x = torch.randn(4, 8) / 4
        head = torch.nn.Parameter(torch.randn(2, 5, 8)[tp.rank()].clone())
        targets = torch.nn.functional.one_hot(torch.tensor([0, 3, 6, 9]), 10).float()
    spmd.assert_type([x, targets], {"tp": spmd.I})
    spmd.assert_type(head, {"tp": spmd.V})

    h = spmd.convert(x, tp, src=spmd.I, dst=spmd.R)
    logits = spmd.all_gather(torch.nn.functional.linear(h, head), tp, src=spmd.S(1), dst=spmd.I)
    denominator = logits.exp().sum(-1)
    if bug:
        # error: SPMD111
        denominator = spmd.all_reduce(denominator, tp, src=spmd.V, dst=spmd.I)
    loss = (denominator.log() - (logits * targets).sum(-1)).mean()
    loss.backward()
    return {"loss": loss.detach(), "head.grad": head.grad}
