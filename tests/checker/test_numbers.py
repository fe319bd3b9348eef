"""Values that leave their tensors, and come back to decide an update."""

import math

import numpy as np
import pytest
import torch
import torch.distributed as dist

import spmd_types as spmd
from spmd_types import I, R, V
from tests.checker.helpers import parameter, total, typed
from tests.helpers import refused


@pytest.fixture
def weight(checking, tp):
    """A replica with its summed gradient."""
    weight = parameter(R)
    total(weight * typed(V)).backward()
    dist.all_reduce(weight.grad, group=tp)
    return weight


def norm_of(x):
    squares = sum(each.square().sum().item() for each in x)
    return math.sqrt(squares)


def scale(weight, factor):
    weight.grad *= factor


def directly(weight, x):
    weight.grad.div_(float(x.norm()))


def under_its_own_test(weight, x):
    norm, factor = x.norm().item(), 1.0
    if norm > 1e9:
        factor = 1 / norm
    torch._foreach_mul_([weight.grad], factor)


def through_helpers(weight, x):
    factor = 1 / (norm_of(x) + 1e-6)
    scale(weight, factor)


@pytest.mark.parametrize("clip", [directly, under_its_own_test, through_helpers])
def test_a_local_number_may_not_scale_a_replica(weight, clip):
    with refused("SPMD107", "by a number that differs"):
        clip(weight, typed(V))
    clip(weight, typed(I))
    shard = parameter(V)
    total(shard).backward()
    clip(shard, typed(V))


def test_logging_costs_nothing(weight, checking, tp):
    uses_local, x = False, typed(V)
    local = x.norm().item()
    logged = {"norm": local}
    summed = torch.tensor(local)
    dist.all_reduce(summed, group=tp)
    norm = summed.item()
    if uses_local:
        norm = local
    if not math.isfinite(local):
        raise OverflowError(logged)
    weight.grad.div_(norm)
    local = 2.0
    weight.grad.mul_(local)
    torch.optim.SGD([weight]).step()
    assert checking.summary.parameters.verified == 1


@pytest.mark.parametrize("as_number", [False, True])
def test_a_schedule_may_not_follow_a_local_metric(weight, as_number):
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(torch.optim.SGD([weight]))
    for kind, code in ((R, None), (V, "SPMD107")):
        metric = typed(kind).mean()
        number = metric.item() / 2
        with refused(code):
            scheduler.step(number) if as_number else scheduler.step(metric)


def guarded(optimizer, x):
    if x.isfinite().all():
        optimizer.step()


def skipped(optimizer, x):
    largest = x.max().item()
    for _ in range(1):
        if largest > 1e9:
            continue
        optimizer.step()


@pytest.mark.parametrize("step", [guarded, skipped])
@pytest.mark.parametrize("kind", [R, V])
def test_a_step_that_one_rank_may_skip_is_unknown(weight, checking, step, kind):
    step(torch.optim.SGD([weight]), typed(kind))
    assert checking.summary.parameters.unknown == (kind is V)


def test_a_scaler_that_looked_before_the_sum_is_refused(checking, tp):
    weight, scaler = parameter(R), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD([weight])
    scaler.scale(total(weight * typed(V))).backward()
    scaler.unscale_(optimizer)
    dist.all_reduce(weight.grad, group=tp)
    with refused("SPMD107", "GradScaler"):
        scaler.step(optimizer)


def test_a_gradient_that_comes_back_from_numpy_is_unknown(checking):
    weight = parameter(R)
    total(weight * typed(V)).backward()
    assert spmd.has_local_type(torch.tensor(np.ones(2)))
    with torch.no_grad():
        weight -= torch.tensor(np.sign(weight.grad.numpy()))
    assert checking.summary.parameters.unknown == 1
