import pytest
import torch
from torch import vmap

import spmd_types as spmd
from spmd_types import I, P, R, S, V
from tests.helpers import refused


def test_the_body_is_checked(local, typed, types):
    x = typed(3, 4, tp=P)
    assert types(vmap(lambda row: row * 2)(x)) == "R P"
    with refused("SPMD103", "`row`"):
        vmap(lambda row: row.exp())(x)
    assert not local.summary.unverified


def test_pytrees_keywords_and_unmapped_arguments(local, typed, types):
    def body(pair, scale, *, shift):
        return {"sum": pair["a"] + pair["b"] * scale, "rest": (pair["b"] + shift, shift)}

    pair = {"a": typed(3, 4, dp=V), "b": typed(4, 3)}
    dims = {"in_dims": ({"a": 0, "b": -1}, None), "out_dims": {"sum": 1, "rest": (0, None)}}
    out = vmap(body, **dims)(pair, 2.0, shift=typed(4, tp=V))
    assert [types(x) for x in (out["sum"], *out["rest"])] == ["V R", "R V", "R V"]
    torch.testing.assert_close(out["sum"], pair["a"].T + pair["b"] * 2)


@pytest.mark.parametrize("chunk_size", [None, 1, 2])
@pytest.mark.parametrize("in_dim", [0, 1, 2, -1])
@pytest.mark.parametrize("out_dim", [0, 1, -1])
def test_specs_follow_dims(sharded, typed, types, in_dim, out_dim, chunk_size):
    x = typed(2, 3, 4, dp=S(0), tp=S(2))
    out = vmap(torch.sin, in_dim, out_dim, chunk_size=chunk_size)(x)
    assert types(out) == types(x.movedim(in_dim, out_dim))
    assert not sharded.summary.unverified


def test_nesting(sharded, typed, types):
    x = typed(2, 3, 4, dp=S(0), tp=S(1))
    assert types(vmap(vmap(lambda row: row.softmax(0)), out_dims=2)(x)) == "S(2) S(0)"
    assert types(vmap(lambda rows: rows.sum(0))(x)) == "S(0) P"
    with refused("SPMD302"):
        vmap(lambda rows: rows.softmax(0))(x)


def test_inputs_must_split_their_items_alike(sharded, typed, types):
    x = typed(2, 2, dp=S(0))
    assert types(vmap(torch.add, (0, 1))(x, typed(2, 2, dp=S(1)))) == "S(0) R"
    with refused("SPMD303"):
        vmap(torch.add)(x, typed(2, 2))
    with refused("SPMD303"):
        vmap(torch.add)(x, typed(2, 2, dp=S(1)))


def test_an_axis_cannot_shard_both_the_items_and_a_weight(sharded, typed, types):
    x, w = typed(2, 4, dp=S(0)), typed(4, 3, dp=S(1))
    out = vmap(lambda row: row @ spmd.all_gather(w * 2, "dp", src=S(1), dst=R))(x)
    assert types(out) == "S(0) R"
    with refused("SPMD303", "maps over"):
        vmap(lambda row: row @ (w * 2))(x)


def test_collectives_in_the_body(sharded, typed, types):
    x, w = typed(2, 4, dp=S(0), tp=S(1)), typed(4, 3, tp=S(0))
    out = vmap(lambda row: spmd.all_reduce(row @ w, "tp", dst=R).relu())(x)
    assert types(out) == "S(0) R"


def test_gradients_are_seen_through_the_batch(local, typed, types):
    x, w = typed(3, 4, tp=V), typed(3, 4, tp=I, grad=True)
    assert types(vmap(torch.mul)(x, w.detach())) == "R V"
    with refused("SPMD102"):
        vmap(torch.mul)(x, w)
    out = vmap(lambda x, w: x * spmd.convert(w, "tp", src=I, dst=R))(x, w)
    assert types(out) == "R V"


def test_writes_reach_the_input_and_its_aliases(local, typed, types):
    def set_first(row, value):
        row[0] = value
        return row * 1

    x = typed(3, 4)
    assert types(vmap(set_first)(x, typed(3, dp=V))) == "V R"
    assert types(x) == "V R"
    weight = torch.nn.Parameter(typed(3, 4))
    with torch.no_grad():
        vmap(torch.Tensor.add_)(weight, typed(3, 4))
        with refused("SPMD107"):
            vmap(torch.Tensor.add_)(weight, typed(3, 4, dp=V))


def test_pytorch_refuses_bad_dims_itself(local, typed):
    with pytest.raises(ValueError, match=r"vmap\(sin"):
        vmap(torch.sin, in_dims=2)(typed(3))
    with pytest.raises(ValueError, match="out_dims"):
        vmap(torch.sin, out_dims=(0, 0))(typed(3))
    with pytest.raises(IndexError):
        vmap(torch.sin, out_dims=4)(typed(3))


def function(declare=spmd.register_local_autograd_function, reduce=False):
    class Exp(torch.autograd.Function):
        generate_vmap_rule = True

        @staticmethod
        def forward(x):
            return x.exp()

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(output)

        @staticmethod
        def backward(ctx, grad):
            grad = grad * ctx.saved_tensors[0]
            return spmd.all_reduce(grad, "tp", src=P, dst=R) if reduce else grad

    return declare(Exp).apply


def under_vmap(apply, x):
    return torch.autograd.grad(loss(vmap(apply)(x)), x)[0]


def under_grad(apply, x):
    return torch.func.grad(lambda x: loss(apply(x)))(x)


def under_both(apply, x):
    return torch.func.grad(lambda x: loss(vmap(vmap(apply))(x)))(x)


def loss(y):
    return spmd.convert(y.sum(), "tp", src=R, dst=P)


@pytest.mark.parametrize("gradient", [under_vmap, under_grad, under_both])
def test_functions_are_checked_in_forward_and_backward(local, typed, types, gradient):
    x = typed(3, 4, dp=I, grad=True)
    grad = gradient(function(), x)
    assert types(grad) == "I P"
    assert not local.summary.unverified
    with spmd.no_typecheck():
        torch.testing.assert_close(grad, x.exp())
    with refused("SPMD204", "Exp.backward"):
        gradient(function(reduce=True), x)
    with refused("SPMD401", "`Exp`"):
        gradient(function(declare=lambda cls: cls), x)
    with refused("SPMD103"):
        gradient(function(), typed(3, 4, tp=P, grad=True))


def test_specs_pass_through_functions(sharded, typed, types):
    assert types(vmap(function(), out_dims=1)(typed(3, 4, dp=S(0), tp=S(1)))) == "S(1) S(0)"
    assert not sharded.summary.unverified


def test_a_paused_vmap_is_not_checked(local, typed):
    x = typed(3, 4, tp=P)
    with spmd.no_typecheck():
        torch.testing.assert_close(vmap(function())(x), x.exp())


def test_a_collective_cannot_cross_the_items(sharded, typed):
    with refused("SPMD302", "unrelated items"):
        vmap(lambda row: spmd.all_reduce(row, "dp", src=V, dst=R))(typed(2, 3, dp=S(0)))


def test_a_constant_result_is_sharded_as_the_items_are(sharded, typed, types):
    assert types(vmap(lambda row: torch.ones(3))(typed(2, dp=S(0)))) == "S(0) R"


def test_a_function_with_its_own_vmap_rule(local, typed, types):
    @spmd.register_local_autograd_function
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(x):
            return x * 2

        @staticmethod
        def setup_context(ctx, inputs, output):
            pass

        @staticmethod
        def vmap(info, in_dims, x):
            return x * 2, in_dims[0]

    assert types(vmap(Double.apply)(typed(2, 3, dp=V))) == "V R"
    assert [gap.reason for gap in local.summary.unverified] == ["`Double.vmap` is not checked"]


def test_a_function_with_a_typing_hook(local, typed, types):
    class Share(torch.autograd.Function):
        generate_vmap_rule = True

        @staticmethod
        def forward(x):
            return x * 1

        @staticmethod
        def setup_context(ctx, inputs, output):
            pass

        @staticmethod
        def spmd_typecheck(out, *, x):
            spmd.assert_type(x, {"dp": V, "tp": R})
            spmd.assert_type(out, {"dp": P, "tp": R})

    assert types(vmap(Share.apply)(typed(2, 3, dp=V))) == "P R"
    with refused("SPMD001"):
        vmap(Share.apply)(typed(2, 3))
