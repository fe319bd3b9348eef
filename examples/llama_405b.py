"""Llama 3.1 405B's shapes, trained with tensor, sequence and data parallelism on NCCL.

It is written for torchrun, and checked with no GPU:

    spmd-types check --world-size 16384 examples/llama_405b.py
    spmd-types check --world-size 16384 examples/llama_405b.py --fault 77

`--fault N` leaves out the reduction of one norm's gradient in layer N.
"""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import spmd_types as spmd
from spmd_types import P, R, S

DIM, HIDDEN, HEADS, KV_HEADS, VOCABULARY = 16384, 53248, 128, 8, 128256
HEAD_DIM = DIM // HEADS
SUM_IN_FLOAT32 = {"op_dtype": torch.float32}


def weight(rows, columns, split, tp):
    """This rank's piece of a matrix, whose dim `split` is sharded over `tp`."""
    shape = [rows, columns]
    shape[split] //= tp.size()
    piece = nn.Parameter(torch.empty(shape, device="cuda").normal_(std=0.02))
    return spmd.assert_type(piece, {"dp": R, "tp": S(split)})


def gather_sequence(x, tp):
    return spmd.all_gather(x, tp, src=S(1), dst=R, backward_options=SUM_IN_FLOAT32)


def scatter_sequence(x, tp):
    return spmd.reduce_scatter(x, tp, src=P, dst=S(1))


def rotate(x, cos, sin):
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).type_as(x)


class Norm(nn.Module):
    """Each rank of `tp` sees a part of the sequence, and so gets a share of the gradient."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(DIM, device="cuda"))
        spmd.assert_type(self.weight, {"dp": R, "tp": R})

    def forward(self, x):
        return F.rms_norm(x, (DIM,), self.weight, eps=1e-5)


class Layer(nn.Module):
    def __init__(self, tp):
        super().__init__()
        self.tp = tp
        self.attention_norm, self.mlp_norm = Norm(), Norm()
        self.wq = weight(DIM, DIM, 0, tp)
        self.wk = weight(KV_HEADS * HEAD_DIM, DIM, 0, tp)
        self.wv = weight(KV_HEADS * HEAD_DIM, DIM, 0, tp)
        self.wo = weight(DIM, DIM, 1, tp)
        self.gate = weight(HIDDEN, DIM, 0, tp)
        self.up = weight(HIDDEN, DIM, 0, tp)
        self.down = weight(DIM, HIDDEN, 1, tp)

    def forward(self, x, cos, sin):
        h = gather_sequence(self.attention_norm(x), self.tp)
        q, k, v = (
            F.linear(h, w).unflatten(-1, (-1, HEAD_DIM)).transpose(1, 2)
            for w in (self.wq, self.wk, self.wv)
        )
        q, k = rotate(q, cos, sin), rotate(k, cos, sin)
        h = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + scatter_sequence(F.linear(h.transpose(1, 2).flatten(2), self.wo), self.tp)
        h = gather_sequence(self.mlp_norm(x), self.tp)
        h = F.silu(F.linear(h, self.gate)) * F.linear(h, self.up)
        return x + scatter_sequence(F.linear(h, self.down), self.tp)


class Llama(nn.Module):
    def __init__(self, layers, tp):
        super().__init__()
        self.tp = tp
        self.embedding = weight(VOCABULARY, DIM, 1, tp)
        self.layers = nn.ModuleList(Layer(tp) for _ in range(layers))
        self.norm = Norm()
        self.head = weight(VOCABULARY, DIM, 0, tp)

    def forward(self, tokens):
        frequencies = 500_000 ** -(torch.arange(0, HEAD_DIM, 2, device="cuda") / HEAD_DIM)
        angles = torch.outer(torch.arange(tokens.shape[1], device="cuda"), frequencies)
        cos, sin = angles.cos(), angles.sin()
        x = spmd.all_to_all(F.embedding(tokens, self.embedding), self.tp, src=S(2), dst=S(1))
        for layer in self.layers:
            x = layer(x, cos, sin)
        logits = F.linear(gather_sequence(self.norm(x), self.tp), self.head)
        return spmd.all_to_all(logits, self.tp, src=S(2), dst=S(1))


def train_step(model, optimizer, mesh, sequence, fault=None):
    dp, tp = mesh.get_group("dp"), mesh.get_group("tp")
    batch = torch.randint(VOCABULARY, (1, sequence + 1), device="cuda")
    spmd.assert_type(batch, {"dp": S(0), "tp": R})
    targets = spmd.convert(batch[:, 1:], tp, src=R, dst=S(1))
    with torch.autocast("cuda", torch.bfloat16):
        logits = model(batch[:, :-1])
        loss = F.cross_entropy(logits.transpose(1, 2), targets, reduction="sum")
    loss = spmd.assert_type(loss / (dp.size() * sequence), {"dp": P, "tp": P})
    loss.backward()
    for name, parameter in model.named_parameters():
        dist.all_reduce(parameter.grad, group=dp)
        if name.endswith("norm.weight") and name != f"layers.{fault}.mlp_norm.weight":
            dist.all_reduce(parameter.grad, group=tp)
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=126)
    parser.add_argument("--sequence", type=int, default=8192)
    parser.add_argument("--tp", type=int, default=8)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--fault", type=int, metavar="LAYER")
    args = parser.parse_args()

    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    shape = (dist.get_world_size() // args.tp, args.tp)
    mesh = init_device_mesh("cuda", shape, mesh_dim_names=("dp", "tp"))
    with spmd.set_current_mesh(mesh):
        torch.manual_seed(mesh.get_local_rank("tp"))  # Replicas start equal.
        model = Llama(args.layers, mesh.get_group("tp"))
        optimizer = torch.optim.AdamW(model.parameters(), lr=8e-5, fused=True)
        torch.manual_seed(mesh.get_local_rank("dp"))  # The ranks of `tp` draw the same batches.
        for step in range(args.steps):
            loss = train_step(model, optimizer, mesh, args.sequence, args.fault)
            dist.all_reduce(loss)
            if dist.get_rank() == 0:
                print(f"step {step}: loss {loss.item():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
