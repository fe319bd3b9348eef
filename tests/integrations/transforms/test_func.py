import pytest
import torch
from torch import func

import spmd_types as spmd
from spmd_types import I, P, R, S, V
from spmd_types.testing import run
from tests.helpers import refused


def test_gradients_have_the_dual_type(sharded, typed, types):
    x, w = typed(2, 4, dp=S(0)), typed(4, 3, tp=S(1))
    grads, (value, aux) = func.grad_and_value(
        lambda p, x: ((x @ p["w"]).square().sum(), x * 2), (0, 1), has_aux=True
    )({"w": w}, x)
    found = [types(t) for t in (grads[0]["w"], grads[1], value, aux)]
    assert found == ["P S(1)", "S(0) P", "P P", "S(0) R"]
    assert types(w) == "R S(1)"
    assert not sharded.summary.unverified
    assert types(w - spmd.all_reduce(grads[0]["w"], "dp", dst=R)) == "R S(1)"
    with refused("SPMD104"):
        w - grads[0]["w"]


@pytest.mark.parametrize("kind", [R, V])
def test_the_loss_rule(local, typed, types, kind):
    assert types(func.grad(torch.sum)(typed(3, dp=I, tp=I))) == "I I"
    with refused("SPMD202"):
        func.grad(torch.sum)(typed(3, dp=I, tp=kind))


def test_the_body_is_checked(local, typed):
    x = typed(3, dp=V, tp=I)
    with refused("SPMD102"):
        func.grad(lambda w: (w * x).sum())(typed(3, dp=I, tp=I))


def test_second_derivatives(local, typed, types):
    x = typed(dp=I, tp=I)
    second = func.grad(func.grad(torch.sin))(x)
    assert types(second) == "I I"
    torch.testing.assert_close(second, -x.sin())
    assert types(func.hessian(lambda x: x.sin().sum())(typed(3, dp=I, tp=I))) == "I I"


def test_vjp_checks_its_cotangent(local, typed, types):
    out, pull_back = func.vjp(torch.sin, typed(3, dp=V))
    assert types(out) == "V R"
    cotangent = typed(3, dp=V, tp=P)
    assert types(pull_back(cotangent)[0]) == "V P"
    with refused("SPMD203"):
        pull_back(typed(3, dp=V))


def test_a_cotangent_that_is_handed_back_keeps_its_type(local, typed, types):
    x, cotangent = typed(3), typed(3, dp=V, tp=V)
    assert types(func.vjp(lambda x: x, x)[1](cotangent)[0]) == "P P"
    assert (types(x), types(cotangent)) == ("R R", "V V")


def test_jvp(sharded, typed, types):
    x, w = typed(2, 4, dp=S(0), tp=S(1)), typed(4, 3, tp=S(0))
    tangent = typed(4, 3, tp=S(0))
    out, derivative = func.jvp(lambda w: x @ w, (w,), (tangent,))
    assert types(out) == types(derivative) == "S(0) P"
    with spmd.no_typecheck():
        torch.testing.assert_close(derivative, x @ tangent)
    with refused("SPMD103"):
        func.jvp(lambda w: (x @ w).exp(), (w,), (tangent,))
    with refused("SPMD104"):
        func.jvp(lambda w: x @ w, (w,), (typed(4, 3, dp=P, tp=S(0)),))


@pytest.mark.parametrize("jacobian", [func.jacrev, func.jacfwd])
def test_jacobians(local, typed, types, jacobian):
    x = typed(3, dp=V, tp=V)
    found = jacobian(torch.sin)(x)
    assert types(found) == "V V"
    torch.testing.assert_close(found, x.cos().diag())
    share = typed(3, dp=P)
    with refused("SPMD103"):
        jacobian(lambda x: x * share.exp())(x)


def test_functional_call(sharded, typed, types):
    layer, x = torch.nn.Linear(4, 3), typed(2, 4, dp=S(0))
    weights = {"weight": typed(3, 4, tp=S(0)), "bias": typed(3, tp=S(0))}
    grads = func.grad(lambda w: func.functional_call(layer, w, x).square().sum())(weights)
    assert [types(grad) for grad in grads.values()] == ["P S(0)", "P S(0)"]
    with refused("SPMD303"):
        func.functional_call(layer, weights | {"bias": typed(3)}, x)


def test_each_example_has_a_gradient_of_its_own(sharded, typed, types):
    def loss(w, row):
        return (row @ w).square().sum()

    w, x = typed(4, 3, tp=I), typed(2, 4, dp=S(0), tp=I)
    grads = func.vmap(func.grad(loss), (None, 0))(w, x)
    assert types(grads) == "S(0) I"
    assert types(grads.clamp(-1, 1).sum(0)) == "P I"
    with refused("SPMD202", "`tp`"):
        func.vmap(func.grad(loss), (None, 0))(typed(4, 3), typed(2, 4, dp=S(0)))


def clipped_gradient(mesh):
    torch.manual_seed(0)
    w, batch = torch.randn(4, 3), torch.randn(6, 4)
    x = batch.chunk(2)[mesh.get_local_rank("dp")].clone()
    each = func.vmap(func.grad(lambda w, row: (row @ w).square().sum()), (None, 0))
    expected = each(w, batch).clamp(-1, 1).sum(0)
    with spmd.set_current_mesh(mesh), spmd.typecheck(local=False):
        spmd.assert_type(w, {"dp": R})
        spmd.assert_type(x, {"dp": S(0)})
        found = spmd.all_reduce(each(w, x).clamp(-1, 1).sum(0), "dp", dst=R)
    torch.testing.assert_close(found, expected)


def test_per_example_gradients_on_real_ranks():
    run(clipped_gradient, mesh={"dp": 2})


def test_functionalize(local, typed, types):
    assert types(func.functionalize(lambda x: x.clone().mul_(2))(typed(3, dp=V))) == "V R"
    with refused("SPMD103"):
        func.functionalize(torch.exp)(typed(3, dp=P))


def test_each_rank_has_its_own_jacobian(sharded, typed, types):
    x, w = typed(2, 3, dp=S(0), tp=I), typed(3, tp=I)
    found = func.jacrev(lambda w: x @ w)(w)
    assert types(found) == "V I"
    assert types(func.jacrev(torch.sin)(x)) == types(func.jacfwd(torch.sin)(x)) == "V I"
    assert any("Jacobian" in gap.reason for gap in sharded.summary.unverified)
    with spmd.no_typecheck():
        torch.testing.assert_close(found, x)


def test_batched_seeds(local, typed, types):
    x = typed(3, dp=V, grad=True)
    (grads,) = torch.autograd.grad(x.sin(), x, typed(2, 3, dp=V, tp=P), is_grads_batched=True)
    assert types(grads) == "V P"
    with refused("SPMD203"):
        torch.autograd.grad(x.sin(), x, typed(2, 3, dp=V), is_grads_batched=True)
    x = typed(3, dp=V, tp=I)
    for mode in ("reverse-mode", "forward-mode"):
        found = torch.autograd.functional.jacobian(torch.sin, x, vectorize=True, strategy=mode)
        assert types(found) == "V I"
