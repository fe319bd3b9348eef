import pytest
import torch
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

import spmd_types as spmd
from spmd_types import P, S, V
from tests.helpers import refused

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")
SHAPE = (2, 2, 4, 8)


def test_captured_tensors_are_operands(local, typed, types):
    q, bias = typed(*SHAPE), typed(2, 4, dp=V)
    out = flex_attention(q, q, q, lambda score, b, h, i, j: score + bias[h][j])
    assert types(out) == "V R"
    expected = torch.nn.functional.scaled_dot_product_attention(q, q, q, bias[:, None])
    torch.testing.assert_close(out, expected)
    assert not local.summary.unverified
    share = typed(2, tp=P)
    with refused("SPMD104"):
        flex_attention(q, q, q, lambda score, b, h, i, j: score + share[h])
    with refused("SPMD103"):
        flex_attention(q, q, q, lambda score, b, h, i, j: score * share[h])


def test_it_is_linear_in_the_values_alone(local, typed, types):
    whole, share = typed(*SHAPE), typed(*SHAPE, tp=P)
    out, aux = flex_attention(whole, whole, share, return_aux=AuxRequest(lse=True))
    assert (types(out), types(aux.lse)) == ("R P", "R R")
    with refused("SPMD103"):
        flex_attention(whole, share, whole)


def documents(ids):
    def same_document(b, h, i, j):
        return (ids[b, i] == ids[b, j]) & (i >= j)

    return create_block_mask(same_document, 2, None, 4, 4, device="cpu")


def test_block_masks(local, typed, types):
    q, ids = typed(*SHAPE), typed(2, 4, dp=V, dtype=torch.long)
    assert types(flex_attention(q, q, q, block_mask=documents(ids))) == "V R"
    assert not local.summary.unverified


def test_a_block_mask_from_out_of_sight(local, typed, types):
    q, ids = typed(*SHAPE), typed(2, 4, dp=V, dtype=torch.long)
    with spmd.no_typecheck():
        mask = documents(ids)
    assert types(flex_attention(q, q, q, block_mask=mask)) == "V R"
    assert any("block mask" in gap.reason for gap in local.summary.unverified)


def test_sharded_batch_and_heads(sharded, typed, types):
    q, slopes = typed(*SHAPE, dp=S(0), tp=S(1)), typed(2, tp=S(0))
    mask = documents(typed(2, 4, dp=S(0), dtype=torch.long))

    def alibi(slopes):
        return lambda score, b, h, i, j: score + slopes[h] * (j - i)

    attend = torch.compile(flex_attention)
    assert types(attend(q, q, q, alibi(slopes), mask)) == "S(0) S(1)"
    assert not sharded.summary.unverified
    with refused("SPMD303", "by head"):
        attend(q, q, q, alibi(typed(4)), mask)
    whole = typed(*SHAPE, tp=S(1))
    with refused("SPMD303", "by batch"):
        attend(whole, whole, whole, block_mask=mask)


def test_keys_must_be_whole(sharded, typed, types):
    piece, whole = typed(*SHAPE, tp=S(2)), typed(*SHAPE)
    assert types(flex_attention(piece, whole, whole)) == "R S(2)"
    with refused("SPMD302"):
        flex_attention(piece, piece, piece)
    scale = typed(tp=V)
    with refused("SPMD303"):
        flex_attention(whole, whole, whole, lambda score, *_: score * scale)
