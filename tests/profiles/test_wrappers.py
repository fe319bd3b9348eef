"""A profile that was recorded under one wrapper types the model under any other."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable.replicate import replicate
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel

import spmd_types as spmd
from spmd_types.testing import fake_mesh
from tests.profiles.recording import Copy, Reduce, codes, record, section

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")


class Model(nn.Module):
    def __init__(self, tp, enters=True):
        super().__init__()
        torch.manual_seed(0)
        self.tp, self.enters, self.first = tp, enters, nn.Sequential(nn.Linear(4, 4), nn.Tanh())
        torch.manual_seed(1 + tp.rank())
        self.up, self.down = nn.Linear(4, 6), nn.Parameter(torch.randn(6, 4))

    def forward(self, x):
        x = Copy.apply(self.first(x), self.tp) if self.enters else self.first(x)
        return Reduce.apply(self.up(x).tanh() @ self.down, self.tp)


class Engine(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, *args, **kwargs):
        return self.module(*args, **kwargs)


def ddp(model, dp):
    return DistributedDataParallel(model, process_group=dp.get_group())


def fsdp1(model, dp, **options):
    options |= {"process_group": dp.get_group(), "device_id": torch.device("cpu")}
    model.first[0] = FullyShardedDataParallel(model.first[0], **options)
    return FullyShardedDataParallel(model, **options)


def fsdp2(model, dp):
    model.first[0] = fully_shard(checkpoint_wrapper(model.first[0]), mesh=dp)
    fully_shard(model.up, mesh=dp)
    return fully_shard(model, mesh=dp)


def nested(model, dp):
    model.first = torch.compile(checkpoint_wrapper(model.first), backend="eager")
    return Engine(torch.compile(ddp(model, dp), backend="eager"))


WRAPPERS = {
    "none": lambda model, dp: model,
    "ddp": ddp,
    "replicate": lambda model, dp: replicate(model, device_mesh=dp),
    "fsdp1": fsdp1,
    "fsdp1, original parameters": functools.partial(fsdp1, use_orig_params=True),
    "fsdp2": fsdp2,
    "nested": nested,
}


def program(mesh, wrapper, enters=True):
    model = WRAPPERS[wrapper](Model(mesh.get_group("tp"), enters), mesh["dp"])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(9 + mesh["dp"].get_local_rank())
    for _ in range(2):
        model(torch.randn(3, 4)).square().mean().backward()
        for parameter in model.parameters() if wrapper == "none" else ():
            dist.all_reduce(parameter.grad, group=mesh.get_group("dp"))
        optimizer.step()
        optimizer.zero_grad()


@pytest.fixture(scope="module")
def plain():
    inferred = record(program, "none", dp=2, tp=2)
    assert section(inferred, "parameters")["first.0:Linear.weight"] == "I"
    assert section(inferred, "parameters")["down"] == "S(0)"
    return inferred


@pytest.mark.parametrize("wrapper", list(WRAPPERS)[1:])
def test_a_wrapper_changes_no_key(plain, wrapper):
    inferred = record(program, wrapper, dp=2, tp=2)
    assert not inferred.diagnostics and inferred.profile == plain.profile
    assert codes(plain, program, wrapper, dp=4, tp=4) == []
    assert codes(plain, program, wrapper, False, dp=4, tp=4)[0] == "SPMD102"


def test_the_keys_of_version_1_that_spell_out_a_wrapper_still_apply():
    with fake_mesh(dp=2) as mesh:
        model = fully_shard(nn.Linear(4, 4), mesh=mesh)
        inputs = {f"{type(model).__module__}.FSDPLinear": {"(input)": {"dp": "V"}}}
        with spmd.typecheck(profile={"spmd-types-profile": 1, "axes": ["dp"], "inputs": inputs}):
            assert spmd.get_axis_local_type(model(torch.randn(4)), "dp") is spmd.V
