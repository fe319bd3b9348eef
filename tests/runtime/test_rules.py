"""The operations on types with which hooks are written."""

import pytest
import torch

import spmd_types as spmd
from spmd_types import I, MeshAxis, P, R, S, SpmdTypeError, V, rules
from spmd_types import PartitionSpec as Spec

DP, TP = MeshAxis.of(2, 2), MeshAxis.of(2, 1)
MALFORMED = ["mn", "mn->m->n", "->m", "m1->m", "mm->m", "......->...", "mn->m,n", "m->k", "m->..."]


def stand_in(typ, ndim=2):
    return spmd.assert_type(rules.NdimWithSpmdType(ndim), {TP: typ})


def on_tp(x):
    shard = spmd.types.partition_spec_get_shard(spmd.get_partition_spec(x), TP)
    return shard or spmd.get_axis_local_type(x, TP), x.ndim


@pytest.mark.parametrize(
    ("equation", "types", "linear_in", "expected"),
    [
        ("mk,kn->mn", [S(0), R], (), (S(0), 2)),
        ("mk, kn -> nm", [R, S(1)], (), (S(0), 2)),
        ("mk,kn->mn", [S(1), S(0)], (), (P, 2)),
        ("mk,kn->mn", [I, I], (), (I, 2)),
        ("mk,kn->mn", [R, P], (0, 1), (P, 2)),
        ("mn,mn->mn", [P, P], ((0, 1),), (P, 2)),
        ("...k,nk->n...", [S(0), R], (), (S(1), 2)),
        ("λ_->_λ_", [S(0)], (), (S(1), 3)),
        ("...->", [S(1)], (), (P, 0)),
        ("__,__->", [R, R], (), (R, 0)),
        ("mk,kn->mn", [S(1), R], (), SpmdTypeError),
        ("mk,kn->mn", [S(0), S(1)], (), SpmdTypeError),
        ("mk,kn->mn", [S(0), V], (), SpmdTypeError),
        ("mk,kn->mn", [I, R], (), SpmdTypeError),
        ("mk,kn->mn", [P, R], (1,), SpmdTypeError),
        ("mk,kn->mn", [P, P], (0, 1), SpmdTypeError),
        ("mn,mn->mn", [P, R], ((0, 1),), SpmdTypeError),
        ("m_->m", [S(1)], (), SpmdTypeError),
        ("m->m", [R], (), SpmdTypeError),
        ("...,...k->...", [R, R], (), SpmdTypeError),
        *((equation, [R], (), TypeError) for equation in MALFORMED),
        ("mn,mn->mn", [R], (), TypeError),
        ("mn->mn", [None], (), TypeError),
        ("mn->mn", [R], (1,), TypeError),
        ("mn->mn", [R], (0, 0), TypeError),
    ],
    ids=str,
)
def test_einsum(equation, types, linear_in, expected):
    operands = [typ and stand_in(typ) for typ in types]
    if isinstance(expected, type):
        with pytest.raises(expected):
            rules.einsum(equation, *operands, linear_in=linear_in)
    else:
        assert on_tp(rules.einsum(equation, *operands, linear_in=linear_in)) == expected


def test_axes_keep_their_order():
    def sharded(*order):
        return spmd.assert_type(rules.NdimWithSpmdType(1), {}, Spec(order))

    assert spmd.get_partition_spec(rules.einsum("m->_m", sharded(TP, DP))) == (None, (TP, DP))
    with pytest.raises(SpmdTypeError):
        rules.einsum("m,m->m", sharded(TP, DP), sharded(DP, TP))


def test_a_local_contraction_stays_varying():
    with spmd.typecheck():
        result = rules.einsum("mk,kn->mn", stand_in(S(1)), stand_in(S(0)))
    assert (on_tp(result), spmd.get_partition_spec(result)) == ((V, 2), None)


def test_operands_are_read_on_the_current_mesh(axes):
    x = spmd.assert_type(torch.ones(2), {MeshAxis.of(4, 1): S(0)})
    assert spmd.get_partition_spec(rules.einsum("m->m", x)) == ((DP, TP),)


@pytest.mark.parametrize(
    ("op", "typ", "src", "dst", "expected"),
    [
        ("all_reduce", P, P, I, (I, 2)),
        ("all_reduce", V, V, R, (R, 2)),
        ("all_gather", V, V, R, (R, 3)),
        ("all_gather", V, S(1), I, (I, 2)),
        ("all_gather", S(1), S(-1), R, (R, 2)),
        ("reduce_scatter", P, P, V, (V, 1)),
        ("reduce_scatter", P, P, S(1), (S(1), 2)),
        ("all_to_all", S(0), S(0), S(1), (S(1), 2)),
        ("all_to_all", V, V, V, (V, 2)),
        ("convert", R, R, I, (I, 2)),
        ("convert", I, I, S(0), (S(0), 2)),
        ("convert", R, R, V, (V, 1)),
        ("convert", V, V, P, (P, 3)),
        ("reinterpret", R, R, V, (V, 2)),
        ("all_reduce", V, P, R, SpmdTypeError),
        ("all_reduce", P, P, V, SpmdTypeError),
        ("all_gather", S(0), S(1), R, SpmdTypeError),
        ("convert", I, R, P, SpmdTypeError),
        ("reinterpret", R, R, S(0), SpmdTypeError),
        ("convert", R, "R", P, TypeError),
    ],
    ids=str,
)
def test_collectives(op, typ, src, dst, expected):
    if isinstance(expected, type):
        with pytest.raises(expected):
            getattr(rules, op)(stand_in(typ), TP, src=src, dst=dst)
    else:
        assert on_tp(getattr(rules, op)(stand_in(typ), TP, src=src, dst=dst)) == expected


def test_src_is_asserted_where_it_was_unsaid():
    x = torch.ones(2, 2)
    rules.all_gather(x, TP, src=S(1), dst=R)
    assert on_tp(x) == (S(1), 2)


def test_replicas_stand_for_each_other_without_a_gradient():
    x = spmd.assert_type(torch.ones(2), {TP: I})
    assert on_tp(rules.convert(x, TP, src=R, dst=P)) == (P, 1)
    with pytest.raises(SpmdTypeError):
        rules.convert(x.requires_grad_(), TP, src=R, dst=P)


def test_unbinding_needs_a_whole_first_dim():
    for x in (stand_in(P, 0), spmd.assert_type(stand_in(P), {DP: S(0)})):
        with pytest.raises(SpmdTypeError):
            rules.reduce_scatter(x, TP)


def test_an_axis_of_one_rank_only_changes_ndim():
    assert on_tp(rules.all_gather(stand_in(S(0)), MeshAxis.of(1, 1), dst=R)) == (S(1), 3)


def test_out():
    x, y = spmd.assert_type(torch.ones(2, 2), {TP: P}), torch.ones(2)
    assert rules.einsum("mn->m", x, linear_in=(0,), out=y) is y
    assert rules.all_reduce(x, TP, dst=R, out=x) is x
    assert (on_tp(x), on_tp(y)) == ((R, 2), (P, 1))


def test_output():
    x = torch.ones(2, 2)
    assert rules.output([x, None, 3], (stand_in(S(1)), stand_in(R), None)) is None
    rules.output(x, stand_in(S(1)))
    assert on_tp(x) == (S(1), 2)
    for out, typed, error in [
        (x, stand_in(R), SpmdTypeError),
        (x, stand_in(S(0)), SpmdTypeError),
        (torch.ones(2), stand_in(R), SpmdTypeError),
        ((x, x), (x,), SpmdTypeError),
        (3, stand_in(R), TypeError),
        (x, R, TypeError),
    ]:
        with pytest.raises(error):
            rules.output(out, typed)


def test_reading_a_hook():
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, factor=2, *rest):
            return x * factor

        @staticmethod
        def spmd_typecheck(*, x):
            return x

    x = spmd.assert_type(torch.ones(2), {TP: V})
    arguments = rules.bind_forward_args(Scale, (x,))
    assert arguments == {"x": x, "factor": 2, "rest": ()}
    returns, names = rules.hook_shape(Scale)
    assert (returns, list(names), rules.hook_kwargs(Scale, arguments)) == (True, ["x"], {"x": x})
    with pytest.raises(TypeError):
        rules.hook_kwargs(Scale, arguments, ["y"])
    assert on_tp(rules.run_typecheck(Scale, Scale.apply, (x, 3))) == (V, 1)
