"""Ways to reduce gradients and to wait for that, each in a right and a wrong form."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import spmd_types as spmd
from spmd_types import I, P, R, S, V
from spmd_types.testing import fake_mesh, run
from tests.checker.helpers import on_tp, parameter, total, typed
from tests.helpers import refused


def backward(weight):
    total(weight * typed(V)).backward()


@pytest.mark.parametrize(
    ("divisors", "code"),
    [((2, 2, 2), None), ((0, 2), 206), ((2, 0), 206), ((2, 0, 2), 206), ((2, 3), 206)],
)
def test_a_sum_after_each_microbatch_must_be_divided_each_time(checking, tp, divisors, code):
    weight = parameter(R)
    with refused(code):
        for divisor in divisors:
            backward(weight)
            dist.all_reduce(weight.grad, group=tp)
            if divisor:
                weight.grad /= divisor
        torch.optim.SGD([weight]).step()


@pytest.mark.parametrize(
    ("groups", "code", "axis"),
    [("ia", None, None), ("ai", None, None), ("i", 201, r"tp\[::4\]"), ("ii", 111, r"tp\[:4\]")],
)
def test_a_sum_inside_nodes_and_then_across_them(groups, code, axis):
    with fake_mesh(tp=8), spmd.typecheck(), refused(code, axis):
        named = {"i": dist.new_group([0, 1, 2, 3]), "a": dist.new_group([0, 4])}
        backward(weight := parameter(R))
        for group in map(named.get, groups):
            dist.all_reduce(weight.grad, group=group)
            weight.grad /= group.size()
        torch.optim.SGD([weight]).step()
        assert on_tp(weight.grad) is R


@pytest.mark.parametrize("scaled", [False, True])
def test_a_bucket_that_is_cleared_keeps_its_parts_apart(mesh, scaled):
    with spmd.typecheck():
        bucket = torch.zeros(32)
        slots = {
            parameter(k, dp=R): x.view(4, 4) for k, x in zip((I, V), bucket.chunk(2), strict=True)
        }
        for _ in range(3):
            for weight, slot in slots.items():
                loss = (weight * typed(on_tp(weight), dp=V)).sum()
                spmd.assert_type(
                    loss, {"dp": P} | ({"tp": P} if on_tp(weight) is V else {})
                ).backward()
                slot.add_(weight.grad * 0.5 if scaled else weight.grad)
                weight.grad = None
            dist.all_reduce(bucket, group=mesh.get_group("dp"))
            assert [on_tp(slot) is V for slot in slots.values()] == [False, True]
            bucket.zero_()


@pytest.mark.parametrize("sends_tokens", [False, True])
def test_the_gradients_of_experts_may_not_be_summed(checking, tp, sends_tokens):
    weight, x = parameter(V), typed(V, 2, 4)
    total((spmd.all_to_all(x, tp, src=V, dst=V) if sends_tokens else x) @ weight).backward()
    dist.all_reduce(weight.grad, group=tp)
    with refused(107 if sends_tokens else None):
        torch.optim.SGD([weight]).step()


@pytest.mark.parametrize("is_reduced", [False, True])
def test_a_gradient_that_is_reduced_between_blocks_is_no_longer_pending(tp, is_reduced):
    with spmd.typecheck():
        backward(weight := parameter(R))
    if is_reduced:
        dist.all_reduce(weight.grad, group=tp)
    with refused(None if is_reduced else 201), spmd.typecheck(on_error="raise") as findings:
        torch.optim.SGD([weight]).step()
    assert findings.summary.parameters.verified == 0


def test_a_stage_that_receives_may_have_its_own_loss(checking, tp):
    weight, x = parameter(V), torch.empty(4, 4)
    with refused(202):
        (weight * typed(V)).sum().backward()
    dist.recv(x, group=tp, group_src=1)
    (weight * x).sum().backward()
    assert on_tp(weight.grad) is V


def test_loading_a_varying_value_into_a_replica_is_a_type_error(checking):
    model = spmd.annotate(nn.Linear(4, 4, bias=False), {"*": R})
    with refused(107):
        model.load_state_dict({"weight": typed(V)})


def test_a_literal_may_be_declared_a_batch_and_fits_a_shard(checking_globally):
    assert on_tp(spmd.assert_type(torch.tensor([1, 2]), {"tp": S(0)})) == S(0)
    x = typed(S(0))
    assert on_tp(torch.cat([x, x.new_ones(4, 1)], 1)) == on_tp(x * torch.full((4, 4), 2)) == S(0)
    with refused(303):
        x * torch.ones(4, 4).tril()
    for declared, kind in ((spmd.assert_type(torch.ones(2), R), V), (torch.ones(2), P)):
        with refused(1):
            spmd.assert_type(declared, kind)


WAITS = {
    "never": (lambda work: None, True),
    "a future that nobody waits for": (lambda work: work.get_future(), True),
    "a future": (lambda work: work.get_future().wait(), False),
    "a callback": (lambda work: work.get_future().then(lambda _: None).wait(), False),
    "all futures": (lambda work: torch.futures.wait_all([work.get_future()]), False),
    "polling": (lambda work: any(iter(work.is_completed, None)), False),
}


def test_what_counts_as_a_wait_is_the_same_under_the_audit():
    def each_way(mesh):
        found = []
        for audit in (False, True):
            for wait, _ in WAITS.values():
                checking = spmd.typecheck(on_error="collect", audit=audit)
                with spmd.set_current_mesh(mesh), checking as findings:
                    x = typed(V)
                    work = dist.all_reduce(x, async_op=True)
                    wait(work)
                    dist.all_reduce(typed(V))
                    x.mul(0)
                    work.wait()
                found.append("SPMD210" in [each.code for each in findings.diagnostics])
        return found

    assert run(each_way, mesh={"tp": 2})[0] == [warns for _, warns in WAITS.values()] * 2


def test_a_tensor_inside_an_object_loses_the_type_that_its_sender_gave_it():
    def gather(mesh):
        with spmd.set_current_mesh(mesh), spmd.typecheck():
            received = [None, None]
            dist.all_gather_object(received, (typed(V), typed(R)))
            return [[on_tp(x) for x in each] for each in received]

    assert run(gather, mesh={"tp": 2})[0] == [[None, R]] * 2
