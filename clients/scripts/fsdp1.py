"""The older `FullyShardedDataParallel` class, with one unit for each block.

With --fault each rank clips by the norm of its own shards.
"""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

parser = argparse.ArgumentParser()
parser.add_argument("--fault", action="store_true")
args = parser.parse_args()

device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
dist.init_process_group("nccl")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))

    def forward(self, x):
        return x + self.mlp(x)


torch.manual_seed(0)
model = FSDP(
    nn.Sequential(nn.Embedding(64, 32), Block(), Block(), nn.Linear(32, 64)),
    auto_wrap_policy=ModuleWrapPolicy([Block]),
    device_id=device,
    use_orig_params=True,
)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

data = torch.Generator().manual_seed(dist.get_rank())
for _ in range(3):
    tokens = torch.randint(64, (2, 9), generator=data).to(device)
    loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
    loss.backward()
    if args.fault:
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    else:
        norm = model.clip_grad_norm_(0.1)
    optimizer.step()
    optimizer.zero_grad()
print(f"rank {dist.get_rank()}: gradient norm {norm.item():.6f}")
dist.destroy_process_group()
