import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

import spmd_types as spmd
from spmd_types import I, P, R, S, V
from spmd_types.testing import fake_mesh, run
from tests.helpers import refused


class Layer(nn.Module):
    def __init__(self, declares=True, fault=None):
        super().__init__()
        self.linear, self.declares, self.fault = nn.Linear(4, 4), declares, fault

    def forward(self, x):
        if self.declares:
            spmd.assert_type(x, {"dp": S(0)})
        if self.fault == "forward":
            return spmd.reinterpret(self.linear(x), "dp", src=V, dst=P).tanh()
        return self.linear(x).tanh()


def summed_loss(output, target):
    loss = (output - target).square().sum()
    return spmd.assert_type(loss, {"dp": P})


def batch():
    return spmd.assert_type(torch.randn(8, 4), {"dp": S(0)})


def step(schedule, stages):
    inputs = [batch()] if stages[0].is_first else []
    has_loss = any(stage.is_last for stage in stages)
    return schedule.step(*inputs, target=batch() if has_loss else None)


def shapes(index, rows):
    x = torch.empty(rows, 4, requires_grad=True)
    return {"input_args": x if index else x.detach(), "output_args": x}


def stage_alone(mesh, layer):
    index, group = mesh.get_local_rank("pp"), mesh.get_group("pp")
    stage = pipelining.PipelineStage(layer, index, 3, "cpu", group=group, **shapes(index, 4))
    step(pipelining.ScheduleGPipe(stage, 2, loss_fn=summed_loss), [stage])


@pytest.mark.parametrize(
    ("index", "axes", "local"),
    [(index, "dp", local) for index in range(3) for local in (True, False)]
    + [(0, ("pp", "dp"), True), (1, ("pp", "dp"), True)],
)
@pytest.mark.parametrize("reduces", [True, False])
def test_a_stage_by_itself(index, axes, local, reduces):
    with fake_mesh(pp=3, dp=2, rank=2 * index) as mesh, spmd.set_current_mesh(mesh[axes]):
        layer = spmd.annotate(Layer(), {"*": {"dp": R}})
        with spmd.typecheck(local=local):
            stage_alone(mesh, layer)
            for parameter in layer.parameters() if reduces else ():
                dist.all_reduce(parameter.grad, group=mesh.get_group("dp"))
            with refused(None if reduces else "SPMD201"):
                torch.optim.SGD(layer.parameters()).step()


def test_errors_come_out_of_the_stage_as_they_are():
    with fake_mesh(pp=3, dp=2, rank=2) as mesh, spmd.set_current_mesh(mesh["dp"]):
        layer = spmd.annotate(Layer(fault="forward"), {"*": {"dp": R}})
        with spmd.typecheck(), refused("SPMD103"):
            stage_alone(mesh, layer)


def test_an_undeclared_input_is_unverified():
    with fake_mesh(pp=3, dp=2, rank=2) as mesh, spmd.set_current_mesh(mesh["dp"]):
        layer = spmd.annotate(Layer(declares=False), {"*": {"dp": I}})
        with spmd.typecheck(on_error="collect") as found:
            stage_alone(mesh, layer)
    assert not found.diagnostics
    assert "does not declare the type of its input" in str(found.summary)


def _train(mesh, name, wrapper):
    rank, dp = mesh.get_local_rank("pp"), mesh.get_group("dp")
    is_single = name in ("GPipe", "1F1B")
    indices = [rank] if is_single else [rank, 3 - rank] if "ZBV" in name else [rank, rank + 2]
    stages, parameters = [], []
    for index in indices:
        layer = Layer()
        if wrapper == "ddp":
            layer = DDP(layer, process_group=dp)
        elif wrapper == "fsdp":
            fully_shard(layer, mesh=mesh["dp"])
        else:
            spmd.annotate(layer, {"*": {"dp": R}})
        parameters += layer.parameters()
        count, group = 2 * len(indices), mesh.get_group("pp")
        given = shapes(index, 2) if wrapper == "ddp" else {}  # DDP cannot run to infer them.
        stages.append(pipelining.PipelineStage(layer, index, count, "cpu", group=group, **given))
    schedule_class = getattr(pipelining, f"Schedule{name}")
    schedule = schedule_class(stages[0] if is_single else stages, 4, loss_fn=summed_loss)
    optimizer = torch.optim.SGD(parameters, lr=0.1)
    for _ in range(2):
        step(schedule, stages)
        for parameter in parameters if wrapper == "by hand" else ():
            dist.all_reduce(parameter.grad, group=dp)
        optimizer.step()
        optimizer.zero_grad()
    return parameters[0].to_local() if wrapper == "fsdp" else parameters[0]


def _train_twins(mesh, name, wrapper):
    weights = []
    with spmd.set_current_mesh(mesh["dp"]):
        for checking in (contextlib.nullcontext(), spmd.typecheck(on_error="collect")):
            torch.manual_seed(0)
            with checking as found:
                weights.append(_train(mesh, name, wrapper))
    return [(d.code, str(d)) for d in found.diagnostics], torch.equal(*weights)


@pytest.mark.parametrize(
    ("name", "wrapper"),
    [
        ("GPipe", "ddp"),
        ("1F1B", "fsdp"),
        ("1F1B", None),
        ("Interleaved1F1B", "by hand"),
        ("InterleavedZeroBubble", "by hand"),
        ("InterleavedZeroBubble", None),
        ("ZBVZeroBubble", "fsdp"),
    ],
)
def test_schedules_on_real_ranks(name, wrapper):
    if "ZBV" in name and torch.__version__ < "2.13":
        pytest.skip("this schedule has a rank send to itself, which gloo cannot do")
    for found, unchanged in run(_train_twins, name, wrapper, mesh={"pp": 2, "dp": 2}):
        assert {code for code, _ in found} == (set() if wrapper else {"SPMD201"}), found
        assert unchanged
