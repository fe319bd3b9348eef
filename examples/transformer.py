"""A small transformer with data, tensor and sequence parallelism, written by hand.

spmd-types check --world-size 8 examples/transformer.py     # no devices
spmd-types run --nproc 4 examples/transformer.py            # real ranks, audited
torchrun --nproc-per-node 4 examples/transformer.py         # as it is
"""

import argparse
import os
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import spmd_types as spmd
from spmd_types import P, R, S

# Every weight is replicated over `dp`. Later patterns override earlier ones.
LAYOUT = {
    "*": {"dp": R, "tp": R},
    "*.w[qkv].weight": {"tp": S(0)},
    "*.up.weight": {"tp": S(0)},
    "*.wo.weight": {"tp": S(1)},
    "*.down.weight": {"tp": S(1)},
}


@dataclass
class Config:
    layers: int = 2
    width: int = 32
    heads: int = 4
    vocabulary: int = 64
    batch: int = 2
    """Sequences for each data-parallel rank."""
    length: int = 16


class Block(nn.Module):
    """Its input and output are sharded along the sequence; in between, along the features."""

    def __init__(self, config, tp_size):
        super().__init__()
        width, self.head_width = config.width, config.width // config.heads
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.wq, self.wk, self.wv = (nn.Linear(width, width // tp_size, False) for _ in "qkv")
        self.wo = nn.Linear(width // tp_size, width, False)
        self.up = nn.Linear(width, 4 * width // tp_size, False)
        self.down = nn.Linear(4 * width // tp_size, width, False)

    def forward(self, x):
        h = spmd.all_gather(self.attention_norm(x), "tp", src=S(1), dst=R)
        q, k, v = (
            w(h).unflatten(-1, (-1, self.head_width)).transpose(1, 2)
            for w in (self.wq, self.wk, self.wv)
        )
        h = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        x = x + spmd.reduce_scatter(self.wo(h), "tp", src=P, dst=S(1))
        h = spmd.all_gather(self.mlp_norm(x), "tp", src=S(1), dst=R)
        return x + spmd.reduce_scatter(self.down(F.gelu(self.up(h))), "tp", src=P, dst=S(1))


class Transformer(nn.Module):
    def __init__(self, config, tp_size):
        super().__init__()
        self.embedding = nn.Embedding(config.vocabulary, config.width)
        self.layers = nn.Sequential(*(Block(config, tp_size) for _ in range(config.layers)))
        self.norm = nn.RMSNorm(config.width)
        self.head = nn.Linear(config.width, config.vocabulary, False)

    def forward(self, tokens):
        return self.head(self.norm(self.layers(self.embedding(tokens))))


def whole_weights(config):
    """The unsharded model's initial weights, the same on every rank."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return Transformer(config, tp_size=1).state_dict()


def build(config, mesh):
    """This rank's part of the model, annotated."""
    tp = mesh["tp"]
    with spmd.no_typecheck():
        model, weights = Transformer(config, tp.size()), whole_weights(config)
        for name, local in model.state_dict().items():
            for dim, size in enumerate(local.shape):
                if size != weights[name].shape[dim]:
                    weights[name] = weights[name].chunk(tp.size(), dim)[tp.get_local_rank()]
        model.load_state_dict(weights)
    return spmd.annotate(model.to(mesh.device_type), LAYOUT)


def whole_batch(config, dp_size, step):
    shape = (config.batch * dp_size, config.length + 1)
    text = torch.randint(config.vocabulary, shape, generator=torch.Generator().manual_seed(step))
    return text[:, :-1], text[:, 1:]


def batch(config, mesh, step):
    """This rank's tokens and targets: some of the sequences, and part of each."""
    dp, tp = mesh["dp"], mesh["tp"]
    with spmd.no_typecheck():
        rows = (
            t.chunk(dp.size())[dp.get_local_rank()] for t in whole_batch(config, dp.size(), step)
        )
        parts = [t.chunk(tp.size(), 1)[tp.get_local_rank()].to(mesh.device_type) for t in rows]
    return spmd.assert_type(parts, {"dp": S(0), "tp": S(1)})


def is_sharded(parameter):
    return spmd.maybe_get_axis_local_type(parameter, "tp") is spmd.V


def reduce_gradients(model, mesh, forget=None):
    """A replicated weight's gradient is a pending sum. `forget` plants a fault."""
    for name, parameter in model.named_parameters():
        dist.all_reduce(parameter.grad, group=mesh.get_group("dp"))
        if not is_sharded(parameter) and name != forget:
            dist.all_reduce(parameter.grad, group=mesh.get_group("tp"))


def train_step(model, optimizer, mesh, tokens, targets, forget=None):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(tokens).transpose(1, 2), targets, reduction="sum")
    loss = spmd.assert_type(loss / (targets.numel() * mesh.size()), P)
    loss.backward()
    reduce_gradients(model, mesh, forget)
    optimizer.step()
    return spmd.all_reduce(spmd.all_reduce(loss.detach(), "tp", dst=R), "dp", dst=R)


def train(mesh, steps, config=None, forget=None):
    """Train on the current mesh, and return the model and its losses."""
    config = config or Config()
    model = build(config, mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    losses = [
        train_step(model, optimizer, mesh, *batch(config, mesh, step), forget).item()
        for step in range(steps)
    ]
    return model, losses


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--tp", type=int, default=2)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--forget", metavar="PARAMETER", help="leave its gradient unsummed on tp")
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    shape = (dist.get_world_size() // args.tp, args.tp)
    mesh = init_device_mesh(device, shape, mesh_dim_names=("dp", "tp"))
    with spmd.set_current_mesh(mesh), spmd.typecheck(local=False):
        _, losses = train(mesh, args.steps, forget=args.forget)
    if dist.get_rank() == 0:
        print("losses:", ", ".join(f"{loss:.4f}" for loss in losses))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
