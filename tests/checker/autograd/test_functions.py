import contextlib
import functools

import pytest
import torch
import torch.distributed as dist
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import spmd_types as spmd
from spmd_types import I, P, R, S, V
from tests.checker.helpers import on_tp, parameter, total, typed
from tests.helpers import refused


def copy_to_region(declaration, group, *, reduces=True, clones=True):
    """Megatron's "f", declared in one of the ways that there are."""

    class Copy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x

        @staticmethod
        def backward(ctx, grad):
            grad = grad.clone() if clones else grad
            if reduces:
                dist.all_reduce(grad, group=group)
            return grad

    def typecheck_forward(x):
        spmd.assert_type(x, {"tp": I})
        return spmd.assert_type(Copy.apply(x), {"tp": R})

    if declaration == "decorator":
        spmd.typed_collective("tp", src=I, dst=R)(Copy)
    elif declaration == "hook":
        Copy.spmd_typecheck = staticmethod(lambda *, x: spmd.rules.convert(x, "tp", src=I, dst=R))
    elif declaration == "typecheck_forward":
        Copy.typecheck_forward = staticmethod(typecheck_forward)
        spmd.register_autograd_function(Copy)
    elif declaration == "decomposition":
        spmd.register_decomposition(Copy, lambda x: spmd.convert(x, "tp", src=I, dst=R))
    return Copy


@pytest.mark.parametrize("reduces", [True, False])
@pytest.mark.parametrize("bound_early", [True, False])
@pytest.mark.parametrize("declaration", ["decorator", "hook", "typecheck_forward", "decomposition"])
def test_every_declaration_is_verified(tp, declaration, bound_early, reduces):
    function, x = copy_to_region(declaration, tp, reduces=reduces), parameter(I)
    early, forward = function.apply, vars(function)["forward"]
    with spmd.typecheck():
        y = early(x) if bound_early else function.apply(x)
        assert (on_tp(x), on_tp(y)) == (I, R)
        with contextlib.nullcontext() if reduces else refused(204, "gradient for `x` that is P"):
            total(y * typed(V)).backward()
    assert vars(function)["forward"] is forward


def test_an_undeclared_function(tp):
    function, w = copy_to_region(None, tp), parameter(R)
    with spmd.typecheck(), refused(401):
        function.apply(w)
    with spmd.typecheck("permissive", on_error="raise") as findings:
        y = function.apply(w)
        assert not spmd.has_local_type(y)
        total(y * typed(V)).backward()
        torch.optim.SGD([w]).step()  # Its backward did sum the gradient.
    assert "`Copy` has no declared type" in str(findings.summary)


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("reshaped", [True, False])
def test_reducing_a_gradient_that_another_branch_holds(checking, tp, shared, reshaped):
    function = copy_to_region("hook", tp, clones=False)
    other = parameter(R) * 2
    y = function.apply(parameter(I))
    y = y if shared else y * 1
    y = y.t() if reshaped else y
    with refused(207) if shared else contextlib.nullcontext():
        total((y + other) * typed(V)).backward()


def test_reducing_a_part_of_a_gradient_in_place(checking, tp):
    function, x = copy_to_region("hook", tp, clones=False), parameter(I)
    other = parameter(R) * 2
    total(torch.cat([function.apply(x), other]) * typed(V, 8, 4)).backward()
    assert on_tp(x.grad) is I


SAVING = {
    "plain": lambda f, *args: f(*args),
    "packed": lambda f, *args: packed(f, *args),
    "checkpoint": functools.partial(checkpoint, use_reentrant=False),
    "reentrant": functools.partial(checkpoint, use_reentrant=True),
    "nested": lambda f, *args: checkpoint(
        lambda *a: checkpoint(f, *a, use_reentrant=False), *args, use_reentrant=False
    ),
    "selective": functools.partial(
        checkpoint,
        use_reentrant=False,
        context_fn=lambda: create_selective_checkpoint_contexts([torch.ops.aten.mm.default]),
    ),
}


def packed(f, *args):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.clone(), lambda t: t.clone()):
        return f(*args)


@pytest.mark.parametrize("saving", SAVING.values(), ids=SAVING)
def test_backward_sees_typed_saved_tensors_and_the_scope_of_its_forward(tp, saving):
    seen, scopes = [], []

    @spmd.register_local_autograd_function
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            y = x * w
            ctx.save_for_backward(x, w, y)
            return y

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            x, w, y = ctx.saved_tensors
            seen.append([on_tp(t) for t in (x, w, y, grad)])
            return grad * w, grad * x

    def block(x, w):
        scopes.append((spmd.is_type_checking(), spmd.current_mesh_names().keys() == {"tp"}))
        return Scale.apply(x @ x, w).sin()

    w = parameter(R)
    with spmd.typecheck():
        loss = total(saving(block, typed(V, grad=True), w))
        with spmd.set_current_mesh({"other": tp}):
            loss.backward()
    assert seen == [[V, R, V, V]]
    assert set(scopes) == {(True, True)}
    assert on_tp(w.grad) is P


def test_what_was_paused_in_forward_is_paused_in_backward(checking, tp):
    function, x = copy_to_region("hook", tp, reduces=False), parameter(I)
    with spmd.no_typecheck():
        y = function.apply(x)
    total(spmd.assert_type(y, {"tp": R}) * typed(V)).backward()
    assert "paused" in str(checking.summary)


def test_a_forward_is_followed_but_not_refused(checking, tp):
    @spmd.typed_collective("tp", src=P, dst=I)
    class Reduce(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            x.exp()
            dist.all_reduce(x, group=tp)
            return x

    x = typed(P)
    assert (on_tp(Reduce.apply(x)), on_tp(x)) == (I, R)
    with refused(111):
        Reduce.apply(x)


def test_a_local_function_in_global_mode(checking_globally):
    def local_function(body):
        forward = staticmethod(lambda ctx, x: body(x))
        cls = type("Local", (torch.autograd.Function,), {"forward": forward})
        return spmd.register_local_autograd_function(cls).apply

    assert on_tp(local_function(torch.t)(typed(S(0)))) == S(1)
    assert on_tp(local_function(torch.sum)(typed(S(0)))) is P
    assert on_tp(local_function(torch.empty_like)(typed(S(0)))) == S(0)
    with refused(302):
        local_function(lambda x: x.softmax(0))(typed(S(0)))
    with refused(103):
        local_function(torch.clone)(typed(P))


def test_an_opaque_backward_is_unverified(checking):
    @spmd.register_local_autograd_function
    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return torch.empty_like(grad)

    Kernel.apply(parameter(I)).sum().backward()
    assert "`Kernel.backward` returns a gradient of unknown type" in str(checking.summary)
