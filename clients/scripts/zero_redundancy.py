"""DDP with `ZeroRedundancyOptimizer`, loss scaling and a scheduler.

With --fault the loop calls the wrapper's `.module`, so each owner updates from its own batch alone.
"""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP

parser = argparse.ArgumentParser()
parser.add_argument("--fault", action="store_true")
args = parser.parse_args()
gpu = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(gpu)
dist.init_process_group("nccl")

layers = nn.Sequential(nn.Embedding(64, 32), nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 64))
model = DDP(layers.cuda(), device_ids=[gpu])
optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=1e-2)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
scaler = torch.amp.GradScaler(init_scale=256.0)
forward = model.module if args.fault else model

data = torch.Generator().manual_seed(dist.get_rank())
for _ in range(3):
    tokens = torch.randint(64, (2, 9), generator=data).cuda()
    with torch.autocast("cuda", torch.float16):
        loss = F.cross_entropy(forward(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    scheduler.step()
    optimizer.zero_grad()
optimizer.consolidate_state_dict()
dist.destroy_process_group()
