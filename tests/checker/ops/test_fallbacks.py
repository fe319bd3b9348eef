"""Each place where the checker forgives an error: when it applies, and what it then asks."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.model_averaging.utils import average_parameters

import spmd_types as spmd
from spmd_types import I, P, R, S, V
from spmd_types._checker.distributed import fallbacks as for_collectives
from spmd_types._checker.operands import ZERO, read
from spmd_types._checker.ops import fallbacks
from spmd_types._core.diagnostics.codes import Code
from spmd_types._core.diagnostics.errors import Conflict
from spmd_types._core.distributed_calls import Kind
from spmd_types._core.rules.raw import RawCall
from spmd_types._core.tensor_type import UNKNOWN
from spmd_types._ops import lookup
from spmd_types._runtime.scope import Phase, current_scope
from spmd_types._torch.frames import CALLER
from tests.checker.helpers import on_tp, parameter, typed
from tests.helpers import refused

pytestmark = pytest.mark.usefixtures("checking_globally")

QUESTIONS = ("makes_own_values", "is_initialiser", "is_bookkeeping", "is_pytorchs_collective")


def caller(*true):
    return SimpleNamespace(**{question: question in true for question in QUESTIONS})


USER, ANYONE = caller(), caller(*QUESTIONS)


def attempt(func, *values, **fields):
    types = tuple(map(read, values))
    return fallbacks.Attempt(current_scope(), lookup(func).op, values, types, **fields)


def conflict(code, *culprits):
    return Conflict(code, "", spmd.normalize_axis("tp"), culprits)


def settings(retry):
    return retry.scope.strict, retry.scope.local, retry.scope.mesh


def test_every_fallback_has_a_test():
    listed = (*fallbacks.FALLBACKS, *for_collectives.FALLBACKS)
    assert [each.__name__ for each in listed if f"test_{each.__name__}" not in globals()] == []


def test_on_flat_bucket():
    weight, activation, flat = parameter(S(1)), typed(S(1)), torch.empty(16)
    weight.grad = gradient = typed(S(1))
    no_spec, whole_dim = conflict(Code.MISSING_SPEC), conflict(Code.NEEDS_WHOLE_DIM)
    for func, found in ((torch.norm, no_spec), (torch.flatten, whole_dim)):
        retry = fallbacks.on_flat_bucket(attempt(func, gradient, outputs=[flat]), found, USER)
        assert settings(retry) == (True, True, current_scope().mesh) and retry.leaves_open
        assert not fallbacks.on_flat_bucket(attempt(func, activation, outputs=[flat]), found, USER)
    for func, output in ((torch.cumsum, flat), (torch.flatten, torch.empty(8))):
        tried = attempt(func, gradient, outputs=[output])
        assert fallbacks.on_flat_bucket(tried, whole_dim, USER) is None


def test_without_zero_terms():
    loss, unused, found = typed(P), parameter(I), conflict(Code.PARTIAL_AFFINE)
    zero, other = 0 * unused.sum(), 2 * unused.sum()
    retry = fallbacks.without_zero_terms(attempt(torch.add, loss, zero), found, USER)
    assert retry.types == (read(loss), ZERO) and retry.scope is current_scope()
    assert fallbacks.without_zero_terms(attempt(torch.add, loss, other), found, USER) is None
    assert fallbacks.without_zero_terms(attempt(torch.maximum, loss, zero), found, USER) is None


def test_in_constructor():
    tried, found = attempt(torch.mul, typed(R)), conflict(Code.MISSING_TYPE)
    retry = fallbacks.in_constructor(tried, found, caller("makes_own_values"))
    assert settings(retry) == (False, False, current_scope().mesh)
    assert fallbacks.in_constructor(tried, found, USER) is None
    assert fallbacks.in_constructor(tried, conflict(Code.PARTIAL_AFFINE), ANYONE) is None


def test_in_initialiser():
    tried, found = attempt(torch.linalg.qr, typed(S(0))), conflict(Code.NEEDS_WHOLE_DIM)
    retry = fallbacks.in_initialiser(tried, found, caller("is_initialiser"))
    assert settings(retry) == (False, True, None)
    assert fallbacks.in_initialiser(tried, found, caller("is_bookkeeping")) is None
    assert fallbacks.in_initialiser(tried, conflict(Code.PARTIAL_NONLINEAR), ANYONE) is None


def test_in_torch_bookkeeping():
    tried, optimizer = attempt(torch.mul, typed(V)), caller("is_bookkeeping")
    for code, mesh in ((Code.MISSING_TYPE, current_scope().mesh), (Code.MESH_MISMATCH, None)):
        retry = fallbacks.in_torch_bookkeeping(tried, conflict(code), optimizer)
        assert settings(retry) == (False, True, mesh)
        assert fallbacks.in_torch_bookkeeping(tried, conflict(code), USER) is None
    # Clipping a gradient that is not summed is the user's mistake.
    assert fallbacks.in_torch_bookkeeping(tried, conflict(Code.PARTIAL_NONLINEAR), ANYONE) is None


def test_across_meshes():
    tried, found = attempt(torch.stack, typed(V)), conflict(Code.OVERLAPPING_AXES)
    plan = fallbacks.across_meshes(tried, found, caller("is_bookkeeping"))
    assert plan.results == (UNKNOWN,) and plan.gap and not plan.conflict
    assert fallbacks.across_meshes(tried, found, USER) is None
    assert fallbacks.across_meshes(tried, conflict(Code.PARTIAL_NONLINEAR), ANYONE) is None


def test_as_mixed_gradient():
    backward, found = (
        current_scope().replace(phase=Phase.BACKWARD),
        conflict(Code.PARTIAL_AFFINE, 1, 0),
    )

    def adding(func, receiver):
        return attempt(func, receiver, typed(P), receiver=receiver)._replace(scope=backward)

    tried = adding(torch.Tensor.add_, typed(R))
    (result,) = fallbacks.as_mixed_gradient(tried, found, USER).results
    assert dict(result.axes) == {found.axis: P} and result.mixed == {found.axis}
    for other in (
        tried._replace(scope=current_scope()),
        tried._replace(receiver=None),
        adding(torch.Tensor.sub_, typed(R)),
        adding(torch.Tensor.add_, parameter(R)),
    ):
        assert fallbacks.as_mixed_gradient(other, found, USER) is None


def test_indexed_by_position():
    x, y, rows = typed(S(0)), typed(S(0), 4).long().clamp(0, 3), torch.arange(4)
    assert on_tp(x[rows, y]) == on_tp(x[range(4), y]) == on_tp(x.T[y, rows.to("cpu")]) == S(0)
    assert on_tp(x[rows[:, None], torch.stack([y, y], 1)]) == S(0)
    x[rows, y] = 0
    for other in (rows.flip(0), torch.arange(1, 5) - 1, torch.arange(4).mul_(0), rows[:1]):
        with refused("SPMD302"):
            x[other, y]


def test_as_own_loss():
    loss, squares = parameter(S(0)).sum(), typed(S(0)).square().sum()
    assert on_tp(torch.isfinite(loss)) is on_tp(loss > 3) is V and type(loss.item()) is float
    with refused("SPMD103"):
        loss.exp()
    loss.backward()
    total = torch.zeros(())
    total += loss.detach()
    assert on_tp((total / 2).exp()) is V and on_tp(loss.exp()) is None
    for wrong in (squares.sqrt, squares.item, parameter(S(0)).sum(0).isfinite):
        with refused("SPMD103"):
            wrong()


def test_on_finer_mesh():
    whole, (across, inside) = spmd.MeshAxis.of(4, 1), (spmd.MeshAxis.of(2, n) for n in (2, 1))
    with spmd.set_current_mesh({"tp": whole}):
        x = spmd.assert_type(torch.empty(4), {across: P, inside: R})
        tried, found = attempt(torch.neg, x), conflict(Code.MESH_MISMATCH)
        assert fallbacks.on_finer_mesh(tried, found, USER) is None
        current_scope().session.traffic.note("all_reduce", inside, [x])
        assert fallbacks.on_finer_mesh(tried, found, USER).scope.mesh_axes == (across, inside)


def collective(typ=UNKNOWN, sources=(), axis="tp", **scope):
    call = RawCall(Kind.ALL_REDUCE, spmd.normalize_axis(axis), "max")
    return for_collectives.CollectiveAttempt(
        current_scope().replace(**scope), True, typ, call, sources
    )


def test_on_pytorchs_tensor():
    tried, found, pytorch = (
        collective(),
        conflict(Code.MISSING_TYPE),
        caller("is_pytorchs_collective"),
    )
    assert for_collectives.on_pytorchs_tensor(tried, found, pytorch) == tried._replace(strict=False)
    assert for_collectives.on_pytorchs_tensor(tried, found, USER) is None
    assert for_collectives.on_pytorchs_tensor(tried, conflict(Code.SUMMED_TWICE), ANYONE) is None


def test_in_pytorchs_hook():
    tried = collective(phase=Phase.BACKWARD)
    found, pytorch = conflict(Code.SUMMED_TWICE), caller("is_pytorchs_collective")
    assert for_collectives.in_pytorchs_hook(tried, found, pytorch) is UNKNOWN
    assert for_collectives.in_pytorchs_hook(tried, found, USER) is None
    assert for_collectives.in_pytorchs_hook(collective(), found, ANYONE) is None


def test_in_pytorchs_average(tp):
    weight = parameter(R)
    average_parameters(iter([weight]), tp)
    assert on_tp(weight) is R
    with refused("SPMD111"):
        dist.all_reduce(weight.detach() / tp.size(), group=tp)


def test_of_own_loss(tp):
    (loss := parameter(S(0)).sum()).backward()
    dist.all_reduce(largest := loss.detach().clone(), dist.ReduceOp.MAX, tp)
    assert on_tp(largest) is R
    with refused("SPMD110"):
        dist.all_reduce(typed(S(0)).sum(), dist.ReduceOp.MAX, tp)


def test_on_overlapping_group(checking_globally):
    x = typed(V)
    tried, found = collective(read(x), [x], spmd.MeshAxis.of(3, 1)), conflict(Code.MESH_MISMATCH)
    assert for_collectives.on_overlapping_group(tried, found, USER) is None
    permissive = tried._replace(scope=tried.scope.replace(strict=False))
    assert for_collectives.on_overlapping_group(permissive, found, USER) is UNKNOWN
    assert any("overlaps" in gap.reason for gap in checking_globally.summary.unverified)


def test_the_real_caller(monkeypatch):
    answers = []
    # It stands for the checker's own frames, which lie between PyTorch's and the question.
    ask = eval(
        "lambda *a, **k: answers.append({q for q in QUESTIONS if getattr(CALLER, q)})",
        {
            "__name__": "spmd_types._checker",
            "answers": answers,
            "QUESTIONS": QUESTIONS,
            "CALLER": CALLER,
        },
    )

    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            ask()

    ask()
    Layer()
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "zero_", ask)
        torch.nn.init.zeros_(torch.empty(2))
    with monkeypatch.context() as patch:
        patch.setattr(dist.distributed_c10d, "broadcast", ask)
        dist.broadcast_object_list([1], src=0)
    assert answers[:3] == [set(), {"makes_own_values"}, {"is_initialiser", "is_bookkeeping"}]
    assert answers[3] == {"is_bookkeeping", "is_pytorchs_collective"}
