"""DTensor tensor and sequence parallelism on two ranks, under `fully_shard` on any more.

With --fault a replicated gain is used through `to_local()` with no `grad_placements`, so its
partial gradient passes for a replica. With `--fault partial` the head's sum is never made.
"""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

parser = argparse.ArgumentParser()
parser.add_argument("--fault", nargs="?", const="to-local", choices=["to-local", "partial"])
args = parser.parse_args()
VOCAB, WIDTH = 64, 32

device = "cuda"
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
mesh = init_device_mesh(
    device, (int(os.environ["WORLD_SIZE"]) // 2, 2), mesh_dim_names=("dp", "tp")
)
tp = mesh["tp"]


class LayerScale(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(distribute_tensor(torch.rand(WIDTH), tp, [Replicate()]))

    def forward(self, x):
        if args.fault == "to-local":
            return x * self.gain.to_local()
        return x * self.gain.to_local(grad_placements=[Partial()])


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        weight = torch.randn(VOCAB, WIDTH) / WIDTH**0.5
        self.weight = nn.Parameter(distribute_tensor(weight, tp, [Shard(1)]))

    def forward(self, x):
        columns = DTensor.from_local(x, tp, [Shard(1)]).redistribute(tp, [Shard(2)]).to_local()
        share = F.linear(columns, self.weight.to_local())
        if args.fault == "partial":
            return DTensor.from_local(share, tp, [Replicate()]).full_tensor()
        return DTensor.from_local(share, tp, [Partial()]).full_tensor()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 4 * WIDTH, bias=False)
        self.down = nn.Linear(4 * WIDTH, WIDTH, bias=False)
        self.scale = LayerScale()

    def forward(self, x):
        return x + self.scale(self.down(F.gelu(self.up(self.norm(x)))))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = Head()

    def forward(self, tokens):
        return self.head(self.blocks(self.embed(tokens)))


torch.manual_seed(0)
model = Model().to(device)
parallelize_module(
    model,
    tp,
    {
        "embed": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "blocks.*.norm": SequenceParallel(),
        "blocks.*.up": ColwiseParallel(input_layouts=Shard(1)),
        "blocks.*.down": RowwiseParallel(output_layouts=Shard(1)),
    },
)
for block in model.blocks:
    fully_shard(block, mesh=mesh["dp"])
fully_shard(model, mesh=mesh["dp"])
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

data = torch.Generator().manual_seed(mesh.get_local_rank("dp"))
for _ in range(3):
    tokens = torch.randint(VOCAB, (2, 9), generator=data).to(device)
    loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
gain = model.blocks[0].scale.gain.to_local().sum().item()
print(f"rank {dist.get_rank()}: loss {loss.item():.6f}, gain sums to {gain:.6f}")
dist.destroy_process_group()
