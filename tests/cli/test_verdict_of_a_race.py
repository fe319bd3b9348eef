"""No command verifies a parameter whose gradient is read while a collective may be writing it."""

import pytest

SCRIPT = """\
import torch, torch.distributed as dist, spmd_types as spmd
dist.init_process_group("gloo")
world = dist.group.WORLD
weight = spmd.assert_type(torch.nn.Parameter(torch.ones(2)), {world: spmd.R})
x = spmd.assert_type(torch.ones(2) + dist.get_rank(), {world: spmd.V})
spmd.assert_type((weight * x).sum(), {world: spmd.P}).backward()
work = dist.all_reduce(weight.grad, async_op=True)
dist.barrier()  # On gloo the sum is now over, so the values are the same in every run.
torch.optim.SGD([weight]).step()
work.wait()
"""


@pytest.mark.parametrize("command", ["check", "run", "verify"])
def test_a_gradient_that_was_not_waited_for(cli, command):
    ran = cli(command, "--format", "json", "--nproc-per-node", 2, "a.py", files={"a.py": SCRIPT})
    assert ran.codes == ["SPMD210"]
    assert (ran.summary["parameters"]["verified"], ran.summary["parameters"]["unknown"]) == (0, 1)
