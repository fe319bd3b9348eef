"""Correct scripts that declare no type get no error, and their faults are still found."""

import pytest

PRELUDE = """
import sys, torch, torch.distributed as dist
import torch.distributed.nn.functional as differentiable
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
torch.manual_seed(1 + rank)
batches = (torch.randn(4, 4).cuda() for _ in range(6))
"""


@pytest.fixture
def script(cli):
    def run(command, source, *arguments):
        files = {"a.py": PRELUDE + source}
        options = ("--format", "json", "--timeout", 120)
        return cli(*command.split(), *options, "a.py", *arguments, files=files)

    return run


def assert_verified(ran):
    assert (ran.status, ran.codes) == (0, []), ran.out + ran.err
    assert ran.summary["parameters"]["verified"] == ran.summary["parameters"]["trained"] > 0


EXCHANGE = """
if "declared" in sys.argv:
    import spmd_types as spmd
    spmd.assert_type(model[0].weight, {dist.group.WORLD: spmd.R})
for x in batches:
    model[1](differentiable.all_to_all_single(torch.empty_like(x), model[0](x))).sum().backward()
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
    optimizer.step()
    optimizer.zero_grad()
"""


def test_only_a_script_with_types_must_say_which_loss_it_means(script):
    assert_verified(script("check --world-size 2", EXCHANGE))
    assert "SPMD202" in script("check --world-size 2 --ranks 0", EXCHANGE, "declared").codes


PAIRS = """
pair, _ = dist.new_subgroups(2)

class Mixing(nn.Module):
    def forward(self, x):
        whole = differentiable._all_gather_base(x.new_empty(8, 4), x, pair)
        swapped = differentiable.all_to_all([*torch.empty_like(x).chunk(2)], x.chunk(2), pair)
        summed = differentiable.reduce_scatter(x.new_empty(4, 4), (whole @ x).chunk(2), group=pair)
        gathered = torch.cat(differentiable.all_gather(x, pair))
        return (x + summed + torch.cat(swapped)) @ gathered.T

wrapped = DDP(nn.Sequential(model[0], Mixing(), nn.Unflatten(1, (2, 4)), model[1]))
for x in batches:
    wrapped(x).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.mark.parametrize("command", ["check --world-size 4", "verify --nproc 2 --steps 1"])
def test_differentiable_collectives_on_a_part_of_ddps_group(script, command):
    assert_verified(script(command, PAIRS))


AFTER_DDP = """
wrapped = DDP(model)
for x in batches:
    with wrapped.no_sync() if "by hand" in sys.argv else torch.enable_grad():
        wrapped(x).sum().backward()
    if "by hand" in sys.argv:
        logged = model[0].weight.grad.norm()
    if "again" in sys.argv or "by hand" in sys.argv:
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
    optimizer.step()
    optimizer.zero_grad()
    assert "raise" not in sys.argv
"""


def test_inference_overrules_what_ddp_was_taken_to_give(script):
    assert_verified(script("check --world-size 2 --steps 1", AFTER_DDP, "by hand"))


def test_a_fault_that_both_find_keeps_the_code_that_types_give_it(script):
    unsummed = AFTER_DDP.replace("dist.all_reduce(parameter.grad)", "pass").replace(".norm()", "")
    assert script("check --world-size 2 --steps 1", unsummed, "by hand").codes == ["SPMD201"]


def test_a_fault_that_only_types_find_is_kept(script):
    assert script("check --world-size 2 --steps 1", AFTER_DDP, "again").codes == ["SPMD111"]


def test_a_run_that_fails_verifies_nothing(script):
    ran = script("check --world-size 2", AFTER_DDP, "raise")
    assert (ran.status, ran.codes) == (2, [])
    assert ran.summary["parameters"] == {"trained": 4, "verified": 0, "wrong": 0, "unknown": 4}


REDUCED_LOSS = """
for x in batches:
    loss = model(x).square().mean()
    dist.all_reduce(loss)
    loss /= world
    (loss.sqrt() if "root" in sys.argv else loss).backward()
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
    optimizer.step()
    optimizer.zero_grad()
"""


def test_a_loss_may_be_averaged_in_place_if_nothing_more_is_computed_from_it(script):
    assert_verified(script("check --world-size 2", REDUCED_LOSS))
    assert "SPMD208" in script("check --world-size 2", REDUCED_LOSS, "root").codes


POST_LOCAL = """
from torch.distributed.algorithms.model_averaging.utils import average_parameters

node, nodes = dist.new_subgroups()
assert (node.size(), len(nodes)) == (8, 2)
wrapped = DDP(model)
for x in batches:
    wrapped(x).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    average_parameters(model.parameters(), None)
"""


def test_pytorchs_own_parts_of_local_sgd(script):
    assert_verified(script("check --world-size 16", POST_LOCAL))


LOCAL_STEPS = """
for step, x in enumerate(batches, 1):
    loss = model(x).square().mean()
    loss.backward()
    logged = loss.detach().clone()
    dist.all_reduce(logged, async_op=True).wait()
    logged /= world
    optimizer.step()
    optimizer.zero_grad()
    for parameter in model.parameters() if step == 6 else ():
        dist.all_reduce(parameter.data, dist.ReduceOp.AVG)
"""
STOPPED = "run --nproc 2 --device cpu --check-steps 1 --check-every 3 --steps 4"


def test_a_stop_between_two_averages_is_no_error_and_waits_are_seen_on_coming_back(script):
    ran = script(STOPPED, LOCAL_STEPS)
    assert (ran.status, ran.codes, ran.summary["checked_steps"]) == (0, ["SPMD706"], [1, 3])
    assert "differ where checking ended" in ran.diagnostics[0]["notes"][0]


ONE_TRAINS = """
for x in batches:
    dist.broadcast(x, 1)
    if rank == 0:
        model(x).sum().backward()
        optimizer.step()
"""


def test_a_rank_that_is_stopped_is_not_missing(script):
    ran = script("run --nproc 2 --device cpu --steps 2", ONE_TRAINS)
    assert (ran.status, ran.codes) == (0, ["SPMD706"])
