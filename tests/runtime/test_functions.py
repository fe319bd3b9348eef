"""The ways to give an autograd Function a type."""

import pytest
import torch
from torch.autograd import Function
from torch.utils.checkpoint import checkpoint

import spmd_types as spmd
from spmd_types import I, MeshAxis, P, R, S, SpmdTypeError, V, rules

TP = MeshAxis.of(2, 1)


def typed(typ, *shape):
    with spmd.no_typecheck():
        return spmd.assert_type(torch.ones(shape or (2, 2)), {TP: typ})


def on_tp(x):
    shard = spmd.types.partition_spec_get_shard(spmd.get_partition_spec(x), TP)
    return shard or spmd.maybe_get_axis_local_type(x, TP)


def function(forward=lambda ctx, x, w, scale=2: x @ w * scale, **hooks):
    methods = {name: staticmethod(f) for name, f in {"forward": forward, **hooks}.items()}
    return type("Custom", (Function,), methods)


def product(*, x, w):
    return rules.einsum("mk,kn->mn", x, w)


def stamping(result, x, w, scale):
    assert scale == 2
    rules.einsum("mk,kn->mn", x, w, out=result)


def asserting(result, *, x, w, absent=None):
    spmd.assert_type(x, {TP: V})
    rules.ignore(w, "not a tensor")
    spmd.assert_type(result, {TP: P})
    return "ignored"


@pytest.mark.parametrize("hook", [product, stamping, asserting])
def test_a_hook_types_the_result(hook):
    class Child(function(spmd_typecheck=hook)):
        pass

    x, w, apply = typed(S(1)), typed(S(0)), Child.apply
    assert not spmd.has_local_type(apply(x, w))
    with spmd.typecheck(local=False):
        assert on_tp(Child.apply(x, w)) is P


def test_an_alias_of_apply_is_checked_too():
    apply = function(spmd_typecheck=product).apply
    with spmd.typecheck(local=False):
        assert on_tp(apply(typed(S(1)), typed(S(0)))) is P


@pytest.mark.parametrize(
    ("hook", "error"),
    [
        (lambda *, x: x, SpmdTypeError),
        (lambda *, x, w: rules.ignore(x, w), SpmdTypeError),
        (lambda result, x, w: rules.ignore(x, w), SpmdTypeError),
        (lambda result, x, w: spmd.assert_type_like(result, x), SpmdTypeError),
        (lambda *, x, w: (product(x=x, w=w),) * 2, (SpmdTypeError, TypeError)),
        (lambda *, x, bias: x, TypeError),
        ("not callable", TypeError),
    ],
)
def test_an_incomplete_hook(hook, error):
    with spmd.typecheck(), pytest.raises(error):
        function(spmd_typecheck=hook).apply(typed(R), typed(R))


def test_apply_takes_no_keywords():
    with spmd.typecheck(), pytest.raises(TypeError):
        function(spmd_typecheck=product).apply(typed(R), w=typed(R))


def test_containers_and_several_outputs():
    def forward(ctx, x, options, *rest):
        return x.exp(), None, rest[0] + 1

    def hook(*, x, options, rest):
        rules.ignore(*options.get("seen", ()))
        return x, None, rest[0]

    custom = function(forward, spmd_typecheck=hook)
    with spmd.typecheck():
        first, _, last = custom.apply(typed(P), {"seen": [typed(R)]}, typed(V))
        assert (on_tp(first), on_tp(last)) == (P, V)
        with pytest.raises(SpmdTypeError):
            custom.apply(typed(P), {"unseen": [typed(R)]}, typed(V))


def test_typecheck_forward():
    def hook(x, w):
        (x * x).exp()
        return spmd.assert_type(custom.apply(x, w), {TP: I})

    custom = function(typecheck_forward=hook)
    with spmd.typecheck():
        with pytest.raises(SpmdTypeError):
            custom.apply(typed(P), typed(V))
        assert spmd.register_autograd_function(custom) is custom
        assert on_tp(custom.apply(typed(P), typed(V))) is I


@pytest.mark.parametrize(
    "hooks", [{}, {"typecheck_forward": 1}, {"typecheck_forward": print, "spmd_typecheck": print}]
)
def test_registering_needs_exactly_one_hook(hooks):
    with pytest.raises(TypeError):
        spmd.register_autograd_function(function(**hooks))


def test_a_local_function():
    custom = spmd.register_local_autograd_function(function())
    with spmd.typecheck():
        assert on_tp(custom.apply(typed(V), typed(R))) is V
        with pytest.raises(SpmdTypeError):
            custom.apply(typed(P), typed(R))
        with pytest.raises(SpmdTypeError):
            type("Child", (custom,), {}).apply(typed(R), typed(R))
    with spmd.typecheck(local=False):
        assert on_tp(custom.apply(typed(R), typed(S(1)))) == S(1)


def test_a_local_function_that_returns_its_inputs():
    custom = function(lambda state, *xs: xs, setup_context=lambda ctx, inputs, output: None)
    spmd.register_local_autograd_function(custom)
    x = typed(V).requires_grad_()
    with spmd.typecheck():
        assert [on_tp(y) for y in custom.apply(object(), x, x)] == [V, V]


def test_an_undeclared_function():
    with spmd.typecheck(), pytest.raises(SpmdTypeError):
        function().apply(typed(R), typed(R))
    with spmd.typecheck("permissive"):
        assert on_tp(function().apply(typed(R), typed(R))) is None


def test_a_decomposition():
    custom, seen = function(), []

    @spmd.register_decomposition(custom)
    def reference(x, w):
        seen.append((x.device.type, x.requires_grad, on_tp(x)))
        return x @ w

    with spmd.typecheck(local=False):
        result = custom.apply(typed(S(0)).requires_grad_(), typed(R))
        assert (on_tp(result), seen) == (S(0), [("meta", True, S(0))])
        with pytest.raises(SpmdTypeError):
            custom.apply(typed(P), typed(P))
        pair = function()
        spmd.register_decomposition(pair, lambda x, w: (x, w))
        with pytest.raises(SpmdTypeError):
            pair.apply(typed(R), typed(R))
    assert result.tolist() == [[4, 4], [4, 4]]


@pytest.mark.parametrize("kind", ["hook", "pre_hook"])
def test_backward_hooks_are_declared(kind):
    def hook(module, *gradients):
        pass

    module, share = torch.nn.Identity(), typed(P).requires_grad_()
    getattr(module, f"register_full_backward_{kind}")(hook)
    with spmd.typecheck(local=False):
        with pytest.raises(SpmdTypeError):
            module(share)
        assert spmd.register_local_backward_hook(hook) is hook
        assert on_tp(module(share)) is P
        assert on_tp(module(typed(S(1)).requires_grad_())) == S(1)


def test_checkpointing_keeps_types():
    x = typed(S(1)).requires_grad_()
    with spmd.typecheck(local=False):
        assert on_tp(checkpoint(torch.sin, x, use_reentrant=False)) == S(1)


@pytest.mark.parametrize("axis", ["group", "tp", TP, lambda group: group, lambda: "tp"])
def test_typed_collective_finds_its_axis(mesh, axis):
    gather = function(lambda ctx, x, group: torch.cat([x, x], -1))
    assert spmd.typed_collective(axis, src=S(-1), dst=R)(gather) is gather
    with spmd.typecheck(local=False):
        result = gather.apply(spmd.assert_type(typed(S(1)), {"dp": S(0)}), mesh.get_group("tp"))
    assert (on_tp(result), spmd.get_partition_spec(result)[0]) == (R, spmd.normalize_axis("dp"))


@pytest.mark.parametrize(
    ("src", "dst", "kernel", "given", "expected"),
    [
        (I, R, torch.clone, I, R),
        (P, I, torch.clone, P, I),
        (P, I, torch.clone, V, I),
        (V, R, lambda x: torch.stack([x, x]), V, R),
        (P, V, lambda x: x[0].clone(), P, V),
        (P, I, torch.clone, R, "SPMD111"),
        (S(0), R, lambda x: torch.cat([x, x], 1), S(0), "SPMD402"),
        (P, I, lambda x: (x + 0, x + 0), P, "SPMD402"),
    ],
)
def test_typed_collective(src, dst, kernel, given, expected):
    custom = spmd.typed_collective(TP, src=src, dst=dst)(function(lambda ctx, x: kernel(x)))
    with spmd.typecheck():
        if isinstance(expected, str):
            with pytest.raises(SpmdTypeError, match=expected):
                custom.apply(typed(given))
        else:
            assert on_tp(custom.apply(typed(given))) is expected


@pytest.mark.parametrize(
    ("types", "expected"),
    [
        ((S(0), R, R), S(0)),
        ((R, S(0), S(0)), S(1)),
        ((S(1), S(1), None), P),
        ((P, R, P), P),
        ((P, R, None), P),
        ((S(1), S(1), R), None),
        ((P, R, R), None),
    ],
    ids=str,
)
def test_typed_kernel(types, expected):
    def forward(ctx, x, weight, bias, name):
        return torch.nn.functional.linear(x, weight, bias)

    linear = spmd.typed_kernel("...k,nk,n->...n", linear_in=[(0, 2), (1, 2)])(function(forward))
    args = typed(types[0]), typed(types[1]), types[2] and typed(types[2], 2), None
    with spmd.typecheck(local=False):
        if expected is None:
            with pytest.raises(SpmdTypeError):
                linear.apply(*args)
        else:
            assert on_tp(linear.apply(*args)) == expected


def test_a_kernel_with_several_outputs():
    top = spmd.typed_kernel("b_->b,b")(function(lambda ctx, x: tuple(x.max(1))))
    with spmd.typecheck(local=False):
        assert [on_tp(y) for y in top.apply(typed(S(0)))] == [S(0), S(0)]
        with pytest.raises(SpmdTypeError, match="SPMD302"):
            top.apply(typed(S(1)))


@pytest.mark.parametrize(
    ("declare", "text"),
    [
        (lambda: spmd.typed_collective("tp", src="P", dst=R), "`src`"),
        (lambda: spmd.typed_collective(3, src=P, dst=R), "`axis`"),
        (lambda: spmd.typed_collective(lambda pg: pg, src=P, dst=R)(function()), "needs `pg`"),
        (lambda: spmd.typed_kernel("a,a,a,a->a")(function()), "has 4 inputs"),
        (lambda: spmd.typed_kernel("a->a")(print), "autograd.Function"),
    ],
)
def test_bad_decorators_fail_at_once(declare, text):
    with pytest.raises(TypeError, match=text):
        declare()
