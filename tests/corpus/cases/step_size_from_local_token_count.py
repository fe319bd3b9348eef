"""The step size of a replicated weight is a Python number worked out from this
rank's token count, so the replicas drift apart."""

import torch

import spmd_types as spmd

MESH = {"dp": 2}


def step(mesh, bug):
    dp = mesh.get_group("dp")
    tokens = [3, 5]
    with spmd.no_typecheck():
        w = torch.nn.Parameter(torch.randn(8))
        update = torch.randn(8)
    spmd.assert_type([w, update], {"dp": spmd.R})

    if bug:
        size = spmd.Scalar(1 / tokens[dp.rank()], {dp: spmd.V})
    else:
        size = spmd.Scalar(1 / sum(tokens), {dp: spmd.R})
    with torch.no_grad():
        # error: SPMD107
        w.sub_(torch.mul(update, size))
    return {"w": w.detach()}
