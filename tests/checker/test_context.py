import gc
import subprocess
import sys
import textwrap
import threading
import weakref

import pytest
import torch
from torch.autograd.function import BackwardCFunction, _SingleLevelFunction
from torch.optim import optimizer

import spmd_types as spmd
from spmd_types import I, P, R, V
from spmd_types._checker.context import Checking
from spmd_types.testing import fake_mesh
from tests.checker.helpers import on_tp, parameter, total, typed
from tests.helpers import refused


def state_of_torch():
    owners = (
        *(torch.functional, torch.nn.functional),
        *(torch.Tensor, torch.nn.Parameter, torch.autograd, torch.autograd.Variable),
        *(torch.autograd.Function, _SingleLevelFunction, BackwardCFunction, torch.distributed.Work),
        *(torch.utils.hooks.BackwardHook, torch.utils.checkpoint._CheckpointFrame),
    )
    return (
        [{k: v for k, v in vars(owner).items() if not k.startswith("__slot")} for owner in owners],
        torch._C._len_torch_function_stack(),
        dict(optimizer._global_optimizer_pre_hooks),
        list(sys.meta_path),
    )


def test_torch_is_left_as_it_was_found(tp):
    import torch.utils.checkpoint  # noqa: F401

    before = state_of_torch()
    with refused(103), spmd.typecheck(), spmd.typecheck(local=False):
        typed(P).exp()
    assert state_of_torch() == before
    assert not spmd.has_local_type(typed(P).exp())


def test_nested_blocks_inherit_and_lift_a_pause(tp):
    with spmd.typecheck("permissive") as nothing, spmd.no_typecheck(), spmd.typecheck():
        assert nothing is None
        assert on_tp(torch.randn(4) + typed(V)) is V
        with spmd.typecheck("strict"), refused(101):
            torch.randn(4) + typed(V)


@pytest.mark.parametrize("decorator", [spmd.typecheck, spmd.typecheck()])
def test_as_a_decorator(tp, decorator):
    checked = decorator(lambda x: x.exp())
    assert on_tp(checked(typed(V))) is V
    with refused(103):
        checked(typed(P))


@pytest.mark.parametrize("name", ["strict_mode", "local", "on_error", "backward"])
def test_a_misspelt_argument_is_named(name):
    with pytest.raises(ValueError, match=f"{name} must be .*, got 'strcit'"):
        spmd.typecheck(**{name: "strcit"})


def test_collecting_merges_repeats_and_does_not_cascade(tp):
    with spmd.typecheck(on_error="collect") as findings:
        for _ in range(3):
            y = typed(P).relu()
            spmd.all_reduce((y + typed(R)).exp(), "tp", dst=I)
    assert [(error.code, error.count) for error in findings.errors] == [("SPMD103", 3)]


def test_warning(tp):
    with pytest.warns(spmd.SpmdTypeWarning, match="SPMD103"), spmd.typecheck(on_error="warn"):
        typed(P).relu()


def test_threads_check_independently():
    inside, left, found = threading.Barrier(2), threading.Event(), []
    shared = spmd.typecheck()

    def work(stays):
        with spmd.set_current_mesh(mesh), shared:
            inside.wait(30)
            if stays:
                left.wait(30)
                w = parameter(R)
                total(w * typed(V)).backward()
                found.append(on_tp(w.grad))
        left.set()

    threads = [threading.Thread(target=work, args=(stays,)) for stays in (True, False)]
    with fake_mesh(tp=2) as mesh:
        for thread in threads:
            thread.start()
        assert not spmd.is_type_checking()
        for thread in threads:
            thread.join()
    assert found == [P]


def test_checking_keeps_no_tensor_alive(tp):
    @spmd.register_local_autograd_function
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, grad):
            return 2 * ctx.saved_tensors[0] * grad

    gc.disable()
    try:
        with spmd.typecheck():
            x = parameter(V) * 2
            y = Square.apply(x)
            total(y).backward()
            references = [weakref.ref(x), weakref.ref(y)]
            del x, y
            assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_the_scope_reaches_autograds_worker_threads():
    """Past a depth of 60, nested backward passes run on a pool thread, as all do on CUDA."""
    program = """
        import contextlib, sys, threading, torch, spmd_types as spmd
        from spmd_types.testing import fake_mesh
        from torch.utils.checkpoint import checkpoint
        sys.setrecursionlimit(10_000)

        @spmd.typed_collective("tp", src=spmd.I, dst=spmd.R)
        class Unreduced(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return x.clone()

            @staticmethod
            def backward(ctx, grad):
                on_worker = threading.current_thread() is not threading.main_thread()
                print(on_worker, spmd.is_type_checking(), list(spmd.current_mesh_names()))
                return grad

        def nested(x, depth):
            if depth == 0:
                return Unreduced.apply(x)
            return checkpoint(nested, x, depth - 1, use_reentrant=True)

        with fake_mesh(tp=2):
            x = spmd.assert_type(torch.ones(2, requires_grad=True), spmd.I)
            v = spmd.assert_type(torch.ones(2), spmd.V)
            for context in (contextlib.nullcontext(), spmd.typecheck()):
                try:
                    with context:
                        spmd.all_reduce((nested(x, 62) * v).sum(), "tp", dst=spmd.I).backward()
                except spmd.SpmdTypeError as error:
                    print(error.diagnostic.code)
    """
    command = [sys.executable, "-W", "ignore", "-c", textwrap.dedent(program)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.stdout.splitlines() == ["True False ['tp']", "True True ['tp']", "SPMD204"], done
    assert done.returncode == 0


def test_what_a_script_makes_outside_its_own_blocks_may_be_declared_anything(tp):
    with Checking("permissive", ambient=True):
        labels = torch.arange(4) + tp.rank()
        with spmd.typecheck():
            assert on_tp(spmd.assert_type(labels, V)) is V
            with refused(1):
                spmd.assert_type(torch.arange(4), V)
