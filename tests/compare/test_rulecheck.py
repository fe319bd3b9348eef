"""`rulecheck` passes right declarations and finds wrong ones."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional

import spmd_types as spmd
from spmd_types import I, P, R, S, SpmdType, SpmdTypeError, V, rules
from spmd_types import PartitionSpec as Spec
from spmd_types.rulecheck import RuleCheckError, rulecheck
from spmd_types.testing import fake_mesh

GENERATOR = torch.Generator().manual_seed(0)
X, W = torch.randn(4, 6, generator=GENERATOR), torch.randn(6, 3, generator=GENERATOR)


def function(forward, hook):
    methods = {"forward": staticmethod(forward), "spmd_typecheck": staticmethod(hook)}
    return type("Custom", (torch.autograd.Function,), methods)


def unary(kernel, equation, **options):
    return function(lambda ctx, x: kernel(x), lambda *, x: rules.einsum(equation, x, **options))


Product = function(
    lambda ctx, x, w: x @ w, lambda *, x, w: rules.einsum("mk,kn->mn", x, w, linear_in=(0, 1))
)


def pairs(placements):
    return [(placement["x"]["shard"], placement["w"]["shard"]) for placement in placements]


def test_every_candidate_is_tried():
    report = rulecheck(Product, (X, W))
    assert pairs(report.checked) == [(R, R), (S(0), R), (S(1), S(0)), (P, R), (R, P), (I, I)]
    assert pairs(placement for placement, _ in report.rejected) == [(S(1), R), (R, S(0)), (P, P)]
    assert all(rejection.reason for rejection in report.rejected)


def test_axes_combine():
    report = rulecheck(unary(torch.sin, "...->..."), (X,), mesh={"dp": 2, "tp": 2})
    assert {"x": {"dp": S(0), "tp": S(0)}} in report.checked
    assert {"x": {"dp": S(1), "tp": S(1)}} in [placement for placement, _ in report.rejected]
    assert len(report.checked) + len(report.rejected) == 5 * 5


def test_one_placement():
    mesh, whole = {"dp": 2, "tp": 2}, {"dp": R, "tp": R}
    nested = SpmdType({}, Spec(("tp", "dp"), None))
    assert rulecheck(Product, (X, W), {"x": nested, "w": whole}, mesh=mesh) is None
    with pytest.raises(SpmdTypeError):
        rulecheck(Product, (X, W), {"x": {"dp": R, "tp": S(1)}, "w": whole}, mesh=mesh)


def unsaid(result, x):
    rules.ignore(x)
    spmd.assert_type(result, V)


def replicated(result, x):
    rules.ignore(x)
    spmd.assert_type(result, R)


@pytest.mark.parametrize(
    ("wrong", "text"),
    [
        (unary(lambda x: x.softmax(1), "mn->mn"), "differs"),
        (unary(lambda x: x.amax(1), "mn->m"), "differs"),
        (unary(torch.relu, "mn->mn", linear_in=(0,)), "differs"),
        (unary(torch.t, "mn->mn"), "shape"),
        (unary(torch.sin, "m->m"), "rejects all"),
        (function(lambda ctx, x: x + 1, unsaid), "no sharded dim"),
        (function(lambda ctx, x: x.sum(), replicated), "different values"),
    ],
)
def test_wrong_declarations_are_found(wrong, text):
    with pytest.raises(RuleCheckError, match=text) as error:
        rulecheck(wrong, (X,))
    assert isinstance(error.value, AssertionError)


@pytest.mark.parametrize(
    ("x", "placement"),
    [(X, {}), (X, {"x": {}}), (X, {"x": {"tp": R, "dp": R}}), (W, {"x": {"tp": S(1)}})],
)
def test_placements_that_cannot_be_built(x, placement):
    with pytest.raises(RuleCheckError):
        rulecheck(unary(torch.neg, "...->..."), (x,), placement, mesh={"tp": 2})


def test_bad_calls():
    negate = unary(torch.neg, "...->...", linear_in=(0,))
    with pytest.raises(RuleCheckError):
        rulecheck(negate, (X.long(),), {"x": {"tp": P}}, mesh={"tp": 2})
    with pytest.raises(TypeError):
        rulecheck(negate, (X,), {"x": {"shard": R}})
    with pytest.raises(TypeError):
        rulecheck(negate, ([X],))
    with pytest.raises(TypeError):
        rulecheck(Product, ("dp", "tp"))
    with pytest.raises(RuleCheckError):
        rulecheck(Product, (X, "tp"))
    with fake_mesh(tp=2), pytest.raises(RuleCheckError):
        rulecheck(negate, (X,), local_tensor_mode=True)


def raw_sum(ctx, x, group):
    x = x.clone()
    dist.all_reduce(x, group=group)
    return x


def functional_sum(ctx, x, group):
    return functional.all_reduce(x, "sum", group)


def own_rows(ctx, x, group):
    rows = x.shape[0] // dist.get_world_size(group)
    return x.narrow(0, dist.get_rank(group) * rows, rows).clone()


@pytest.mark.parametrize(
    ("forward", "op", "src", "dst"),
    [
        (raw_sum, rules.all_reduce, P, I),
        (functional_sum, rules.all_reduce, P, R),
        (own_rows, rules.convert, R, S(0)),
    ],
)
def test_kernels_that_communicate(forward, op, src, dst):
    custom = function(forward, lambda *, x, group: op(x, group, src=src, dst=dst))
    assert {"x": {"tp": src}} in rulecheck(custom, (X, "tp"), local_tensor_mode=True).checked
    assert not dist.is_initialized()


def test_a_missing_collective_is_found():
    custom = spmd.typed_collective("group", src=P, dst=I)(function(lambda ctx, x, group: +x, None))
    with pytest.raises(RuleCheckError, match="different values"):
        rulecheck(custom, (X, "tp"), mesh={"dp": 2, "tp": 2}, local_tensor_mode=True)
