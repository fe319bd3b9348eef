"""Data parallelism by hand, on the default group."""

import sys

import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("gloo")
depth = int(sys.argv[1]) if sys.argv[1:] else 2
torch.manual_seed(0)
hidden = [layer for _ in range(depth) for layer in (nn.Linear(16, 16), nn.LayerNorm(16))]
model = nn.Sequential(*hidden, nn.Linear(16, 1))
optimizer = torch.optim.AdamW(model.parameters())

torch.manual_seed(1 + dist.get_rank())
for _ in range(3):
    loss = model(torch.randn(8, 16)).square().mean()
    loss.backward()
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
        parameter.grad /= dist.get_world_size()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
