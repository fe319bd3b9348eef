"""Recording a function on warm ranks, and checking it on a larger fake mesh."""

import json

import torch
import torch.distributed as dist

import spmd_types as spmd
from spmd_types._checker.context import Checking
from spmd_types._profiles.files import dumps
from spmd_types._profiles.record.conclude import infer
from spmd_types._profiles.record.recorder import ProfileRecorder
from spmd_types.testing import fake_mesh, run


def record(program, *args, **mesh):
    def traced(mesh):
        recorder = ProfileRecorder(exact=True)
        checking = Checking("permissive", observers=lambda: [recorder])
        with spmd.set_current_mesh(mesh), checking:
            program(mesh, *args)
        return recorder.result()

    return infer(dict(enumerate(run(traced, mesh=mesh or {"tp": 2}))))


def section(inferred, name, axis="tp"):
    (patterns,) = json.loads(dumps(inferred.profile))[name].values()
    return patterns[axis] if name == "losses" else {k: v[axis] for k, v in patterns.items()}


def signatures(inferred):
    return {
        (name.rpartition(".")[2], call): axes
        for name, versions in json.loads(dumps(inferred.profile))["functions"].items()
        for calls in versions.values()
        for call, axes in calls.items()
    }


def codes(inferred, program, *args, local=True, **mesh):
    """Of the findings on a larger mesh."""
    checking = spmd.typecheck(profile=inferred.profile, on_error="collect", local=local)
    with fake_mesh(**mesh or {"tp": 4}) as larger, checking as findings:
        program(larger, *args)
    assert findings.summary.ops_checked
    return [each.code for each in findings.diagnostics]


def train(model, loss_of, reduce=lambda name, grad: None, steps=2):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        loss_of().backward()
        for name, parameter in model.named_parameters():
            if parameter.grad is not None:
                reduce(name, parameter.grad)
        optimizer.step()
        optimizer.zero_grad()


class Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group):
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        grad = grad.clone()
        dist.all_reduce(grad, group=ctx.group)
        return grad, None


class Reduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group):
        x = x.clone()
        dist.all_reduce(x, group=group)
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad, None
