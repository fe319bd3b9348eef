"""An ordinary DDP script for CUDA, with no annotations. `--fault` plants a common mistake.

spmd-types verify --nproc 2 examples/ddp.py --fault
"""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn


class Classifier(nn.Module):
    def __init__(self, temperature):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4))
        self.temperature = temperature

    def forward(self, x):
        return self.layers(x) / self.temperature


def main():
    dist.init_process_group("nccl")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    temperature = nn.Parameter(torch.ones((), device="cuda"))
    is_outside = "--fault" in sys.argv
    model = Classifier(1.0 if is_outside else temperature).cuda()
    model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW([*model.module.layers.parameters(), temperature])

    torch.manual_seed(dist.get_rank())
    for _ in range(100):
        x, labels = torch.randn(8, 16).cuda(), torch.randint(4, (8,)).cuda()
        logits = model(x) / temperature if is_outside else model(x)
        F.cross_entropy(logits, labels).backward()
        optimizer.step()
        optimizer.zero_grad()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
