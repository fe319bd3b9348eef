"""`torch.distributed.pipelining` on two stages, with the embedding tied to the output layer.

With --fault the two copies' gradients are not summed.
"""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

parser = argparse.ArgumentParser()
parser.add_argument("--fault", action="store_true")
args = parser.parse_args()
VOCAB, WIDTH = 64, 32

device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
dist.init_process_group("nccl")
rank = dist.get_rank()
first = rank == 0


class Stage(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH) if first else None
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU())
        self.head = None if first else nn.Linear(WIDTH, VOCAB, bias=False)

    def forward(self, x):
        x = self.embed(x) if first else x
        x = x + self.mlp(x)
        return x if first else self.head(x)


def loss_fn(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


torch.manual_seed(rank)
model = Stage().to(device)
tied = model.embed.weight if first else model.head.weight
dist.broadcast(tied.data, src=0)
schedule = Schedule1F1B(PipelineStage(model, rank, 2, device), n_microbatches=2, loss_fn=loss_fn)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

data = torch.Generator().manual_seed(0)
for _ in range(3):
    tokens = torch.randint(VOCAB, (4, 9), generator=data).to(device)
    if first:
        schedule.step(tokens[:, :-1].contiguous())
    else:
        schedule.step(target=tokens[:, 1:].contiguous())
    if not args.fault:
        dist.all_reduce(tied.grad)
    optimizer.step()
    optimizer.zero_grad()
print(f"rank {rank}: the tied weight sums to {tied.sum().item():.6f}")
dist.destroy_process_group()
