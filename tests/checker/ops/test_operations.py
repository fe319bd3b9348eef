import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import spmd_types as spmd
from spmd_types import I, P, R, S, V
from spmd_types.testing import fake_mesh
from tests.checker.helpers import on_tp, parameter, typed
from tests.helpers import refused


@pytest.mark.parametrize("repeat", ["first call", "from the memo"])
@pytest.mark.parametrize(
    ("op", "left", "right", "wanted"),
    [
        *[(torch.add, kind, kind, kind) for kind in (R, I, V, P)],
        (torch.add, R, V, V),
        (torch.add, I, R, R),
        (torch.add, I, V, V),
        (torch.add, P, R, 104),
        (torch.add, P, V, 105),
        (torch.mul, P, R, P),
        (torch.mul, I, P, P),
        (torch.mul, P, P, 103),
        (torch.div, P, R, P),
        (torch.div, R, P, 103),
        (torch.maximum, P, R, 103),
        (F.linear, P, R, P),
    ],
)
def test_binary_ops(checking, op, left, right, wanted, repeat):
    if isinstance(wanted, int):
        with refused(wanted):
            op(typed(left), typed(right))
    else:
        assert on_tp(op(typed(left), typed(right))) is wanted


@pytest.mark.parametrize(
    ("left", "right", "wanted"),
    [
        ((I, False), (R, True), R),
        ((I, True), (R, False), I),
        ((I, False), (V, True), V),
        ((I, True), (R, True), None),
        ((I, True), (V, False), None),
    ],
)
def test_invariant_mixes_only_where_it_takes_no_gradient(checking, left, right, wanted):
    a, b = typed(left[0], grad=left[1]), typed(right[0], grad=right[1])
    if wanted is not None:
        assert on_tp(a + b) is wanted
        return
    with torch.no_grad():
        a + b
    assert on_tp(a > b) in (R, V)
    with refused(102):
        a + b


def test_the_memo_tells_apart_what_the_rules_do(checking):
    p = typed(P)
    assert on_tp(p + 0) is on_tp(sum([p, p])) is on_tp(p.to(torch.float64)) is P
    assert on_tp(p.masked_fill(typed(R) > 0, 0.0)) is on_tp(torch.div(p, 2)) is P
    with refused(104):
        p + 1
    with refused(104):
        p + True
    with refused(103):
        p.to(torch.int64)
    with refused(104):
        p.masked_fill(typed(R) > 0, 1.0)
    with refused(103):
        torch.div(p, 2, rounding_mode="floor")


def test_a_tensor_given_for_its_shape_is_not_an_operand(checking):
    r, v, p = typed(R), typed(V), typed(P)
    assert r.type_as(v) is r
    assert on_tp(r) is on_tp(r.double().type_as(v)) is on_tp(r[:1].expand_as(p)) is R


def test_factories(checking):
    v, p = typed(V), typed(P)
    made = [torch.zeros(2), torch.ones(2), torch.arange(2), torch.tensor([1]), v.new_ones(2)]
    assert [on_tp(x) for x in made] == [R] * 5
    assert [on_tp(x) for x in (torch.ones_like(v), torch.zeros_like(p), torch.ones_like(p))] == [
        V,
        P,
        R,
    ]
    assert spmd.has_local_type(torch.randn(2)) and on_tp(torch.randn(2)) is None
    assert on_tp(torch.full((2,), spmd.Scalar(1.0, {"tp": V}))) is V
    assert on_tp(v.new_full((2,), spmd.Scalar(1.0, {"tp": V}))) is V


def test_scalars_are_operands_in_any_position(checking):
    r, start = typed(R), spmd.Scalar(1, {"tp": V})
    assert on_tp(r.narrow(0, start, 2)) is on_tp(r[start]) is on_tp(r * start) is V
    assert on_tp(r.narrow(0, 1, 2)) is R


def test_zeros_fit_any_type_and_literals_may_be_summed(checking, tp):
    accumulator = torch.zeros(4, 4)
    accumulator += typed(P)
    assert on_tp(accumulator) is on_tp(torch.cat([torch.zeros(1, 4), typed(P)])) is P
    assert on_tp(spmd.assert_type(torch.zeros(2), {"tp": I})) is I
    count = torch.tensor(3.0)
    dist.all_reduce(count, group=tp)
    with refused(111):
        dist.all_reduce(count, group=tp)
    with refused(104):
        typed(R) * 0 + typed(P)


def test_zeros_written_out_of_sight_are_unknown(checking):
    filled = torch.zeros(4, 4)
    with spmd.no_typecheck():
        filled.add_(1)
    assert checking.summary.ops_unverified == 0
    filled.exp()
    assert checking.summary.ops_unverified == 1


def test_unknown_values_spread_until_they_are_settled(checking):
    unknown = torch.empty(4, 4).exp() + typed(P)
    assert on_tp(unknown) is None
    assert on_tp(unknown * typed(V)) is V
    assert on_tp(spmd.all_reduce(unknown, "tp", dst=I)) is I
    assert "out of sight" in str(checking.summary)


def test_missing_axes(tp):
    with spmd.typecheck(), refused(101):
        torch.randn(4) + typed(R)
    with spmd.typecheck("permissive", on_error="raise") as findings:
        guess = torch.randn(4) + typed(R)
        assert on_tp(guess) is R
        # It may well vary, so this is not refused as a sum of equal values.
        spmd.all_reduce(guess, "tp", dst=R)
    assert findings.summary.ops_unverified == 2


def test_reading_values(tp):
    p = typed(P, 1)
    with spmd.typecheck():
        assert p.item() == p.tolist()[0]
    with spmd.typecheck(local=False):
        assert "tensor" in repr(p)
        with refused(103):
            p.item()
        with refused(302):
            typed(S(0)).tolist()


def test_foreach_ops_are_typed_item_by_item(checking):
    assert [on_tp(x) for x in torch._foreach_mul([typed(R), typed(V), typed(P)], 2)] == [R, V, P]


def test_torchs_own_errors_come_first(checking):
    with pytest.raises(RuntimeError, match="must match the size"):
        typed(P, 2) + typed(R, 3)


def test_global_mode(checking_globally):
    x, w = typed(S(1)), typed(S(1))
    y = F.linear(x, w)
    assert (on_tp(y), on_tp(x.t()), on_tp(x.view(4, -1, 2))) == (P, S(0), S(1))
    with refused(103, "left as a pending sum by `linear`"):
        (y * 2).relu()
    with refused(301):
        typed(V).relu()
    with spmd.local():
        assert on_tp(F.linear(x, w)) is V
    assert on_tp(x.t_()) == S(0)


def test_local_axes_need_no_spec():
    with (
        fake_mesh(dp=2, tp=2),
        spmd.set_current_mesh(local_axes=("dp",)),
        spmd.typecheck(local=False),
    ):
        y = typed(S(0), dp=V).sum()
        assert (on_tp(y), spmd.get_axis_local_type(y, "dp")) == (P, V)


def test_operands_are_read_on_the_current_mesh():
    with fake_mesh(dp=2, tp=2) as mesh, spmd.typecheck():
        x, uneven = typed(V, dp=V), typed(V, dp=R)
        with spmd.set_current_mesh(mesh._flatten("all")):
            assert spmd.get_axis_local_type(x + 1, "all") is V
            with refused(5):
                uneven + 1


def test_an_error_uses_the_names_of_modules_and_parameters(checking):
    model = torch.nn.Sequential(torch.nn.Sequential(torch.nn.Linear(4, 4, bias=False)))
    model[0][0].weight = parameter(I)
    with refused(102, r"(?s)`0.0.weight`, which is I on `tp`.*in module `0.0`") as caught:
        model(typed(V))
    assert caught.value.context.startswith("In linear(f32[4, 4] {tp: V}, f32[4, 4] {tp: I}")
