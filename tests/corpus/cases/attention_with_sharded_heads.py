"""Correct: sharded features are viewed as heads, attended over, merged again and
projected, all with shard tracking on."""

import torch
import torch.nn.functional as F

import spmd_types as spmd

MESH = {"tp": 2}
GLOBAL = True
PAIR = False


def step(mesh, bug):
    tp = mesh.get_group("tp")
    with spmd.no_typecheck():
        x = torch.randn(2, 5, 16)
        qkv = [torch.randn(16, 16).chunk(2)[tp.rank()].clone() for _ in range(3)]
        out = torch.randn(16, 16).chunk(2, 1)[tp.rank()].clone()
    spmd.assert_type(x, {"tp": spmd.R})
    spmd.assert_type(qkv, {"tp": spmd.S(0)})
    spmd.assert_type(out, {"tp": spmd.S(1)})

    q, k, v = (F.linear(x, w).view(2, 5, -1, 4).transpose(1, 2) for w in qkv)
    heads = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    y = F.linear(heads.transpose(1, 2).reshape(2, 5, -1), out)
    return {"y": spmd.all_reduce(y, tp, dst=spmd.R)}
