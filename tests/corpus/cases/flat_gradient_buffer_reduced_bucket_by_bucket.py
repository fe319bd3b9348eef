"""Correct: gradients are copied into one flat buffer, its halves are summed
asynchronously, and views taken beforehand update the weights."""

import torch
import torch.distributed as dist

import spmd_types as spmd

MESH = {"dp": 2}
PAIR = False


def step(mesh, bug):
    dp = mesh.get_group("dp")
    with spmd.no_typecheck():
        layer = torch.nn.Linear(7, 4)
        x = torch.randn(2, 4, 7)[dp.rank()].clone()
    params = [layer.weight, layer.bias]
    spmd.assert_type(params, {"dp": spmd.R})
    spmd.assert_type(x, {"dp": spmd.V})
    flat = torch.zeros(32)
    views = [flat[:28].view(4, 7), flat[28:]]

    spmd.reinterpret(layer(x).square().sum(), dp, src=spmd.V, dst=spmd.P).backward()
    for view, param in zip(views, params, strict=True):
        view.add_(spmd.assert_type(param.grad, {"dp": spmd.P}))
    for work in [dist.all_reduce(half, group=dp, async_op=True) for half in flat.chunk(2)]:
        work.wait()
    flat.div_(flat.norm().clamp(min=1.0))
    with torch.no_grad():
        for view, param in zip(views, params, strict=True):
            param.sub_(view, alpha=0.1)
    return {"weight": layer.weight.detach()}
