"""DDP over a model whose activation is a Triton kernel, in an autograd Function.

With --fault the last microbatch is under `no_sync()` too, so gradients are never averaged.
"""

import argparse
import contextlib
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

parser = argparse.ArgumentParser()
parser.add_argument("--fault", action="store_true")
args = parser.parse_args()
BLOCK, MICROBATCHES = 256, 2


@triton.jit
def gate_forward(a_ptr, b_ptr, out_ptr, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    a, b = tl.load(a_ptr + at, mask=at < count), tl.load(b_ptr + at, mask=at < count)
    tl.store(out_ptr + at, tl.maximum(a, 0.0) * b, mask=at < count)


@triton.jit
def gate_backward(a_ptr, b_ptr, grad_ptr, da_ptr, db_ptr, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    a, b = tl.load(a_ptr + at, mask=at < count), tl.load(b_ptr + at, mask=at < count)
    grad = tl.load(grad_ptr + at, mask=at < count)
    tl.store(da_ptr + at, tl.where(a > 0, grad * b, 0.0), mask=at < count)
    tl.store(db_ptr + at, grad * tl.maximum(a, 0.0), mask=at < count)


class Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        out = torch.empty_like(a)
        gate_forward[(triton.cdiv(a.numel(), BLOCK),)](a, b, out, a.numel(), BLOCK)
        return out

    @staticmethod
    def backward(ctx, grad):
        a, b = ctx.saved_tensors
        da, db = torch.empty_like(a), torch.empty_like(b)
        grid = (triton.cdiv(a.numel(), BLOCK),)
        gate_backward[grid](a, b, grad.contiguous(), da, db, a.numel(), BLOCK)
        return da, db


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(64, 32)
        self.gate, self.up, self.head = nn.Linear(32, 32), nn.Linear(32, 32), nn.Linear(32, 64)

    def forward(self, tokens):
        x = self.embed(tokens)
        return self.head(Gate.apply(self.gate(x), self.up(x)))


device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
dist.init_process_group("nccl")
torch.manual_seed(0)
model = DDP(Model().to(device), device_ids=[device])
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

data = torch.Generator().manual_seed(dist.get_rank())
for _ in range(3):
    for index in range(MICROBATCHES):
        last = index == (MICROBATCHES if args.fault else MICROBATCHES - 1)
        tokens = torch.randint(64, (2, 9), generator=data).to(device)
        with contextlib.nullcontext() if last else model.no_sync():
            loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
            (loss / MICROBATCHES).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
print(f"rank {dist.get_rank()}: weights sum to {sum(p.sum() for p in model.parameters()):.6f}")
dist.destroy_process_group()
