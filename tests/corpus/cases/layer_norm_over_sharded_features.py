"""Layer norm runs while the features are sharded, before the exchange that
shards the tokens instead, so its statistics cover half of each token."""

import torch
import torch.nn.functional as F

import spmd_types as spmd

MESH = {"tp": 2}
GLOBAL = True


def step(mesh, bug):
    tp = mesh.get_group("tp")
    with spmd.no_typecheck():
        x = torch.randn(4, 12).chunk(2, 1)[tp.rank()].clone()
    spmd.assert_type(x, {"tp": spmd.S(1)})

    def exchange(t):
        return spmd.redistribute(t, tp, src=spmd.S(1), dst=spmd.S(0))

    def norm(t):
        # error: SPMD302
        return F.layer_norm(t, t.shape[-1:])

    return {"y": exchange(norm(x)) if bug else norm(exchange(x))}
