"""`fully_shard` with mixed precision and checkpointing, on a model that is built on `meta`.

With --fault the root is not sharded, so nothing averages the embedding's and the head's gradients.
"""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

parser = argparse.ArgumentParser()
parser.add_argument("--fault", action="store_true")
args = parser.parse_args()
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))

    def forward(self, x):
        return x + checkpoint(self.mlp, x, use_reentrant=False)


class Head(nn.Linear):
    def forward(self, x):
        return super().forward(x.to(self.weight.dtype))


with torch.device("meta"):
    model = nn.Sequential(nn.Embedding(64, 32), Block(), Block(), Head(32, 64))
policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, output_dtype=torch.float32)
for block in model[1:3]:
    fully_shard(block, mp_policy=policy)
if not args.fault:
    fully_shard(model, mp_policy=policy)
model.to_empty(device="cuda")
torch.manual_seed(0)
for module in model.modules():
    if hasattr(module, "reset_parameters"):
        module.reset_parameters()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, foreach=False)

data = torch.Generator().manual_seed(dist.get_rank())
for _ in range(3):
    tokens = torch.randint(64, (2, 9), generator=data).cuda()
    F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten()).backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
