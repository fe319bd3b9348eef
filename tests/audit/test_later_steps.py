"""`steps=` and `every=` on real ranks, with the audit."""

import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import spmd_types as spmd
from spmd_types import Audit, P, R, V
from spmd_types.testing import run
from tests.helpers import refused

DP = {"dp": 2}


def later(audit=True, steps=2):
    return spmd.typecheck(steps=steps, every=5, on_error="raise", audit=audit)


def network():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    torch.manual_seed(dist.get_rank())
    return model


def replica():
    model = network()
    for parameter in model.parameters():
        spmd.assert_type(parameter, R)
    return model


def batch():
    return spmd.assert_type(torch.randn(2, 4), V)


def backward(model, reduces=True):
    spmd.assert_type(model(batch()).square().mean(), P).backward()
    for parameter in model.parameters() if reduces else ():
        dist.all_reduce(parameter.grad)


def update(optimizer):
    optimizer.step()
    optimizer.zero_grad()


def outcome(findings):
    summary = findings.summary
    assert not findings.diagnostics and not summary.parameters.unknown, str(findings)
    reasons = [each.reason for each in summary.unverified]
    return summary.checked_steps, summary.parameters.verified, reasons


def wrapped(mesh, kind):
    if kind == "ddp":
        return DistributedDataParallel(network(), gradient_as_bucket_view=True, bucket_cap_mb=1e-5)
    model = network()
    for module in (model[0], model):
        fully_shard(module, mesh=mesh)
    return model


def eventful(mesh, kind, steps):
    """With `steps=1`, DDP rebuilds its buckets while checking is away."""
    with later(steps=steps) as findings:
        model = wrapped(mesh, kind)
        optimizer = torch.optim.AdamW(model.parameters())
        for number in range(1, 12):
            if number == 4:
                weights, moments = get_state_dict(model, optimizer)
                set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
            if number == 7:
                assert "spmd_types.audit" not in [each.name for each in threading.enumerate()]
                model = wrapped(mesh, kind)
                optimizer = torch.optim.AdamW(model.parameters())
            for _ in range(2):
                backward(model, reduces=False)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            update(optimizer)
            with torch.no_grad():
                model(batch())
            if kind == "fsdp":
                model.reshard()
    return outcome(findings)[:2]


@pytest.mark.parametrize(("kind", "steps"), [("ddp", 1), ("ddp", 2), ("fsdp", 2)])
def test_a_wrapped_model_through_checkpoints_evaluation_and_replacement(kind, steps):
    assert run(eventful, kind, steps, mesh=DP) == [((*range(1, steps + 1), 5, 10), 8)] * 2


def unsynced_from(mesh, start):
    with later():
        model = wrapped(mesh, "ddp")
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for number in range(1, 7):
            model.require_backward_grad_sync = number < start
            backward(model, reduces=False)
            update(optimizer)


def test_ddp_that_stops_reducing():
    with refused(201):
        run(unsynced_from, 5, mesh=DP)


def adversarial(mesh):
    """The generator's forward comes before the update at which checking comes back."""
    with later() as findings:
        generator, critic = wrapped(mesh, "ddp"), wrapped(mesh, "ddp")
        of_generator, of_critic = (torch.optim.Adam(x.parameters()) for x in (generator, critic))
        for number in range(1, 13):
            trains_both = number % 3 == 1
            with torch.set_grad_enabled(trains_both):
                fake = generator(batch())
            critic(fake.detach()).mean().backward()
            update(of_critic)
            if trains_both:
                critic(fake).mean().backward()
                update(of_generator)
                of_critic.zero_grad()
    return outcome(findings)


def test_a_forward_from_before_coming_back():
    for steps, verified, reasons in run(adversarial, mesh=DP):
        # Step 2 waits for the generator, and is seen to be over only in step 3.
        assert (steps, verified) == ((1, 2, 3, 5, 10), 8)
        assert "backward follows a forward from an unchecked step" in reasons


def drifting(mesh, when):
    model = replica()
    with later():
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for number in range(1, 8):
            optimizer.param_groups[0]["lr"] = 0.1 + 0.1 * dist.get_rank() * (number == when)
            backward(model)
            update(optimizer)


@pytest.mark.parametrize(("when", "noticed"), [(2, 2), (3, 4), (5, 5)])
def test_copies_that_part_are_found_at_the_next_chance(when, noticed):
    with refused(601, f"differs between its ranks after update {noticed}"):
        run(drifting, when, mesh=DP)


def mismatched(mesh):
    model = replica()
    with later():
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for number in range(1, 7):
            dist.all_reduce(torch.ones(2 + dist.get_rank() * (number == 5)))
            backward(model)
            update(optimizer)


def test_collectives_are_matched_in_a_later_step():
    with refused(602):
        run(mismatched, mesh=DP)


def by_owners(mesh):
    """Each rank updates some of the parameters, which differ until they are broadcast."""
    model = replica()
    parameters = list(model.parameters())
    with later() as findings:
        optimizer = torch.optim.SGD(parameters[dist.get_rank() :: 2], lr=0.1)
        for _ in range(7):
            model.zero_grad()
            backward(model)
            optimizer.step()
            for at, parameter in enumerate(parameters):
                dist.broadcast(parameter.detach(), at % 2)
    return outcome(findings)[0]


def in_halves(mesh, gathers_until):
    """ZeRO in place: each rank updates its half of the weight."""
    torch.manual_seed(0)
    weight = spmd.assert_type(nn.Parameter(torch.randn(4, 4)), R)
    with later() as findings:
        half = weight.detach().chunk(2)[dist.get_rank()]
        optimizer = torch.optim.SGD([half], lr=0.01)
        for number in range(1, 8):
            weight.grad = None
            backward(lambda x: x @ weight, reduces=False)
            half.grad = torch.empty_like(half)
            dist.reduce_scatter(half.grad, list(weight.grad.chunk(2)))
            optimizer.step()
            if number <= gathers_until:
                dist.all_gather(list(weight.detach().chunk(2)), half.clone())
    return findings.summary.checked_steps, findings.diagnostics


def test_a_gather_that_follows_the_last_checked_update():
    assert run(by_owners, mesh=DP) == [(1, 2, 5)] * 2
    assert run(in_halves, 7, mesh=DP) == [((1, 2, 5), [])] * 2
    with refused(107, "no other rank gets them"):
        run(in_halves, 4, mesh=DP)


def overlapping(mesh):
    """Each call starts before an update, and is completed after it."""
    model, rank = replica(), dist.get_rank()
    with later() as findings:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(7):
            backward(model)
            total, note = spmd.assert_type(torch.rand(()), P), torch.ones(3)
            works = [dist.all_reduce(total, async_op=True)]
            works += [dist.irecv(note, 1)] if rank == 0 else []
            update(optimizer)
            works += [dist.isend(note, 0)] if rank == 1 else []
            for work in works:
                work.wait()
            total.exp()
    return outcome(findings)[:2]


def test_calls_that_are_under_way_when_checking_leaves_and_returns():
    assert run(overlapping, mesh=DP) == [((1, 2, 5), 4)] * 2


def uneven(mesh):
    """Rank 1 only serves, and so has no steps to count."""
    with later(Audit(timeout=1)) as findings:
        weight = spmd.assert_type(nn.Parameter(torch.ones(4)), V)
        optimizer = torch.optim.SGD([weight], lr=0.1) if dist.get_rank() == 0 else None
        for _ in range(11):
            dist.barrier()
            if optimizer:
                backward(lambda x: x * weight, reduces=False)
                update(optimizer)
    return outcome(findings)


def test_ranks_that_do_not_come_back_together_go_on_without_the_audit():
    (steps, _, reasons), (_, _, of_server) = run(uneven, mesh=DP)
    assert steps == (1, 2, 5, 10)
    assert "the audit has ended, since the ranks did not come to step 5 together" in reasons
    assert any("some calls are not matched" in each for each in of_server)
