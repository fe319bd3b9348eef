"""Tensor and sequence parallelism on a DeviceMesh, with Functions that are given their group."""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

parser = argparse.ArgumentParser()
parser.add_argument("--tp", type=int, default=2)
parser.add_argument("--depth", type=int, default=2)
options = parser.parse_args()
WIDTH, HIDDEN, LENGTH = 16, 64, 32

shape = (int(os.environ["WORLD_SIZE"]) // options.tp, options.tp)
mesh = init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp"))
dp, tp = mesh.get_group("dp"), mesh.get_group("tp")


def gather(x, group):
    pieces = [torch.empty_like(x) for _ in range(group.size())]
    dist.all_gather(pieces, x.contiguous(), group=group)
    return torch.cat(pieces)


def scatter_sum(x, group):
    piece = x.new_empty(len(x) // group.size(), *x.shape[1:])
    dist.reduce_scatter(piece, list(x.contiguous().chunk(group.size())), group=group)
    return piece


class GatherSequence(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group):
        ctx.group = group
        return gather(x, group)

    @staticmethod
    def backward(ctx, grad):
        return scatter_sum(grad, ctx.group), None


class ScatterSequence(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group):
        ctx.group = group
        return scatter_sum(x, group)

    @staticmethod
    def backward(ctx, grad):
        return gather(grad, ctx.group), None


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, HIDDEN // tp.size())
        self.down = nn.Linear(HIDDEN // tp.size(), WIDTH, bias=False)

    def forward(self, x):
        whole = GatherSequence.apply(self.norm(x), tp)
        return x + ScatterSequence.apply(self.down(F.gelu(self.up(whole))), tp)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*(Block() for _ in range(options.depth)))

    def forward(self, x):
        return self.blocks(x)


torch.manual_seed(tp.rank())
model = Model()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
torch.manual_seed(100 + dp.rank())
for _ in range(3):
    sequence = torch.randn(LENGTH, WIDTH)
    loss = model(sequence.chunk(tp.size())[tp.rank()]).square().sum() / LENGTH
    loss.backward()
    for name, parameter in model.named_parameters():
        if ".norm." in name:
            dist.all_reduce(parameter.grad, group=tp)
        dist.all_reduce(parameter.grad, group=dp)
        parameter.grad /= dp.size()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
