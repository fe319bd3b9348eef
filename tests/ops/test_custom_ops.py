"""Operators defined with torch.library."""

import itertools

import pytest
import torch
from torch import Tensor

import spmd_types as spmd
from spmd_types import P, R, S, V

_numbers = itertools.count()


def define(function, mutates=()):
    name = f"spmd_types_test::{function.__name__}_{next(_numbers)}"
    return torch.library.custom_op(name, function, mutates_args=mutates)


def project(x: Tensor, weight: Tensor, bias: Tensor | None = None, scale: float = 1.0) -> Tensor:
    return scale * torch.nn.functional.linear(x, weight, bias)


def accumulate(update: Tensor, total: Tensor) -> None:
    total.add_(update)


def with_sums(x: Tensor) -> tuple[Tensor, Tensor]:
    return x.clone(), x.sum(0)


def test_it_is_linear_in_nothing_until_it_has_a_rule(tp, typed, type_on):
    op = define(project)
    with spmd.typecheck():
        x, weight = typed((4, 6), P), typed((3, 6), R)
        with pytest.raises(spmd.SpmdTypeError, match="SPMD103"):
            op(x, weight)
        spmd.register_op_rule(op, "...k,nk,n->...n", linear_in=((0, 2), (1, 2)))
        assert type_on(op(x, weight)) is P
        with pytest.raises(spmd.SpmdTypeError, match="SPMD104"):
            op(x, weight, bias=typed((3,), R))


def test_a_sharding_follows_the_equation(tp, typed, type_on):
    op = define(project)
    with spmd.typecheck(local=False):
        with pytest.raises(spmd.SpmdTypeError, match="register_op_rule"):
            op(typed((4, 6), S(0)), typed((3, 6), R))
        spmd.register_op_rule(op, "...k,nk,n->...n", linear_in=((0, 2), (1, 2)))
        assert type_on(op(typed((4, 6), S(0)), typed((3, 6), R))) == S(0)
        x, weight = typed((4, 6), S(1)), typed((3, 6), S(1))
        assert type_on(op(x, weight)) is P
        with pytest.raises(spmd.SpmdTypeError, match="SPMD104"):
            op(x, weight, typed((3,), R))


def test_each_result_has_its_own_term(tp, typed, type_on):
    op = define(with_sums)
    spmd.register_op_rule(op, "bn->bn,n")
    with spmd.typecheck(local=False):
        assert list(map(type_on, op(typed((4, 6), S(0))))) == [S(0), P]
        with pytest.raises(spmd.SpmdTypeError, match="do not fit its term"):
            op(typed((4, 6, 2), S(0)))


def test_writes_are_read_from_the_schema(tp, typed, type_on):
    op = define(accumulate, mutates=["total"])
    with spmd.typecheck(), torch.no_grad():
        total, update = typed((4,), R), typed((4,), V)
        op(update, total)
        assert type_on(total) is V
        weight = torch.nn.Parameter(typed((4,), R))
        with pytest.raises(spmd.SpmdTypeError, match="SPMD107"):
            op(update, total=weight)


def test_a_rule_for_an_operator_that_only_writes(tp, typed, type_on):
    op = define(accumulate, mutates=["total"])
    spmd.register_op_rule(op, "...,...->", linear_in=((0, 1),))
    with spmd.typecheck(local=False):
        for typ in (P, S(1)):
            total = typed((4, 4), typ)
            op(typed((4, 4), typ), total)
            assert type_on(total) == typ
        with pytest.raises(spmd.SpmdTypeError, match="do not line up"):
            op(typed((4, 4), S(0)), total)


@pytest.mark.parametrize(
    ("equation", "linear_in", "message"),
    [
        ("mk,nk->mn", (), "2 input terms, but .* has 3"),
        ("mk,nk,n->mn,m", (), "2 output terms, but .* has 1"),
        ("mk,nk,n", (), "exactly one '->'"),
        ("mk,nk,n->mn", 3, "positions from 0 to 2"),
    ],
)
def test_a_rule_that_does_not_fit_is_refused_at_once(equation, linear_in, message):
    with pytest.raises(TypeError, match=message):
        spmd.register_op_rule(define(project), equation, linear_in=linear_in)


def test_only_custom_operators_take_a_rule():
    with pytest.raises(TypeError, match="custom_op"):
        spmd.register_op_rule(project, "a->a")
    with pytest.raises(ValueError, match="not a custom operator"):
        spmd.register_op_rule(torch.ops.aten.exp.default, "a->a", linear_in=0)


def test_a_parameter_called_out_is_an_operand_unless_it_is_written(tp, typed, type_on):
    def backward(grad: Tensor, out: Tensor) -> Tensor:
        return grad * out

    with spmd.typecheck():
        assert type_on(define(backward)(typed((4,), R), typed((4,), V))) is V
