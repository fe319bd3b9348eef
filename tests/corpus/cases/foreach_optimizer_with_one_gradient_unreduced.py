"""The bias is left out of the gradient reduction before a foreach Adam step."""

import torch
import torch.distributed as dist

import spmd_types as spmd

MESH = {"dp": 2}


def step(mesh, bug):
    dp = mesh.get_group("dp")
    with spmd.no_typecheck():
        layer = torch.nn.Linear(8, 16)
        x = torch.randn(2, 4, 8)[dp.rank()].clone()
    params = [layer.weight, layer.bias]
    spmd.assert_type(params, {"dp": spmd.R})
    spmd.assert_type(x, {"dp": spmd.V})
    optimizer = torch.optim.Adam(params, lr=0.1, foreach=True)

    spmd.reinterpret(layer(x).square().sum(), dp, src=spmd.V, dst=spmd.P).backward()
    spmd.assert_type([p.grad for p in params], {"dp": spmd.P})
    for param in params[:1] if bug else params:
        dist.all_reduce(param.grad, group=dp)
    # error: SPMD201
    optimizer.step()
    return {"bias": layer.bias.detach()}
