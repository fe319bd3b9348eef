"""The global rules, one case for each thing that the manual says of them."""

import pytest
import torch
import torch.nn.functional as F

import spmd_types as spmd
from spmd_types import P, R, S
from spmd_types._core.diagnostics.errors import DTensorPropagationError

attention = F.scaled_dot_product_attention
IDS = torch.tensor([[0, 1, 2, 1], [3, 2, 0, 1]])
HEADS = (2, 4, 6, 8)


def masked_write(x):
    x[x > 0.5] = 0.25
    return x


def copied_into_zeros(x):
    return torch.zeros(3, *x.shape).copy_(x)


ACCEPTED = [
    (torch.add, [((4, 6), S(0)), ((6,), R)], S(0)),
    (torch.add, [((1, 6), S(0)), ((1, 6), R)], S(0)),
    (lambda x, token: x + token.expand(4, -1), [((4, 6), S(0)), ((1, 6), R)], S(0)),
    (F.dropout, [((4, 6), S(1))], S(1)),
    (torch.ones_like, [((4, 6), S(1))], S(1)),
    (copied_into_zeros, [((4, 6), S(1))], S(2)),
    (masked_write, [((4, 6), S(1))], S(1)),
    (torch.matmul, [((2, 4, 6), S(1)), ((6, 3), R)], S(1)),
    (torch.matmul, [((4, 6), S(1)), ((6, 3), S(0))], P),
    (F.linear, [((4, 6), R), ((3, 6), S(0)), ((3,), S(0))], S(1)),
    (lambda x: torch.einsum("bi,bj->ij", x, x), [((4, 6), S(0))], P),
    (lambda x: x.sum(0), [((4, 6), S(0))], P),
    (lambda x: x.mean(0), [((4, 6), S(1))], S(0)),
    (lambda x, y: F.cross_entropy(x, y, reduction="sum"), [((4, 6), S(0)), (IDS[0], S(0))], P),
    (lambda x: x.topk(2).indices, [((4, 6), S(0))], S(0)),
    (lambda x: F.rms_norm(x, (6,)), [((4, 6), S(0))], S(0)),
    (lambda x: torch.stack([x, x]), [((4, 6), S(0))], S(1)),
    (lambda x: x.expand(3, -1, -1), [((4, 6), S(0))], S(1)),
    (lambda x: x[None, 1:, ..., None], [((4, 6), S(1))], S(2)),
    (lambda x: x.view(-1, 8), [((2, 4, 8), S(0))], S(0)),
    (lambda x: x.view(-1, 8), [((1, 4, 8), S(0))], S(0)),
    (lambda x: x.view(-1, 8), [((1, 4, 8), S(1))], S(0)),
    (lambda x: x.view(2, 4, 2, 4), [((2, 4, 8), S(2))], S(2)),
    (lambda x: x.view(2, 4, -1, 8), [((2, 4, 8), S(2))], S(2)),
    (lambda x: x.view(2, 4, 1, -1), [((2, 4, 8), S(2))], S(3)),
    (lambda x: x.view(2, 4, -1), [((2, 4, 1, 8), S(2))], S(2)),
    (lambda x: x.view(0, 2, 4), [((0, 8), S(1))], S(1)),
    (lambda x: x.unflatten(1, (-1, 8)), [((4, 8), S(1))], S(1)),
    (lambda x: x.view(torch.int32), [((4, 8), S(1))], S(1)),
    (lambda x: x.unsqueeze_(0).transpose_(1, 2), [((4, 8), S(0))], S(2)),
    (F.embedding, [(IDS, S(0)), ((4, 6), R)], S(0)),
    (F.embedding, [(IDS, R), ((4, 6), S(1))], S(2)),
    (lambda *qkv: attention(*qkv, is_causal=True), [(HEADS, S(1))] * 3, S(1)),
    (attention, [(HEADS, S(2)), (HEADS, R), (HEADS, R)], S(2)),
    (
        lambda q, kv: attention(q, kv, kv, enable_gqa=True),
        [(HEADS, S(1)), ((2, 1, 6, 8), S(1))],
        S(1),
    ),
    (F.conv2d, [((2, 3, 8, 8), S(0)), ((4, 3, 3, 3), R)], S(0)),
    (F.conv2d, [((2, 3, 8, 8), S(1)), ((4, 3, 3, 3), S(1))], P),
    (lambda x, w: F.conv2d(x, w, stride=4), [((2, 3, 8, 8), S(2)), ((4, 3, 4, 4), R)], S(2)),
    (lambda x, w: F.conv2d(x, w, groups=3), [((2, 3, 8, 8), S(1)), ((3, 1, 3, 3), S(0))], S(1)),
    (lambda x, s: F.batch_norm(x, s, s), [((4, 6), S(0)), ((6,), R)], S(0)),
]

REFUSED = [
    (torch.add, [((4, 6), S(0)), ((4, 6), R)], "do not line up"),
    (torch.add, [((4, 4), S(0)), ((4, 4), S(1))], "do not line up"),
    (torch.add, [((1, 6), S(0)), ((4, 6), S(0))], "is broadcast"),
    (torch.matmul, [((4, 6), S(1)), ((6, 3), R)], "do not line up"),
    (torch.matmul, [((4, 6), S(0)), ((6, 3), S(1))], "do not line up"),
    (F.linear, [((4, 6), S(1)), ((3, 6), S(1)), ((3,), R)], "once for each rank"),
    (lambda x: x.softmax(-1), [((4, 6), S(1))], "normalise over its own piece"),
    (lambda x: F.layer_norm(x, (6,)), [((4, 6), S(1))], "statistics of its own piece"),
    (lambda x: x.cumsum(0), [((4, 6), S(0))], "start again"),
    (lambda x: torch.cat([x, x]), [((4, 6), S(0))], "interleave"),
    (lambda x: x.repeat(2, 1), [((4, 6), S(0))], "interleave"),
    (lambda x: x.chunk(2), [((4, 6), S(0))], "not that position"),
    (lambda x: x[:2], [((4, 6), S(0))], "not that position"),
    (torch.nonzero, [((4, 6), S(0))], "depends on the values"),
    (torch.mean, [((4, 6), S(0))], "take the sum"),
    (torch.argmax, [((4, 6), S(0))], "neither pieces nor summands"),
    (F.cross_entropy, [((4, 6), S(0)), (IDS[0], S(0))], 'reduction="sum"'),
    (F.embedding, [(IDS, R), ((4, 6), S(0))], "rows of the whole table"),
    (attention, [(HEADS, S(2))] * 3, "every key"),
    (
        lambda q, kv: attention(q, kv, kv, is_causal=True),
        [(HEADS, S(2)), (HEADS, R)],
        "first of the sequence",
    ),
    (lambda x: F.batch_norm(x, None, None, training=True), [((4, 6), S(0))], "use nn.GroupNorm"),
    (F.conv2d, [((2, 3, 8, 8), S(2)), ((4, 3, 3, 3), R)], "edge of each rank's piece"),
]


@pytest.mark.parametrize(("function", "operands", "expected"), ACCEPTED)
def test_accepted(tp, typed, type_on, function, operands, expected):
    with spmd.typecheck(local=False):
        assert type_on(function(*(typed(*operand) for operand in operands))) == expected


@pytest.mark.parametrize(("function", "operands", "reason"), REFUSED)
def test_refused_with_a_reason(tp, typed, function, operands, reason):
    with spmd.typecheck(local=False), pytest.raises(spmd.SpmdTypeError, match=reason):
        function(*(typed(*operand) for operand in operands))


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (torch.norm, (4, 6)),
        (torch.flatten, (4, 6)),
        (lambda x: x.view(24), (4, 6)),
        (lambda x: x.view(4), (4, 1)),
        (lambda x: x.view(4, 6), (4, 1, 6)),
        (torch.squeeze, (4, 1)),
    ],
)
def test_results_that_no_spec_can_describe(tp, typed, function, shape):
    with spmd.typecheck(local=False), pytest.raises(DTensorPropagationError):
        function(typed(shape, S(1)))


def test_an_expanded_operand_is_not_confused_with_a_full_one(tp, typed, type_on):
    with spmd.typecheck(local=False):
        x, expanded, full = typed((4, 5), S(0)), typed((1, 5), R).expand(4, 5), typed((4, 5), R)
        for _ in range(2):
            assert type_on(x * expanded) == S(0)
            with pytest.raises(spmd.SpmdTypeError, match="do not line up"):
                x * full


def test_an_op_without_a_row_is_put_to_dtensor_in_silence(tp, typed, type_on, capfd):
    with spmd.typecheck(local=False):
        x = typed((4, 6), S(0))
        loss = F.triplet_margin_with_distance_loss(x, x, x, reduction="none")
        assert type_on(loss) == S(0)
        with pytest.raises(spmd.SpmdTypeError, match="SPMD304"):
            F.pdist(x)
    assert capfd.readouterr() == ("", "")
