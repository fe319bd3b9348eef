"""Fingerprints against the tensors that they stand for."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from spmd_types._compare.fingerprints import can_fingerprint, distance, fingerprint, read

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.complex64]


def gap(a, b, exact=True):
    return distance(*read([fingerprint(a, exact), fingerprint(b, exact)]))


def draw(*shape, dtype=torch.float32):
    return (torch.rand(shape, generator=torch.Generator().manual_seed(0)) * 100 + 1).to(dtype)


@settings(max_examples=60)
@given(st.integers(1, 40_000), st.sampled_from(DTYPES), st.integers(0, 7), st.data())
def test_only_the_bits_count_and_each_of_them_does(size, dtype, offset, data):
    x = draw(size + offset, dtype=dtype)[offset:]
    assert gap(x, x.clone()) == gap(x, torch.stack([x, x], 1)[:, 0]) == 0
    flipped = x.clone()
    index = data.draw(st.integers(0, x.nbytes - 1))
    flipped.view(torch.uint8)[index] ^= 1 << data.draw(st.integers(0, 7))
    assert gap(x, flipped) == math.inf


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("side", [2, 32, 256])
@pytest.mark.parametrize(
    "change",
    [torch.neg, torch.t, lambda x: x.flip(0), lambda x: x.roll(1, 1), torch.flatten],
    ids=["sign", "transpose", "flip", "roll", "shape"],
)
def test_the_same_magnitudes_in_another_arrangement_differ(change, side, dtype, exact):
    x = draw(side, side, dtype=dtype)
    assert gap(x, change(x), exact) > 0.05


@pytest.mark.parametrize("size", [1, 500, 300_000])
@pytest.mark.parametrize("scale", [1e-5, 1e-2])
def test_a_sketch_estimates_the_relative_distance(size, scale):
    x = draw(size)
    y = x * (1 + scale * torch.randn(size, generator=torch.Generator().manual_seed(1)))
    true = ((x - y).norm() / x.norm()).item()
    assert true / 3 < gap(x, y, exact=False) < true * 3


@pytest.mark.parametrize("exact", [True, False])
def test_special_values(exact):
    mask = torch.tensor([0, -math.inf, math.nan, 1])
    for x in (
        mask,
        torch.empty(0, 3),
        torch.tensor(True),
        torch.ones(()).expand(5),
        torch.zeros(3),
    ):
        assert gap(x, x.clone(), exact) == 0
    assert gap(mask, mask.nan_to_num(0, 0, 0), exact) == math.inf


def test_it_draws_nothing_from_the_jobs_generator():
    state = torch.get_rng_state()
    gap(draw(70_000), draw(70_000), exact=False)
    assert torch.equal(state, torch.get_rng_state())


def test_tensors_with_no_memory_to_read_are_passed_over():
    freed = torch.ones(4)
    freed.untyped_storage().resize_(0)
    assert not any(map(can_fingerprint, [freed, torch.ones(2, device="meta"), draw(2).to_sparse()]))
    assert can_fingerprint(torch.nn.Parameter(draw(2)))
