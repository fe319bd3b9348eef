"""Pipelines that are made by hand, and ranks that run several stages."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleLoopedBFS

import spmd_types as spmd
from spmd_types._profiles.profile import Stage
from spmd_types.testing import fake_mesh
from tests.profiles.recording import record


def by_hand(mesh, reduces=True):
    """The last stage has an expert for each rank of `dp`, under the name of the others' copies."""
    pp, dp = mesh.get_group("pp"), mesh.get_group("dp")
    at, is_last = pp.rank(), pp.rank() == pp.size() - 1
    torch.manual_seed(at + 10 * is_last * dp.rank())
    model = nn.Linear(4, 4, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(100 + dp.rank())
    for _ in range(2):
        x, grad = torch.randn(3, 4), torch.empty(3, 4)
        if at:
            dist.recv(x, group=pp, group_src=at - 1)
        y = model(x.requires_grad_(at > 0))
        if is_last:
            y.square().mean().backward()
        else:
            dist.send(y.detach(), group=pp, group_dst=at + 1)
            dist.recv(grad, group=pp, group_src=at + 1)
            y.backward(grad)
        if at:
            dist.send(x.grad, group=pp, group_dst=at - 1)
        if reduces and not is_last:
            dist.all_reduce(model.weight.grad, group=dp)
        optimizer.step()
        optimizer.zero_grad()


def weights(profile, axis):
    owner = "torch.nn.modules.linear.Linear"
    return {s: set(tree["parameters"][owner]["weight"][axis]) for s, tree in profile.stages.items()}


@pytest.mark.parametrize(("rank", "faulty"), [(0, ["SPMD201"]), (63, [])])
def test_a_pipeline_by_hand_is_known_by_its_one_loss(rank, faulty):
    inferred = record(by_hand, pp=2, dp=2)
    assert not inferred.diagnostics and not inferred.profile.conflicts()
    assert weights(inferred.profile, "dp") == {Stage("pp", 0, 2): {"R"}, Stage("pp", 1, 2): {"V"}}
    for reduces, wanted in ((True, []), (False, faulty)):
        checking = spmd.typecheck(profile=inferred.profile, on_error="collect")
        with fake_mesh(rank=rank, pp=4, dp=16) as mesh, checking as findings:
            by_hand(mesh, reduces)
        assert [each.code for each in findings.diagnostics] == wanted


def looped(mesh):
    pp, dp = mesh.get_group("pp"), mesh.get_group("dp")
    stages = []
    for number in (pp.rank(), pp.rank() + 2):
        torch.manual_seed(number + 10 * (number == 2) * dp.rank())
        model = nn.Linear(4, 4, bias=False)
        stages.append(PipelineStage(model, number, 4, torch.device("cpu"), group=pp))
    torch.manual_seed(100 + dp.rank())
    schedule, x = ScheduleLoopedBFS(stages, 2, loss_fn=nn.functional.mse_loss), torch.randn(4, 4)
    schedule.step(target=x) if pp.rank() else schedule.step(x)


def test_two_stages_of_one_rank_are_kept_apart():
    found = weights(record(looped, pp=2, dp=2).profile, "dp")
    assert found == {Stage("pp", at, 4): {kind} for at, kind in enumerate("RRVR")}
