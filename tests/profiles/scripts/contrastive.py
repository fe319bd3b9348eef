"""A contrastive loss over the features of all ranks, which every rank computes in full."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()


class GatherFeatures(torch.autograd.Function):
    @staticmethod
    def forward(ctx, features):
        pieces = [torch.empty_like(features) for _ in range(world)]
        dist.all_gather(pieces, features.contiguous())
        return tuple(pieces)

    @staticmethod
    def backward(ctx, *grads):
        stacked = torch.stack(grads)
        dist.all_reduce(stacked)
        return stacked[rank]


class TwoTowers(nn.Module):
    def __init__(self):
        super().__init__()
        self.images, self.texts = nn.Linear(12, 8), nn.Linear(6, 8)
        self.log_scale = nn.Parameter(torch.tensor(2.0))

    def forward(self, images, texts):
        features = F.normalize(self.images(images)), F.normalize(self.texts(texts))
        left, right = (torch.cat(GatherFeatures.apply(each)) for each in features)
        logits = self.log_scale.exp() * left @ right.T
        labels = torch.arange(len(logits))
        return (F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)) / 2


torch.manual_seed(0)
model = TwoTowers()
optimizer = torch.optim.AdamW(model.parameters())
torch.manual_seed(1 + rank)
for _ in range(3):
    model(torch.randn(4, 12), torch.randn(4, 6)).backward()
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
        parameter.grad /= world
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
