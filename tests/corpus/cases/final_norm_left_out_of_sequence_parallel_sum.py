"""Under sequence parallelism each rank's norms see different tokens, so their
gradients are summed before the step. The list of parameters to sum covers the
block's norm but leaves out the final one, whose replicas drift apart."""

import torch
import torch.distributed as dist

import spmd_types as spmd

MESH = {"tp": 2}


def step(mesh, bug):
    tp = mesh.get_group("tp")
    with spmd.no_typecheck():
        block_norm, final_norm = torch.nn.LayerNorm(8), torch.nn.LayerNorm(8)
        head = torch.nn.Parameter(torch.randn(2, 5, 8)[tp.rank()].clone())
        x = torch.randn(2, 3, 8)[tp.rank()].clone()
    norms = [*block_norm.parameters(), *final_norm.parameters()]
    spmd.assert_type(norms, {"tp": spmd.R})
    spmd.assert_type([head, x], {"tp": spmd.V})
    optimizer = torch.optim.SGD([*norms, head], lr=0.01)

    h = final_norm(x + block_norm(x).tanh())
    h = spmd.all_gather(h, tp, src=spmd.S(0), dst=spmd.R)
    local = torch.nn.functional.linear(h, head).square().sum()
    spmd.all_reduce(local, tp, src=spmd.V, dst=spmd.I).backward()

    for parameter in block_norm.parameters() if bug else norms:
        dist.all_reduce(parameter.grad, group=tp)
    # error: SPMD201
    optimizer.step()
    return {"final_norm.weight": final_norm.weight.detach()}
