"""A pipeline with tensor parallelism. `mix` is a shard in the last stage, and a copy elsewhere."""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

parser = argparse.ArgumentParser()
parser.add_argument("--tp", type=int, default=2)
options = parser.parse_args()
shape = (int(os.environ["WORLD_SIZE"]) // options.tp, options.tp)
mesh = init_device_mesh("cpu", shape, mesh_dim_names=("pp", "tp"))
pp, tp = mesh.get_group("pp"), mesh.get_group("tp")
is_first, is_last = pp.rank() == 0, pp.rank() == pp.size() - 1


class Enter(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        grad = grad.clone()
        dist.all_reduce(grad, group=tp)
        return grad


class Leave(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        x = x.clone()
        dist.all_reduce(x, group=tp)
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad


class Stage(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(pp.rank())
        self.mix = nn.Linear(8, 8)
        torch.manual_seed(100 + dist.get_rank())
        self.up, self.down = nn.Linear(8, 8), nn.Linear(8, 8, bias=False)
        if is_last:
            self.mix = nn.Linear(8, 8)

    def forward(self, x):
        shared = Enter.apply(x if is_last else self.mix(x))
        hidden = self.up(shared) * (self.mix(shared) if is_last else 1)
        return Leave.apply(self.down(hidden.tanh()))


model = Stage()
watched = model.mix.weight  # A variable that holds a module's parameter gives it no second name.
stage = PipelineStage(model, pp.rank(), pp.size(), torch.device("cpu"), group=pp)
schedule = ScheduleGPipe(stage, 4, loss_fn=nn.functional.mse_loss)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
torch.manual_seed(7)
for _ in range(2):
    x, target = torch.randn(8, 8), torch.randn(8, 8)
    schedule.step(*[x] * is_first, target=target if is_last else None)
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
