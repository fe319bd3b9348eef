"""The clipping norm covers only this rank's shard of the weight, so the shared
gain is scaled differently on each rank and its replicas drift apart."""

import torch

import spmd_types as spmd

MESH = {"tp": 2}


def step(mesh, bug):
    tp = mesh.get_group("tp")
    with spmd.no_typecheck():
        gain = torch.nn.Parameter(torch.randn(8))
        w = torch.nn.Parameter(torch.randn(2, 8, 3)[tp.rank()].clone())
    spmd.assert_type(gain, {"tp": spmd.I})
    spmd.assert_type(w, {"tp": spmd.V})

    y = spmd.convert(gain, tp, src=spmd.I, dst=spmd.R) @ w
    spmd.all_reduce(y.square().sum(), tp, dst=spmd.I).backward()
    spmd.assert_type(gain.grad, {"tp": spmd.I})
    spmd.assert_type(w.grad, {"tp": spmd.V})
    sharded = w.grad.square().sum()
    if not bug:
        sharded = spmd.all_reduce(sharded, tp, dst=spmd.I)
    norm = (sharded + gain.grad.square().sum()).sqrt()
    for param in (gain, w):
        param.grad.div_(norm.clamp(min=1.0))
    # error: SPMD107
    torch.optim.SGD([gain, w], lr=0.1, foreach=True).step()
    return {"gain": gain.detach(), "w": w.detach()}
