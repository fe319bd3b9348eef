"""DeepSpeed ZeRO, at the `--stage` given, with PyTorch's AdamW and clipping.

With --fault a buffer is updated from this rank's batch alone. DDP would broadcast it before each
forward. DeepSpeed does not, so the copies drift apart.
"""

import argparse

import deepspeed
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--fault", action="store_true")
parser.add_argument("--stage", type=int, default=2)
args = parser.parse_args()
deepspeed.init_distributed("nccl")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Embedding(64, 32), nn.Linear(32, 32), nn.GELU())
        self.head = nn.Linear(32, 64)
        self.register_buffer("offset", torch.zeros(32))

    def forward(self, tokens):
        hidden = self.body(tokens)
        logits = self.head(hidden - self.offset)
        mean = hidden.detach().mean((0, 1))
        if not args.fault:
            dist.all_reduce(mean)
            mean /= dist.get_world_size()
        self.offset.lerp_(mean, 0.1)
        return logits


torch.manual_seed(0)
model = Model()
engine, *_ = deepspeed.initialize(
    model=model,
    optimizer=torch.optim.AdamW(model.parameters(), lr=1e-2),
    config={
        "train_micro_batch_size_per_gpu": 2,
        "gradient_clipping": 0.1,
        "zero_optimization": {
            "stage": args.stage,
            "reduce_bucket_size": 100_000,
            "allgather_bucket_size": 100_000,
        },
    },
)

data = torch.Generator().manual_seed(dist.get_rank())
for _ in range(3):
    tokens = torch.randint(64, (2, 9), generator=data).to(engine.device)
    loss = F.cross_entropy(engine(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
    engine.backward(loss)
    engine.step()
print(f"rank {dist.get_rank()}: offset sums to {model.offset.sum().item():.6f}")
dist.destroy_process_group()
