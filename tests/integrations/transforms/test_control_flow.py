import pytest
import torch
from torch._higher_order_ops import associative_scan, scan, while_loop
from torch._higher_order_ops import map as map_items
from torch.distributed import _functional_collectives as functional
from torch.utils.checkpoint import checkpoint

import spmd_types as spmd
from spmd_types import I, P, R, S, V
from spmd_types.testing import run
from tests.helpers import refused


def reduce(x, axis="tp"):
    return spmd.all_reduce(x, axis, dst=R)


@pytest.mark.parametrize("taken", [True, False])
def test_both_branches_are_checked(local, typed, types, taken):
    pred, x, captured = torch.tensor(taken), typed(3, tp=P), typed(3, dp=V)
    assert types(torch.cond(pred, lambda x: x * 2, lambda x: x * captured, (x,))) == "V P"
    with refused("SPMD103"):
        torch.cond(pred, lambda x: x * 2, lambda x: x.exp(), (x,))
    with refused("SPMD104", "needs one type"):
        torch.cond(pred, lambda x: x * 2, reduce, (x,))
    assert not local.summary.unverified


def test_the_branch_not_taken_does_not_run(local, typed, types):
    x, index = typed(3), torch.tensor([7])
    out = torch.cond(torch.tensor(True), lambda: x[:1] * 2, lambda: x[index])
    assert types(out) == "R R"
    assert not local.summary.unverified


def test_a_varying_predicate_makes_the_result_vary(local, typed, types):
    pred = typed(dp=V) > 0
    assert types(torch.cond(pred, torch.sin, torch.cos, (typed(3),))) == "V R"
    with refused("SPMD102"):
        torch.cond(pred, torch.sin, torch.cos, (typed(3, dp=I, grad=True),))
    with refused("SPMD105"):
        torch.cond(pred, torch.neg, torch.neg, (typed(3, dp=P),))


def test_cond_with_pytrees_and_specs(sharded, typed, types):
    pred, tree = torch.tensor(True), {"a": typed(2, 2, dp=S(0)), "b": typed(2, tp=P)}
    out = torch.cond(
        pred,
        lambda t: {"a": t["a"] + 1, "b": (t["b"] * 2,)},
        lambda t: {"a": t["a"] - 1, "b": (torch.zeros(2),)},
        (tree,),
    )
    assert (types(out["a"]), types(out["b"][0])) == ("S(0) R", "R P")
    with refused("SPMD303"):
        torch.cond(pred, lambda a: a + 1, lambda a: a.T.contiguous(), (tree["a"],))


def nested(x):
    return map_items(reduce, x)


@pytest.mark.parametrize("kind", ["own", "functional", "nested"])
def test_a_collective_needs_a_predicate_that_its_ranks_share(mesh, local, typed, types, kind):
    group = mesh.get_group("tp")
    raw = lambda x: functional.all_reduce(x, "sum", group) * 1  # noqa: E731
    branch, x = {"own": reduce, "functional": raw, "nested": nested}[kind], typed(2, 3, tp=V)
    assert types(torch.cond(typed(dp=V) > 0, branch, torch.zeros_like, (x,))) == "V V"
    assert not local.summary.unverified
    with refused("SPMD504", "predicate is V on `tp`"):
        torch.cond(typed(tp=V) > 0, branch, torch.zeros_like, (x,))


def test_a_collective_in_backward_counts(local, typed, types):
    def use(w):
        return spmd.convert(w, "tp", src=I, dst=R) * 2

    pred = typed(tp=V) > 0
    assert types(torch.cond(pred, use, use, (typed(3, tp=I),))) == "R V"
    with refused("SPMD504", "backward of `convert`"):
        torch.cond(pred, use, use, (typed(3, tp=I, grad=True),))


def test_a_write_under_a_varying_predicate(local, typed):
    weight = torch.nn.Parameter(typed(3))
    with torch.no_grad(), refused("SPMD107"):
        torch.cond(typed(dp=V) > 0, lambda: weight.add_(1) * 2, lambda: weight * 2)


def test_while_loop_reaches_a_fixed_point(local, typed, types):
    def shift(i, a, b, c):
        return i + 1, b * 1, c * 1, c * 1

    start = (torch.tensor(0), typed(3), typed(3), typed(3, dp=V))
    out = while_loop(lambda i, *_: i < 1, shift, start)
    assert [types(x) for x in out] == ["R R", "V R", "V R", "V R"]
    share, start = typed(3, tp=P), (torch.tensor(0), torch.zeros(3))
    assert types(while_loop(lambda i, a: i < 1, lambda i, a: (i + 1, a + share), start)[1]) == "R P"
    with refused("SPMD103"):
        while_loop(lambda i, a: i < 1, lambda i, a: (i + 1, a.exp() * share), start)


def test_a_predicate_that_only_comes_to_vary(local, typed, types):
    x, start = typed(3, tp=V), (torch.zeros(()),)
    assert types(while_loop(lambda t: t < 2, lambda t: (t + x.abs().sum(),), start)[0]) == "R V"
    out = while_loop(lambda t: t < 2, lambda t: (t + reduce(x.abs().sum()),), start)
    assert types(out[0]) == "R R"
    with refused("SPMD504"):
        while_loop(lambda t: t < 2, lambda t: (t + reduce(x).sum() + x.sum(),), start)


def test_map_with_pytrees_and_specs(sharded, typed, types):
    xs, w = {"x": typed(2, 4, dp=S(0)), "y": [typed(2, dp=S(0))]}, typed(4, 3, tp=S(1))
    out = map_items(lambda item, w: {"h": item["x"] @ w, "y": item["y"][0].exp()}, xs, w)
    assert (types(out["h"]), types(out["y"])) == ("S(0) S(1)", "S(0) R")
    with refused("SPMD302"):
        map_items(lambda row: (row @ w).softmax(0), xs["x"])
    with refused("SPMD303"):
        map_items(lambda pair: pair[0] + pair[1], (xs["x"], typed(2, 4)))
    assert not sharded.summary.unverified


def test_scan_with_specs(sharded, typed, types):
    def add(total, item):
        return {"sum": total["sum"] + item}, item.sum()

    x = typed(2, 3, dp=S(0))
    total, sums = scan(add, {"sum": torch.zeros(2)}, x, dim=1, reverse=True)
    assert (types(total["sum"]), types(sums)) == ("S(0) R", "P R")
    with refused("SPMD302", "start again"):
        scan(add, {"sum": torch.zeros(3)}, x)
    assert not sharded.summary.unverified


def test_scan_checks_later_iterations(local, typed, types):
    x, zeros = typed(3, 2, tp=P), torch.zeros(2)
    total, before = scan(lambda total, item: (total + item, total * 2), zeros, x)
    assert (types(total), types(before)) == ("R P", "R P")
    with refused("SPMD103"):
        scan(lambda total, item: (total + item, total.exp()), zeros, x)


def test_associative_scan(sharded, typed, types):
    x = typed(5, 2, dp=S(1), tp=P)
    out = associative_scan(torch.add, x, 0, combine_mode="generic")
    assert types(out) == "S(1) P"
    with spmd.no_typecheck():
        torch.testing.assert_close(out, x.cumsum(0))
    with refused("SPMD103"):
        associative_scan(torch.mul, x, 0, combine_mode="generic")
    with refused("SPMD302"):
        associative_scan(torch.add, x, 1, combine_mode="generic")


def test_associative_scan_as_one_op(sharded, typed, types):
    """The pointwise mode needs a GPU, but the op behind it does not."""
    op, x = torch.ops.higher_order.associative_scan, typed(5, 2, dp=S(1), tp=P)
    with torch.no_grad():
        assert types(op(lambda a, b: [a + b], [x], ())[0]) == "S(1) P"
        with refused("SPMD103"):
            op(lambda a, b: [a * b], [x], ())


def with_cond(x, w):
    return torch.cond(w.sum() > 0, lambda: (x @ w).sin(), lambda: (x @ w).cos())


def with_map(x, w):
    return map_items(lambda row: torch.cond(row.sum() > 0, torch.sin, torch.cos, (row @ w,)), x)


def with_scan(x, w):
    return scan(lambda h, row: ((h @ w + row).tanh(), h * 2), x[0] * 1, x)[1]


def with_while_loop(x, w):
    start = (torch.tensor(0), x @ w)
    return while_loop(lambda i, h: i < 2, lambda i, h: (i + 1, (h @ w).tanh()), start)[1]


@pytest.mark.parametrize("model", [with_cond, with_map, with_scan, with_while_loop])
def test_gradients_reach_captured_tensors(mesh, typed, types, model):
    x, w = typed(2, 3, dp=V, tp=I), typed(3, 3, tp=I, grad=True)
    (expected,) = torch.autograd.grad(model(x, w).sum(), w)
    with spmd.typecheck(on_error="raise") as findings:
        spmd.reinterpret(model(x, w).sum(), "dp", src=V, dst=P).backward()
        assert types(w.grad) == "P I"
        with refused("SPMD201"):
            torch.optim.SGD([w]).step()
    assert torch.equal(w.grad, expected)
    assert not findings.summary.unverified


@pytest.mark.parametrize("faulty", [False, True])
def test_the_backward_of_a_function_in_a_body(local, typed, types, faulty):
    @spmd.register_local_autograd_function
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            return reduce(grad * 2) if faulty else grad * 2

    x = typed(2, 3, grad=True)
    if faulty:
        with refused("SPMD204"):
            map_items(lambda row: Double.apply(row), x)
    else:
        assert types(map_items(lambda row: Double.apply(row), x)) == "R R"
        assert not local.summary.unverified


def test_results_and_generators_are_as_with_checking_off(mesh, typed):
    x = typed(3, 4, dp=V)

    def draw():
        torch.manual_seed(0)
        return map_items(lambda row: row + torch.rand_like(row), x), torch.get_rng_state()

    expected = draw()
    with spmd.typecheck():
        found = draw()
    assert all(map(torch.equal, found, expected))


@pytest.mark.parametrize(
    "branch", [lambda x: x.add_(1) * 2, lambda x: x.view(3), lambda x: x.sum() if x[0] > 0 else x]
)
def test_pytorchs_refusals_come_through(mesh, typed, branch):
    x = typed(3, grad=True) * 1

    def refusal():
        with pytest.raises(RuntimeError) as caught:
            torch.cond(torch.tensor(True), branch, torch.sin, (x,))
        return type(caught.value), str(caught.value).partition("\n")[0]

    expected, before = refusal(), x.detach().clone()
    with spmd.typecheck():
        spmd.assert_type(x, {"dp": R, "tp": R})
        assert refusal() == expected
    assert torch.equal(x, before)


def test_a_paused_op_runs_unchecked(local, typed):
    x = typed(3, tp=P, grad=True)
    with spmd.no_typecheck():
        torch.cond(torch.tensor(True), lambda: x.exp(), lambda: x.sin()).sum().backward()
        torch.testing.assert_close(x.grad, x.exp())


def test_errors_can_be_collected(mesh, typed):
    x = typed(2, 3, tp=P)
    with spmd.typecheck(on_error="collect") as findings:
        out = map_items(lambda row: row.exp(), x)
    assert [error.code for error in findings.errors] == ["SPMD103"]
    torch.testing.assert_close(out, x.exp())


@pytest.mark.parametrize("reentrant", [False, True])
def test_under_activation_checkpointing(mesh, typed, types, reentrant):
    x, w = typed(2, 3, dp=V, tp=I), typed(3, 3, tp=I, grad=True)
    (expected,) = torch.autograd.grad(with_cond(x, w).sum(), w)
    with spmd.typecheck():
        out = checkpoint(with_cond, x, w, use_reentrant=reentrant)
        spmd.reinterpret(out.sum(), "dp", src=V, dst=P).backward()
        assert types(w.grad) == "P I"
    assert torch.equal(w.grad, expected)


def test_cond_and_vmap_inside_each_other(local, typed, types):
    def either(row):
        return torch.cond(row.sum() > 0, torch.sin, torch.cos, (row,))

    x, pred = typed(2, 3, dp=V), torch.tensor(True)
    assert types(torch.vmap(either)(x)) == "V R"
    assert types(torch.cond(pred, lambda: torch.vmap(torch.sin)(x), lambda: x * 2)) == "V R"
    assert not local.summary.unverified
    share = typed(2, 3, tp=P)
    with refused("SPMD103"):
        torch.cond(pred, lambda: share * 2, lambda: torch.vmap(torch.sin)(share))


def test_an_exported_graph(mesh, typed, types):
    class Model(torch.nn.Module):
        def forward(self, pred, x):
            return torch.cond(pred, lambda: x * 2, lambda: x.exp())

    pred = torch.tensor(True)
    model = torch.export.export(Model(), (pred, torch.ones(3))).module()
    with spmd.typecheck():
        spmd.assert_type(pred, {"dp": R, "tp": R})
        assert types(model(pred, typed(3, dp=V))) == "V R"
        with refused("SPMD103"):
            model(pred, typed(3, dp=P))


def branch_with_a_collective(mesh):
    x = torch.full((3,), float(mesh.get_rank() + 1))
    with spmd.set_current_mesh(mesh), spmd.typecheck():
        spmd.assert_type(x, {"tp": V})
        agreed = torch.cond(reduce(x.sum()) > 0, lambda: reduce(x) * 1, lambda: reduce(x) * 2)
        assert agreed.tolist() == [3.0] * 3
        with pytest.raises(spmd.SpmdTypeError, match="SPMD504"):
            torch.cond(x[0] > 1, lambda: reduce(x) * 1, lambda: x * 1)


def test_real_ranks_are_refused_before_they_hang():
    run(branch_with_a_collective, mesh={"tp": 2})


def test_autocast_keeps_nothing_from_a_rehearsal(local, typed):
    x, w = typed(2, 3), typed(3, 3, grad=True)
    with torch.autocast("cpu"):
        inside = torch.cond(torch.tensor(True), lambda: x @ w, lambda: x @ w * 2)
        after = x @ w
    assert type(after) is torch.Tensor
    assert torch.equal(inside, after)


def test_a_refused_write_leaves_the_graph_alone(local, typed):
    h = typed(3, grad=True) * 1
    node = h.grad_fn
    with pytest.raises(RuntimeError) as caught:
        torch.cond(torch.tensor(True), lambda: h.mul_(2) * 2, lambda: h * 2)
    assert type(caught.value).__module__ == "torch._dynamo.exc"
    assert h.grad_fn is node
