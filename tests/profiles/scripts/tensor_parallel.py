"""Tensor parallelism with its own Functions, inside data parallelism, on plain process groups."""

import argparse

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--tp", type=int, default=2)
parser.add_argument("--depth", type=int, default=2)
options = parser.parse_args()
WIDTH, HIDDEN, VOCABULARY = 16, 64, 32


def own_group(all_ranks):
    groups = [dist.new_group(list(ranks)) for ranks in all_ranks]
    return next(g for g, ranks in zip(groups, all_ranks, strict=True) if dist.get_rank() in ranks)


dist.init_process_group("gloo")
world, tp = dist.get_world_size(), options.tp
tp_group = own_group([range(first, first + tp) for first in range(0, world, tp)])
dp_group = own_group([range(first, world, tp) for first in range(tp)])


class CopyToShards(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        grad = grad.clone()
        dist.all_reduce(grad, group=tp_group)
        return grad


class SumOfShards(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        dist.all_reduce(x, group=tp_group)
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad


class SquaredReLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.relu().square()

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0].relu()


def shard(rows, columns, dim):
    whole = torch.randn(rows, columns) / columns**0.5
    return nn.Parameter(whole.chunk(tp, dim)[tp_group.rank()].clone())


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = shard(HIDDEN, WIDTH, 0), shard(WIDTH, HIDDEN, 1)
        self.up_bias = nn.Parameter(torch.zeros(HIDDEN // tp))
        self.down_bias = nn.Parameter(torch.zeros(WIDTH))

    def forward(self, x):
        hidden = F.linear(CopyToShards.apply(self.norm(x)), self.up, self.up_bias)
        shares = F.linear(SquaredReLU.apply(hidden), self.down)
        return x + SumOfShards.apply(shares) + self.down_bias


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(options.depth))
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens, labels):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x)
        return F.cross_entropy(self.head(x), labels)


torch.manual_seed(0)
model = Model()
optimizer = torch.optim.AdamW(model.parameters())
torch.manual_seed(1 + dp_group.rank())
for _ in range(3):
    tokens = torch.randint(VOCABULARY, (13,))
    model(tokens[:-1], tokens[1:]).backward()
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad, group=dp_group)
        parameter.grad /= dp_group.size()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
