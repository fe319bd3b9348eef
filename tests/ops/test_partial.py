"""P passes exactly where an op is linear, given its other arguments."""

import pytest
import torch
import torch.nn.functional as F

import spmd_types as spmd
from spmd_types import P, R, V

LINEAR = {
    "cast": lambda p, r: p.bfloat16(),
    "cast to a model": lambda p, r: p.type_as(r),
    "indexing": lambda p, r: p[1:, [0, 2]],
    "zero padding": lambda p, r: F.pad(p, (1, 1)),
    "zero fill": lambda p, r: p.masked_fill(r > 0.5, 0),
    "zero branch": lambda p, r: torch.where(r > 0.5, p, 0.0),
    "where as a method": lambda p, r: p.where(r > 0.5, p),
    "linear with a pending bias": lambda p, r: F.linear(p, r, p[0]),
    "addmm that ignores its addend": lambda p, r: torch.addmm(r, p, r, beta=0),
    "one factor of einsum": lambda p, r: torch.einsum("ij,jk,kl", r, p, r),
    "reflected product": lambda p, r: 2 * p,
    "attention's values": lambda p, r: F.scaled_dot_product_attention(r, r, p),
    "a fourier transform": lambda p, r: torch.fft.rfft(p).real,
}
NOT_LINEAR = {
    "cast to an integer": lambda p, r: p.long(),
    "bit cast": lambda p, r: p.view(torch.float16),
    "other padding": lambda p, r: F.pad(p, (1, 1), value=1.0),
    "other fill": lambda p, r: p.masked_fill(r > 0.5, 1),
    "linear with a whole bias": lambda p, r: F.linear(p, r, r[0]),
    "addmm with a whole addend": lambda p, r: torch.addmm(r, p, r, beta=0.5),
    "two factors of einsum": lambda p, r: torch.einsum("ij,jk", p, p),
    "divisor": lambda p, r: torch.div(r, other=p),
    "reflected divisor": lambda p, r: 1 / p,
    "reflected difference": lambda p, r: 1 - p,
    "rounding": lambda p, r: torch.div(p, r, rounding_mode="floor"),
    "nansum": lambda p, r: p.nansum(),
    "attention's keys": lambda p, r: F.scaled_dot_product_attention(r, p, r),
}


@pytest.mark.parametrize("name", LINEAR)
def test_linear(tp, typed, type_on, name):
    with spmd.typecheck():
        assert type_on(LINEAR[name](typed((4, 4), P), typed((4, 4), R))) is P


@pytest.mark.parametrize("name", NOT_LINEAR)
def test_not_linear(tp, typed, name):
    with spmd.typecheck(), pytest.raises(spmd.SpmdTypeError, match=r"SPMD10[34]"):
        NOT_LINEAR[name](typed((4, 4), P), typed((4, 4), R))


def test_the_addend_counts_again_once_beta_is_not_zero(tp, typed, type_on):
    with spmd.typecheck():
        v, r = typed((4, 4), V), typed((4, 4), R)
        assert [type_on(torch.addmm(v, r, r, beta=beta)) for beta in (0.0, 1.0)] == [R, V]


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.SGD, torch.optim.Adagrad])
@pytest.mark.parametrize("kernel", ["fused", "foreach"])
def test_optimizer_kernels_are_typed_item_by_item(tp, typed, type_on, optimizer, kernel):
    with spmd.typecheck():
        whole, piece = (torch.nn.Parameter(typed((4,), typ)) for typ in (R, V))
        step = optimizer([piece, whole], lr=0.1, **{kernel: True}).step
        whole.grad, piece.grad = typed((4,), R), typed((4,), V)
        step()
        step()
        assert (type_on(whole), type_on(piece)) == (R, V)
        whole.grad = typed((4,), P)
        with pytest.raises(spmd.SpmdTypeError):
            step()


def test_a_foreach_op_may_start_with_a_number(tp, typed, type_on):
    with spmd.typecheck():
        powers = torch._foreach_pow(0.9, [typed((4,), R), typed((4,), V)])
        assert list(map(type_on, powers)) == [R, V]


def test_as_tensor_gives_plain_data_no_type(tp, type_on):
    with spmd.typecheck():
        assert [type_on(make([1.0])) for make in (torch.as_tensor, torch.tensor)] == [None, R]
