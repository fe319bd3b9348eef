"""Each rank keeps the optimizer's state for one slice of the flattened parameters."""

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
depth = int(sys.argv[1]) if sys.argv[1:] else 2


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(depth))

    def forward(self, x, target):
        for layer in self.layers:
            x = layer(x).tanh()
        return F.mse_loss(x, target)


def flattened(tensors):
    flat = torch.cat([tensor.detach().flatten() for tensor in tensors])
    return F.pad(flat, (0, -len(flat) % world))


torch.manual_seed(rank)
model = Model()
parameters = list(model.parameters())
for parameter in parameters:
    dist.broadcast(parameter.data, src=0)
own_slice = nn.Parameter(flattened(parameters).chunk(world)[rank].clone())
optimizer = torch.optim.Adam([own_slice])

for _ in range(3):
    model(torch.randn(8, 16), torch.randn(8, 16)).backward()
    gradients = flattened([parameter.grad for parameter in parameters])
    own_gradient = torch.empty_like(own_slice)
    dist.reduce_scatter(own_gradient, list(gradients.chunk(world)))
    own_slice.grad = own_gradient / world
    optimizer.step()
    model.zero_grad()

    slices = [torch.empty_like(own_slice) for _ in range(world)]
    dist.all_gather(slices, own_slice.detach())
    updated, start = torch.cat(slices), 0
    with torch.no_grad():
        for parameter in parameters:
            parameter.copy_(updated[start : start + parameter.numel()].view_as(parameter))
            start += parameter.numel()
dist.destroy_process_group()
