"""The audit of values, on real ranks: each fault beside its correct twin."""

import ctypes
import gc
import linecache

import pytest
import torch
import torch.distributed as dist
from torch import nn

import spmd_types as spmd
from spmd_types import Audit, I, P, R, V
from spmd_types.testing import run

DP_TP = {"dp": 2, "tp": 2}
DP = {"dp": 4}


def refused(fn, *args, **options):
    """The diagnostic, and the line that it points to."""
    with pytest.raises(spmd.SpmdTypeError) as caught:
        run(fn, *args, **options)
    found = caught.value.diagnostic
    return found, linecache.getline(found.location.file, found.location.line).strip()


def linear(mesh, seed=0, types=R):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 4, device=mesh.device_type))
    for parameter in model.parameters():
        spmd.assert_type(parameter, types)
    return model


def train(mesh, model, optimizer=None, steps=1, between=lambda step: None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(dist.get_rank())
    for step in range(steps):
        x = spmd.assert_type(torch.randn(2, 4, device=mesh.device_type), V)
        spmd.assert_type(model(x).square().sum(), P).backward()
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
        between(step)
        optimizer.step()
        optimizer.zero_grad()


def with_dropout(mesh, in_step, audit):
    torch.manual_seed(0)
    x = spmd.assert_type(torch.randn(64, device=mesh.device_type), {"dp": V, "tp": I})
    torch.manual_seed(mesh.get_local_rank("dp") if in_step else dist.get_rank())
    with spmd.typecheck(on_error="raise", audit=audit) as findings:
        dropped = nn.functional.dropout(x, 0.5)
        hidden = dropped * 2
        spmd.convert(hidden, "tp", src=I, dst=R)
    return findings.summary.unverified


@pytest.mark.parametrize(
    ("audit", "subject", "line"),
    [
        (True, "`hidden`, the input of `convert`,", "spmd.convert("),
        (Audit(thorough=True), "the output of `dropout`", "dropped = "),
    ],
)
def test_dropout_with_generators_out_of_step(audit, subject, line, backend):
    assert run(with_dropout, True, audit, mesh=DP_TP, backend=backend) == [()] * 4
    found, source = refused(with_dropout, False, audit, mesh=DP_TP, backend=backend)
    assert (found.code, found.axis) == ("SPMD601", "tp")
    assert found.message == f"{subject} is I on `tp`, but differs between its ranks"
    assert source.startswith(line)


@pytest.mark.parametrize("declared_inside", [True, False])
def test_weights_declared_replicated_but_initialised_differently(declared_inside, backend):
    def step(mesh, seeds):
        model = None if declared_inside else linear(mesh, seeds[dist.get_rank()])
        with spmd.typecheck(audit=True):
            train(mesh, model or linear(mesh, seeds[dist.get_rank()]))

    run(step, [0, 0, 0, 0], mesh=DP, backend=backend)
    found, source = refused(step, [0, 0, 1, 0], mesh=DP, backend=backend)
    assert found.message == "`0.weight` is R on `dp`, but differs between its ranks"
    assert found.notes[:2] == ("ranks 0-1, 3: one value", "rank 2: another")
    assert source == "spmd.assert_type(parameter, types)"


@pytest.mark.parametrize("audit", [True, Audit(thorough=True)])
def test_weights_may_be_broadcast_after_they_are_declared(audit):
    def step(mesh):
        with spmd.typecheck("permissive", on_error="raise", audit=audit) as findings:
            model = linear(mesh, seed=dist.get_rank())
            count = spmd.assert_type(torch.rand(3), R)
            for tensor in (*model.parameters(), count):
                dist.broadcast(tensor.data, 0)
            train(mesh, model)
        return findings.diagnostics

    assert run(step, mesh=DP) == [[]] * 4


def clipped(mesh, is_local, audit):
    torch.manual_seed(0)
    norm = spmd.assert_type(nn.Parameter(torch.ones(4, device=mesh.device_type)), I)
    torch.manual_seed(dist.get_rank())
    shard = spmd.assert_type(nn.Parameter(torch.randn(4, device=mesh.device_type)), V)
    optimizer = torch.optim.SGD([shard, norm], lr=0.1)
    with spmd.typecheck(audit=audit):
        hidden = spmd.convert(norm, "tp", src=I, dst=R) * shard
        spmd.all_reduce(hidden.square().sum(), "tp", dst=I).backward()
        squares = shard.grad.square().sum()
        if not is_local:
            dist.all_reduce(squares)
        (scale,) = [1 / squares.sqrt().item()]  # Types do not follow it through a list.
        for parameter in (shard, norm):
            parameter.grad.mul_(scale)
        optimizer.step()


@pytest.mark.parametrize(
    ("audit", "subject", "line"),
    [
        (True, "`norm` is I", "optimizer.step()"),
        (Audit(thorough=True), "the output of `mul_` is I", "parameter.grad.mul_(scale)"),
    ],
)
def test_clipping_through_item_of_a_local_norm(audit, subject, line, backend):
    run(clipped, False, audit, mesh={"tp": 4}, backend=backend)
    found, source = refused(clipped, True, audit, mesh={"tp": 4}, backend=backend)
    assert found.message.startswith(subject)
    assert source == line


def test_indices_may_depend_on_the_rank_until_a_replicated_value_does():
    def step(mesh, table_type):
        table = spmd.assert_type(torch.arange(8.0), table_type)
        tokens = spmd.assert_type(torch.arange(4), R)
        with spmd.typecheck(audit=Audit(thorough=True)):
            shifted = tokens + dist.get_rank()
            return (table[shifted] * (1 - (shifted > 3).float())).tolist()

    assert run(step, V, mesh={"tp": 2}) == [[0, 1, 2, 3], [1, 2, 3, 0]]
    assert refused(step, R, mesh={"tp": 2})[1] == "shifted = tokens + dist.get_rank()"


def test_the_last_update_of_a_model_that_is_out_of_scope_is_compared():
    def step(mesh):
        def main():
            model = linear(mesh)
            train(mesh, model, torch.optim.SGD(model.parameters(), lr=1 + dist.get_rank()))

        with spmd.typecheck(audit=True):
            main()
            gc.collect()

    assert refused(step, mesh=DP)[0].message.endswith("after update 1")


def test_memory_that_is_not_filled_yet_is_not_compared():
    def step(mesh):
        with spmd.typecheck("permissive", audit=Audit(thorough=True)):
            bucket, later = torch.empty(4), torch.empty(4)
            for buffer in (bucket, later):
                ctypes.memset(buffer.data_ptr(), dist.get_rank(), buffer.nbytes)
            bucket[:2] = spmd.assert_type(torch.ones(2), R)
            dist.all_reduce(bucket, dist.ReduceOp.MAX, mesh.get_group("tp"))
            return bucket[0].item(), spmd.assert_type(later, R).fill_(2).sum().item()

    assert run(step, mesh=DP_TP) == [(1, 8)] * 4


def drifting(mesh, audit, at, by):
    model = linear(mesh)
    model.register_buffer("seen", spmd.assert_type(torch.ones(3), R))

    def between(step):
        if step == at:
            model.seen *= 1 + by * (dist.get_rank() == 3)

    with spmd.typecheck(audit=audit):
        train(mesh, model, steps=7, between=between)


@pytest.mark.parametrize(
    ("every", "at", "moment"),
    [(1, 1, "after update 2"), (3, 1, "after update 4"), (4, 5, "at the end of the audited block")],
)
def test_a_buffer_is_compared_after_every_nth_update(every, at, moment):
    found, _ = refused(drifting, Audit(every=every), at, 1, mesh=DP)
    assert found.message == f"`seen` is R on `dp`, but differs between its ranks {moment}"


def test_a_tolerance_allows_rounding_and_no_more():
    assert refused(drifting, True, 0, 1e-6, mesh=DP)[0].notes[1] == "rank 3: another"
    run(drifting, Audit(tolerance=1e-4), 0, 1e-6, mesh=DP)
    found, _ = refused(drifting, Audit(tolerance=1e-4), 0, 1e-2, mesh=DP)
    assert 0.003 < float(found.notes[1].split("about ")[1].split()[0]) < 0.03


def test_a_sharded_optimizer_is_given_time_to_share_its_update():
    def step(mesh):
        model = linear(mesh)
        owned = [*model.parameters()][dist.get_rank()]
        optimizer = torch.optim.SGD([owned], lr=0.1)

        def share(*_):
            model.zero_grad()
            for owner, parameter in enumerate(model.parameters()):
                dist.broadcast(parameter.data, owner)

        optimizer.zero_grad = share
        with spmd.typecheck(audit=True):
            train(mesh, model, optimizer, steps=3)
        return model[0].bias.tolist()

    first, second = run(step, mesh={"dp": 2})
    assert first == second


def test_what_only_some_ranks_compute_is_unverified_and_no_alarm():
    def step(mesh):
        with spmd.typecheck(on_error="raise", audit=True) as findings:
            for value in range(dist.get_rank(), 3):
                spmd.assert_type(torch.tensor(value), R)
            counted = spmd.all_reduce(torch.tensor(dist.get_rank() + 1.0), "tp", dst=R)
        return counted.item(), [region.reason for region in findings.summary.unverified]

    results = run(step, mesh=DP_TP)
    assert [count for count, _ in results] == [3, 3, 7, 7]
    assert "some values were not seen on every rank of `tp`" in results[0][1]


def test_a_collecting_block_goes_on_and_every_rank_learns_of_the_difference():
    def step(mesh):
        with spmd.typecheck(on_error="collect", audit=True) as findings:
            train(mesh, linear(mesh, seed=dist.get_rank() // 2), steps=3)
        return [(found.code, found.notes[:2]) for found in findings.diagnostics]

    expected = [("SPMD601", ("ranks 0-1: one value", "ranks 2-3: another"))]
    assert run(step, mesh=DP) == [expected] * 4


def test_the_replicas_of_a_dtensor_are_compared():
    def step(mesh, seed):
        from torch.distributed.tensor import DTensor, Replicate, Shard

        torch.manual_seed(seed * dist.get_rank())
        weight = nn.Parameter(DTensor.from_local(torch.randn(4), mesh, [Replicate(), Shard(0)]))
        with spmd.typecheck(audit=True):
            torch.optim.SGD([weight], lr=0.1).step()

    run(step, 0, mesh=DP_TP)
    assert refused(step, 1, mesh=DP_TP)[0].message.startswith("`weight` is replicated on `dp`")


def test_a_fake_group_is_not_passed_off_as_audited():
    with spmd.testing.fake_mesh(tp=2), spmd.typecheck(on_error="raise", audit=True) as findings:
        dist.all_reduce(spmd.assert_type(torch.rand(2), P))
    assert "nothing is audited on a fake process group" in str(findings.summary)


@pytest.mark.parametrize(
    "options", [{"every": 0}, {"tolerance": -1}, {"tolerance": float("nan")}, {"timeout": 0}]
)
def test_bad_settings_are_refused(options):
    with pytest.raises(ValueError, match=f"`{next(iter(options))}` must be"):
        Audit(**options)


def test_audit_takes_a_bool_or_settings():
    with pytest.raises(TypeError, match="`audit` must be"), spmd.typecheck(audit="yes"):
        pass
