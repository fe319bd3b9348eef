"""Tokens are gathered so that each rank's experts can read all of them. The
gather's backward takes a slice where it must sum, so a token loses the
gradient from every expert that lives on another rank."""

import torch
import torch.nn.functional as F

import spmd_types as spmd

MESH = {"ep": 2}


def step(mesh, bug):
    ep = mesh.get_group("ep")
    with spmd.no_typecheck():
        x = torch.randn(2, 3, 8)[ep.rank()].clone().requires_grad_()
        expert = torch.nn.Parameter(torch.randn(2, 8, 8)[ep.rank()].clone())
    spmd.assert_type([x, expert], {"ep": spmd.V})

    tokens = spmd.all_gather(x, ep, src=spmd.S(0), dst=spmd.I if bug else spmd.R)
    # error: SPMD102
    y = spmd.reduce_scatter(F.silu(F.linear(tokens, expert)), ep, src=spmd.V, dst=spmd.S(0))
    spmd.reinterpret(y.square().sum(), ep, src=spmd.V, dst=spmd.P).backward()
    return {"x.grad": x.grad}
