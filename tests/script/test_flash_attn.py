"""The stand-ins for flash-attn, against its definitions worked out one element at a time."""

import itertools

import pytest
import torch
from torch.testing import assert_close

from spmd_types._script.stubs.kernels import flash_attn

OPTIONS = [
    {},
    {"causal": True},
    {"window_size": (1, 2), "softmax_scale": 0.3},
    {"causal": True, "softcap": 0.5, "alibi_slopes": torch.tensor([0.1, 0.2, 0.3, 0.4])},
]


def numbers(*shape):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator, requires_grad=True)


def by_definition(q, k, v, causal=False, window_size=(9, 9), softmax_scale=0.5, **more):
    output = torch.zeros_like(q)
    for at, head in itertools.product(range(len(q)), range(4)):
        place = at + len(k) - len(q)
        last = place + (0 if causal else window_size[1])
        seen = [key for key in range(len(k)) if place - window_size[0] <= key <= last]
        scores = k[seen, head // 2] @ q[at, head] * softmax_scale
        if more:
            scores = more["softcap"] * (scores / more["softcap"]).tanh()
            scores = scores - more["alibi_slopes"][head] * (place - torch.tensor(seen))
        output[at, head] = scores.softmax(0) @ v[seen, head // 2]
    return output


def assert_same_with_gradients(got, wanted, *inputs):
    assert_close(got, wanted)
    assert_close(*(torch.autograd.grad(y.square().sum(), inputs) for y in (got, wanted)))


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("queries", [3, 5, 7])
def test_a_batch(options, queries):
    q, kv = numbers(2, queries, 4, 4), numbers(2, 5, 2, 2, 4)
    wanted = [by_definition(q[at], *kv[at].unbind(1), **options) for at in range(2)]
    got = flash_attn.flash_attn_kvpacked_func(q, kv, **options)
    assert_same_with_gradients(got, torch.stack(wanted), q, kv)


@pytest.mark.parametrize("options", OPTIONS)
def test_packed_documents(options):
    q, kv = numbers(6, 4, 4), numbers(7, 2, 2, 4)
    starts = torch.tensor([[0, 2, 2, 6], [0, 4, 4, 7]], dtype=torch.int32)
    documents = zip(q.split([2, 4]), kv.split([4, 3]), strict=True)
    wanted = [by_definition(x, *y.unbind(1), **options) for x, y in documents]
    got = flash_attn.flash_attn_varlen_kvpacked_func(q, kv, *starts, 4, 4, **options)
    assert_same_with_gradients(got, torch.cat(wanted), q, kv)


def test_the_log_sum_exp():
    qkv = numbers(1, 3, 3, 1, 4)
    _, lse, _ = flash_attn.flash_attn_qkvpacked_func(qkv, return_attn_probs=True)
    assert_close(lse[0, 0], (qkv[0, :, 0, 0] @ qkv[0, :, 1, 0].T / 2).logsumexp(1))


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_embedding_multiplies_complex_numbers(interleaved):
    x, angles = numbers(2, 3, 2, 6), numbers(5, 2)
    real, imaginary = ([0, 2], [1, 3]) if interleaved else ([0, 1], [2, 3])
    turned = torch.complex(x[..., real], x[..., imaginary]) * (1j * angles[1:4, None]).exp()
    got = flash_attn.apply_rotary_emb(x, angles.cos(), angles.sin(), interleaved, seqlen_offsets=1)
    assert_close(torch.complex(got[..., real], got[..., imaginary]), turned)
    assert torch.equal(got[..., 4:], x[..., 4:])


def test_a_norm_with_a_residual():
    x, residual, weight = numbers(2, 4), numbers(1, 4), numbers(4)
    y, total = flash_attn.rms_norm_fn(x, weight, None, residual, eps=0.1, prenorm=True)
    assert_close(total, x + residual)
    assert_close(y, total * weight / (total.square().mean(1, keepdim=True) + 0.1).sqrt())


def test_padding_is_undone():
    x, mask = numbers(2, 3, 4), torch.tensor([[1, 1, 0], [0, 0, 1]])
    packed, indices, starts, longest, _ = flash_attn.unpad_input(x, mask)
    assert (starts.tolist(), longest) == ([0, 2, 3], 2)
    assert torch.equal(flash_attn.pad_input(packed, indices, 2, 3), x * mask[..., None])
