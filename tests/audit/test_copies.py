"""Copies that start equal and part, and shards that only start equal, on real ranks."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.algorithms.join import Join
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP

import spmd_types as spmd
from spmd_types._audit import Audit
from spmd_types._audit.copies import CopyWatcher
from spmd_types._audit.parting import find_parted, findings_for, sparing_local_steps
from spmd_types._checker.context import Checking
from spmd_types._core.diagnostics.verdict import Standing
from spmd_types._script.merge import merge_verdicts
from spmd_types.testing import run

BOTH = ["bias", "weight"]
CASES = {}


def case(*parted):
    return lambda body: CASES.setdefault(body.__name__, (body, sorted(parted))) and body


def batch():
    return torch.randn(4, 4) + dist.get_rank()


def train(model, loss=None, optimizer=None, steps=3, before=lambda: None, after=lambda: None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        (loss or (lambda: model(batch()).square().mean()))().backward()
        before()
        optimizer.step()
        optimizer.zero_grad()
        after()


def average_gradients(model, group=None):
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad, group=group)


class Summed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group):
        dist.all_reduce(x := x.clone(), group=group)
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad, None


@case(*BOTH)
def nothing_is_reduced(mesh):
    model = nn.Linear(4, 4)
    train(model, before=lambda: dist.all_reduce(torch.ones(3)))


@case()
def reduced_by_hand(mesh):
    model = nn.Linear(4, 4)
    train(model, before=lambda: average_gradients(model))


@case(*BOTH)
def updated_by_hand(mesh):
    model = nn.Linear(4, 4)
    model(batch()).square().sum().backward()
    for parameter in model.parameters():
        parameter.data.sub_(parameter.grad)


@case("scale")
def a_constant_outside_ddp_beside_a_gather(mesh):
    model, scale = DDP(nn.Linear(4, 4)), nn.Parameter(torch.ones(()))
    optimizer = torch.optim.SGD([*model.parameters(), scale], lr=0.01)
    train(model, lambda: Summed.apply(model(batch()) * scale, None).mean(), optimizer)


def skipping(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(2):
        model(batch()).square().mean().backward()
        if (step, dist.get_rank()) != (1, 1):
            optimizer.step()


@case(*BOTH)
def the_last_update_is_skipped(mesh):
    skipping(DDP(nn.Linear(4, 4)))


@case(*BOTH)
def the_last_update_is_skipped_under_hsdp(mesh):
    skipping(fully_shard(nn.Linear(4, 4), mesh=mesh))


@case()
def shards_of_zeros_under_fsdp(mesh):
    model = nn.Linear(4, 4)
    nn.init.zeros_(model.bias), nn.init.ones_(model.weight)
    train(fully_shard(model, mesh=mesh))


def tensor_parallel(mesh, reduces):
    model, tp = nn.Linear(4, 4), mesh.get_group("tp")
    loss = lambda: Summed.apply(model(batch()).tanh(), tp).square().mean()  # noqa: E731
    train(model, loss, before=lambda: reduces and average_gradients(model, mesh.get_group("dp")))


@case()
def shards_seeded_alike(mesh):
    tensor_parallel(mesh, True)


@case(*BOTH)
def shards_whose_copies_are_not_reduced(mesh):
    tensor_parallel(mesh, False)


@case()
def declared_to_vary(mesh):
    model = nn.Linear(4, 4)
    spmd.assert_type(list(model.parameters()), {"dp": spmd.V, "tp": spmd.V})
    train(model)


@case()
def stages_seeded_alike(mesh, unseen_on=None):
    model, rank = nn.Linear(4, 4), dist.get_rank()
    if rank == unseen_on:
        model.register_forward_hook(lambda module, x, y: spmd.no_typecheck(torch.tanh)(y) * 2)
    stage = pipelining.PipelineStage(model, rank, 4, torch.device("cpu"))
    schedule = pipelining.ScheduleGPipe(stage, 4, lambda y, target: (y - target).square().sum())
    schedule.step(*[batch()][rank:], **({"target": batch()} if rank == 3 else {}))
    torch.optim.SGD(model.parameters(), lr=0.1).step()


@case()
def a_gap_in_the_third_stage(mesh):
    stages_seeded_alike(mesh, unseen_on=2)


@case()
def stages_by_hand(mesh):
    model, rank, x = nn.Linear(4, 4), dist.get_rank() % 2, batch()
    peer = dist.get_rank() ^ 1
    if rank:
        dist.recv(x, peer)
        model(x.requires_grad_()).square().sum().backward()
        dist.send(x.grad, peer)
    else:
        dist.send((y := model(x)).detach(), peer)
        dist.recv(gradient := torch.empty(4, 4), peer)
        y.backward(gradient)
    average_gradients(model, mesh.get_group("dp"))
    torch.optim.SGD(model.parameters(), lr=0.1).step()


def zero(gathers, steps):
    model, rank = nn.Linear(4, 4, bias=False), dist.get_rank()
    for _ in range(steps):
        if gathers:
            dist.all_gather(list(model.weight.data), model.weight.data[rank].clone())
        model(batch()).square().mean().backward()
        average_gradients(model)
        model.weight.data[rank].sub_(model.weight.grad[rank], alpha=0.1)
        model.zero_grad()


@case()
def zero_between_its_step_and_its_gather(mesh):
    zero(True, 2), zero(True, 1)


@case("weight")
def zero_with_no_gather(mesh):
    zero(False, 2)


@case()
def pytorchs_zero(mesh):
    model = DDP(nn.Linear(4, 4))
    train(model, optimizer=ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1))


@case()
def local_sgd(mesh):
    model, steps = nn.Linear(4, 4), iter(range(3))

    def average():
        for parameter in model.parameters() if next(steps) == 1 else ():
            dist.all_reduce(parameter.data)

    train(model, after=average)


@case()
def uneven_inputs(mesh):
    with Join([model := DDP(nn.Linear(4, 4))]):
        train(model, steps=1 + dist.get_rank() % 2)


@case()
def one_rank_loads_other_weights_at_the_end(mesh):
    train(model := DDP(nn.Linear(4, 4)))
    if dist.get_rank() == 0:
        model.module.load_state_dict(nn.Linear(4, 4).state_dict())


def watch_all(mesh):
    found = {}
    for name, (body, _) in CASES.items():
        torch.manual_seed(0)
        watcher = CopyWatcher(Audit())
        options = {"on_error": "collect", "observers": lambda w=watcher: [w], "ambient": True}
        with Checking("permissive", **options) as findings:
            body(mesh)
        found[name] = watcher.result(), findings.summary.parameters
    return found


@pytest.fixture(scope="module")
def watched():
    return run(watch_all, mesh={"dp": 2, "tp": 2}, timeout=300)


def parted_in(watched, name):
    return find_parted({rank: each[name][0] for rank, each in enumerate(watched)}, 0)


@pytest.mark.parametrize("name", CASES)
def test_only_copies_are_reported(watched, name):
    assert all(each[name][0].by_name for each in watched)
    assert sorted(each.name for each in parted_in(watched, name)) == CASES[name][1]


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("nothing_is_reduced", []),
        ("shards_whose_copies_are_not_reduced", []),
        ("a_constant_outside_ddp_beside_a_gather", ["scale"]),
        ("the_last_update_is_skipped", BOTH),
    ],
)
def test_an_early_end_excuses_only_ranks_that_keep_no_weight_in_step(watched, name, wrong):
    courses = {rank: each[name][0] for rank, each in enumerate(watched)}
    _, kept = sparing_local_steps(watched[0][name][1], parted_in(watched, name), courses, 0)
    assert sorted(each.name for each in kept) == wrong


def test_one_cause_is_one_finding_with_its_own_advice(watched):
    [skipped] = findings_for(parted_in(watched, "the_last_update_is_skipped"), 0)
    assert "`weight` and `bias`" in skipped.message and "skip a step" in skipped.help
    assert "rank 1: another, after 1 update" in skipped.notes
    [unreduced] = findings_for(parted_in(watched, "shards_whose_copies_are_not_reduced"), 0)
    assert "ranks 0, 2" in unreduced.message and "average its gradient" in unreduced.help


@pytest.mark.parametrize(
    ("name", "verified"),
    [("pytorchs_zero", 2), ("shards_of_zeros_under_fsdp", 2), ("stages_seeded_alike", 8)],
)
def test_the_ranks_verdicts_merge(watched, name, verified):
    verdict = merge_verdicts([each[name][1] for each in watched], 4)
    assert (verdict.trained, verdict.verified) == (verified, verified), verdict.warning()


def test_a_gap_in_one_stage_reaches_those_before_it(watched):
    verdict = merge_verdicts([each["a_gap_in_the_third_stage"][1] for each in watched], 4)
    verified = [each.name for each in verdict.parameters if each.standing is Standing.VERIFIED]
    assert verified == ["weight (stage 3)", "bias (stage 3)"]
    assert len({each.doubt for each in verdict.parameters if each.doubt}) == 1
