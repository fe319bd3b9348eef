"""What the tests of `verify` share: ways to train, and ways to state what must be found."""

import linecache

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from spmd_types.testing import verify

DP, TP = {"dp": 2}, {"tp": 2}


def judged(step, *args, mesh=DP, **options):
    return verify(step, *args, mesh=mesh, on_error="collect", timeout=120, **options)


def passes(step, *args, hints=(), **options):
    """Every parameter is verified, and nothing is found but these hints."""
    result = judged(step, *args, **options)
    assert [each.code for each in result.diagnostics] == [f"SPMD{n}" for n in hints], str(result)
    counts = result.parameters.counts()
    assert 0 < counts["verified"] == counts["trained"], str(result)
    return result


def finds(code, step, *args, says=(), at=None, wrong=None, **options):
    """The one finding other than hints `says` these things `at` a line with this text."""
    result = judged(step, *args, **options)
    found = [each for each in result.diagnostics if each.severity != "hint"]
    assert [each.code for each in found] == [f"SPMD{code}"], str(result)
    text = " ".join([found[0].message, *found[0].notes, found[0].help or ""])
    for words in [says] if isinstance(says, str) else says:
        assert words in text, str(result)
    if at is not None:
        assert at in linecache.getline(found[0].location.file, found[0].location.line), str(result)
    if wrong is not None:
        assert named(result, "WRONG") == set(wrong.split()), str(result)
    return result


def named(result, standing):
    return {each.name for each in result.parameters.parameters if each.standing.name == standing}


def mlp(*sizes, seed=0):
    torch.manual_seed(seed)
    a, b, c = sizes or (6, 8, 4)
    return nn.Sequential(nn.Linear(a, b), nn.Tanh(), nn.Linear(b, c))


def ddp(model, **options):
    return nn.parallel.DistributedDataParallel(model, **options)


def batches(count=3, rows=8, width=6, part=None):
    """This rank's share of batches that every rank draws alike."""
    index, parts = part or (dist.get_rank(), dist.get_world_size())
    generator = torch.Generator().manual_seed(1)
    for _ in range(count):
        yield torch.randn(rows, width, generator=generator).chunk(parts)[index]


def loss_of(output):
    return F.mse_loss(output.float(), torch.ones(output.shape))


def average(parameters, group=None):
    for parameter in parameters:
        dist.all_reduce(parameter.grad, dist.ReduceOp.AVG, group)


def train(model, before_step=lambda: None, *, loss=None, optimizer=None, data=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    for x in data or batches():
        (loss(x) if loss else loss_of(model(x))).backward()
        before_step()
        optimizer.step()
        optimizer.zero_grad()


def summed(x, group):
    x = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(x, group=group)
    return x


class Enter(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group, sums=True):
        ctx.group, ctx.sums = group, sums
        return x

    @staticmethod
    def backward(ctx, grad):
        return summed(grad, ctx.group) if ctx.sums else grad, None, None


class Leave(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group, sums=False):
        ctx.group, ctx.sums = group, sums
        return summed(x, group)

    @staticmethod
    def backward(ctx, grad):
        return summed(grad, ctx.group) if ctx.sums else grad, None, None


class Block(nn.Module):
    """A tensor-parallel MLP, with a norm and biases that start as constants."""

    def __init__(self, group, fault=None, activation=F.gelu):
        super().__init__()
        self.group, self.fault, self.activation = group, fault, activation
        own = 0 if fault == "equal shards" else group.rank()
        self.norm = nn.LayerNorm(6)
        self.up = nn.Parameter(torch.randn(8, 6).chunk(group.size())[own] / 2)
        self.up_bias = nn.Parameter(torch.zeros(8 // group.size()))
        self.down = nn.Parameter(torch.randn(6, 8).chunk(group.size(), 1)[own] / 2)
        self.down_bias = nn.Parameter(torch.zeros(6))

    def forward(self, x):
        hidden = self.norm(x)
        if self.fault != "no Function":
            hidden = Enter.apply(hidden, self.group, self.fault != "no sum")
        hidden = self.activation(F.linear(hidden, self.up, self.up_bias))
        shares = F.linear(hidden, self.down)
        return x + Leave.apply(shares, self.group, self.fault == "extra sum") + self.down_bias


def blocks(group, fault=None, **options):
    torch.manual_seed(0)
    first, second = Block(group, **options), Block(group, fault, **options)
    return nn.Sequential(nn.Linear(6, 6), first, second, nn.Linear(6, 4))


def whole_batches():
    return batches(part=(0, 1))
