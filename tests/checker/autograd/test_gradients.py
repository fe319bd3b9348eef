import pytest
import torch
import torch.distributed as dist

import spmd_types as spmd
from spmd_types import I, P, R, S, V
from tests.checker.helpers import on_tp, parameter, total, typed
from tests.helpers import refused

STARTS = {
    "method": lambda loss, x, seed=None: loss.backward(seed),
    "function": lambda loss, x, seed=None: torch.autograd.backward([loss], [seed]),
    "inputs": lambda loss, x, seed=None: loss.backward(seed, inputs=[x]),
    "grad": lambda loss, x, seed=None: torch.autograd.grad(loss, x, seed),
}


def test_gradients_have_the_dual_type(checking_globally):
    r, i, s, p = parameter(R), parameter(I), parameter(S(0)), parameter(P)
    loss = (r * spmd.convert(i, "tp", src=I, dst=R)).sum() * p.sum() + (s * s).sum()
    found = torch.autograd.grad(loss, [r, i, s, p], retain_graph=True)
    loss.backward()
    assert [on_tp(g) for g in found] == [on_tp(x.grad) for x in (r, i, s, p)] == [P, I, S(0), R]


def test_one_gradient_object_serves_inputs_of_two_types(checking):
    r, v, seed = parameter(R), parameter(V), typed(V)
    assert [on_tp(g) for g in torch.autograd.grad(r + v, [r, v], seed)] == [P, V]
    assert on_tp(seed) is V


@pytest.mark.parametrize("start", STARTS.values(), ids=STARTS)
@pytest.mark.parametrize("kind", [R, I, V, P])
def test_the_loss_rule(checking, start, kind):
    x = parameter(kind)
    if kind in (I, P):
        start(x.sum(), x)
        assert not checking.summary.unverified[1:]
    else:
        with refused(202):
            start(x.sum(), x)
        assert x.grad is None


@pytest.mark.parametrize("start", STARTS.values(), ids=STARTS)
@pytest.mark.parametrize(
    ("kind", "fitting"), [(R, (P, V)), (I, (R, I)), (P, (R, I)), (V, (V, R, I))]
)
def test_a_seed_must_fit(checking, start, kind, fitting):
    x = parameter(kind)
    start(x * 2, x, torch.zeros(4, 4))
    for seed in (R, I, V, P):
        if seed in fitting:
            start(x * 2, x, typed(seed))
        else:
            with refused(203):
                start(x * 2, x, typed(seed))


def test_an_untyped_loss(tp):
    loss = torch.ones(1, requires_grad=True).sum()
    with spmd.typecheck(), refused(101):
        loss.backward()
    with spmd.typecheck("permissive", on_error="raise") as findings:
        loss.backward()
    assert "unknown type" in str(findings.summary)


def test_a_loss_may_be_reduced_for_logging(checking, tp):
    w = parameter(R)
    loss = total(w * typed(V))
    dist.all_reduce(loss.detach(), group=tp)
    loss.backward()
    assert on_tp(w.grad) is P


def test_accumulation(checking, tp):
    w = parameter(R)

    def backward():
        total(w * typed(V)).backward()

    backward()
    backward()
    dist.all_reduce(w.grad, group=tp)
    assert on_tp(w.grad) is R
    backward()
    for use in (lambda: dist.all_reduce(w.grad, group=tp), lambda: w.grad * 3):
        with refused(206):
            use()
    dist.all_reduce(w.grad, dist.ReduceOp.AVG, group=tp)
    backward()
    dist.all_reduce(w.grad.div_(2), group=tp)
    w.grad.zero_()
    backward()
    dist.all_reduce(w.grad, group=tp)
    assert on_tp(w.grad) is R


@pytest.mark.parametrize("silence", [spmd.no_typecheck, lambda: spmd.typecheck(backward=False)])
def test_an_unchecked_backward_leaves_gradients_unknown(checking, silence):
    w = parameter(R)
    total(w * typed(V)).backward()
    loss = (w * 2).sum()
    with silence():
        loss.backward()
    assert spmd.get_local_type(w.grad) == {}
    torch.optim.SGD([w]).step()
    assert on_tp(w) is R
    assert "out of sight" in str(checking.summary)


def test_retained_and_second_gradients(checking):
    w, x = parameter(R), typed(V)
    h = w * 2
    h.retain_grad()
    (first,) = torch.autograd.grad(total((h * x).square()), w, create_graph=True)
    spmd.all_reduce(first, "tp", dst=I).square().sum().backward()
    assert (on_tp(first), on_tp(h.grad), on_tp(w.grad)) == (P, P, P)


def test_a_hook_on_a_leaf_may_reduce_even_if_it_was_registered_earlier(tp):
    w, seen = parameter(R), []

    def reduce(grad):
        seen.append(on_tp(grad))
        return spmd.all_reduce(grad, "tp", dst=R)

    w.register_hook(reduce)
    w.register_hook(lambda grad: seen.append(on_tp(grad)))
    w.register_post_accumulate_grad_hook(lambda w: seen.append(on_tp(w.grad)))
    with spmd.typecheck():
        for _ in range(2):
            total(w * typed(V)).backward()
        torch.optim.SGD([w]).step()
    assert seen == [P, R, R] * 2
    assert next(iter(w._backward_hooks.values())) is reduce


def test_a_hook_on_an_activation_may_not(checking, tp):
    for hook in (lambda g: spmd.all_reduce(g, "tp", dst=R), lambda g: dist.all_reduce(g, group=tp)):
        h = parameter(R) * 2
        h.register_hook(lambda g: g * 2)
        h.register_hook(hook)
        with refused(205):
            total(h * typed(V)).backward()


def test_module_hooks(tp):
    seen, layer = [], torch.nn.Linear(4, 4, bias=False)
    spmd.annotate(layer, {"weight": V})

    def look(module, grad_input, grad_output):
        seen.append((on_tp(grad_input[0]), on_tp(grad_output[0])))

    def step():
        total(layer(typed(R, grad=True))).backward()

    layer.register_full_backward_hook(look)
    with spmd.typecheck(), refused(403):
        step()
    with spmd.typecheck("permissive"):
        step()
    spmd.register_local_backward_hook(look)
    with spmd.typecheck():
        step()
        assert seen == [(P, V)] * 2
        summing = lambda _, grads, __: (spmd.all_reduce(grads[0], "tp", dst=R),)  # noqa: E731
        layer.register_full_backward_hook(spmd.register_local_backward_hook(summing))
        with refused(205):
            step()


def test_gradients_that_are_views_of_one_bucket(checking, tp):
    weights, flat = [parameter(R, 4), parameter(R, 4)], torch.zeros(8)
    for weight, view in zip(weights, flat.chunk(2), strict=True):
        weight.grad = view
    optimizer = torch.optim.SGD(weights)
    for _ in range(2):
        flat.zero_()
        total(weights[0] * weights[1] * typed(V, 4)).backward()
        with refused(201):
            optimizer.step()
        dist.all_reduce(flat, group=tp)
        optimizer.step()
        assert [on_tp(weight.grad) for weight in weights] == [R, R]


def test_reducing_a_cleared_gradient_leaves_it_clear(checking, tp):
    w = parameter(R)
    total(w * typed(V)).backward()
    dist.all_reduce(w.grad.zero_(), group=tp)
    total(w * typed(V)).backward()
    dist.all_reduce(w.grad, group=tp)
    assert on_tp(w.grad) is R
