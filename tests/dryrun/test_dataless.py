"""Dataless tensors have the shapes and dtypes of real ones."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves

from spmd_types._dryrun.dataless import is_dataless
from spmd_types._dryrun.kernels import NoDevices


def trained(module, *inputs):
    outputs = tree_leaves(module(*inputs))
    sum(output.float().square().sum() for output in outputs).backward()
    torch.optim.Adam(module.parameters(), foreach=True).step()
    return outputs, [parameter.grad for parameter in module.parameters()]


def in_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0)
        return trained(layer, torch.randn(5, 3, 16))


def in_inference():
    with torch.inference_mode():
        return nn.Linear(8, 4)(torch.randn(8, 3).t().contiguous()).reshape(-1).to(torch.half)


PROGRAMS = {
    "autocast": in_autocast,
    "inference": in_inference,
    "lstm": lambda: trained(nn.LSTM(4, 6, 2), torch.randn(5, 3, 4)),
    "embedding": lambda: trained(nn.Embedding(9, 4), torch.tensor([[1, 2]])),
    "bag": lambda: trained(nn.EmbeddingBag(9, 4), torch.tensor([[1, 2]])),
    "vision": lambda: trained(
        nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.MaxPool2d(2), nn.GroupNorm(2, 4)),
        torch.randn(2, 3, 8, 8),
    ),
    "scales": lambda: [F.interpolate(torch.randn(1, 1, 4), scale_factor=s) for s in (1.5, 2.0)],
    "promotion": lambda: [torch.randn(9).long() * n for n in (2, 2.0, True)],
    "out": lambda: torch.cat([torch.randn(2, 3)] * 2, out=torch.empty(0)),
    "resize": lambda: torch.randn(4).resize_(5, 6),
    "top": lambda: torch.randn(4, 9).topk(2),
    "mask": lambda: torch.randn(3, 4)[:, torch.tensor([True, False, True, True])],
    "repeat": lambda: torch.randn(2, 4).repeat_interleave(torch.tensor([2, 3]), dim=0),
    "nothing": lambda: torch.randn(0, 4) @ torch.randn(4, 3),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_same_shapes_and_dtypes(name):
    with NoDevices(None, real=False):
        dataless = tree_leaves(PROGRAMS[name]())
    real = tree_leaves(PROGRAMS[name]())
    assert [(t.shape, t.dtype) for t in dataless] == [(t.shape, t.dtype) for t in real]
    assert all(map(is_dataless, dataless))


def test_indices_keep_their_values_until_something_dataless_is_written():
    with NoDevices(None, real=False):
        counts = torch.arange(4).cumsum(0)
        assert counts.tolist() == [0, 1, 3, 6] and not is_dataless(counts)
        counts[:2].add_(torch.randn(2, 5).argmax(1))
        assert is_dataless(counts)


def test_sanity_checks_pass():
    with NoDevices(None, real=False):
        x = torch.randn(100)
        assert x.isfinite().all() and not x.isnan().any() and not (~x.isfinite()).any()
        assert torch.allclose(x, x) and x.sum().item() == 1
