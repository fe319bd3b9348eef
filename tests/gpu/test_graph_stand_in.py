"""`check` and `verify` on a script that replays graphs, with no GPU."""

import pytest

SCRIPT = """
import sys, torch, torch.distributed as dist

dist.init_process_group("nccl")
torch.cuda.set_device(dist.get_rank())
torch.manual_seed(0)
model = torch.nn.Linear(4, 2, bias=False).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
torch.manual_seed(1 + dist.get_rank())
x = torch.randn(8, 4, device="cuda")

model(x).square().sum().backward()
dist.all_reduce(model.weight.grad)
optimizer.step()
optimizer.zero_grad(set_to_none=False)

with torch.cuda.graph(backward := torch.cuda.CUDAGraph()):
    model(x).square().sum().backward()
update = optimizer.step
if "two" in sys.argv:
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        optimizer.step()
    update = graph.replay
if "cleared" in sys.argv:
    optimizer.zero_grad(set_to_none=False)
for step in range(9):
    backward.replay()
    if "never" not in sys.argv and not (step and "once" in sys.argv):
        dist.all_reduce(model.weight.grad)
    update()
    optimizer.zero_grad(set_to_none=False)
"""


CHECK, VERIFY = "check --world-size 2", "verify --nproc 2"


@pytest.mark.parametrize(
    ("command", "form", "steps", "code", "standing"),
    [
        (VERIFY, "right", 2, None, "verified"),
        (VERIFY, "never", 2, "SPMD611", "wrong"),
        (VERIFY, "once", 3, "SPMD706", "unknown"),
        (CHECK, "right", 2, None, "verified"),
        (CHECK, "never", 2, "SPMD611", "wrong"),
        (CHECK, "once", 3, "SPMD706", "unknown"),
        (CHECK, "two", 3, "SPMD706", "unknown"),
        (CHECK, "cleared", 3, "SPMD706", "unknown"),
    ],
)
def test_only_the_replay_after_a_capture_is_judged(cli, command, form, steps, code, standing):
    arguments = (*command.split(), "--steps", steps, "--format", "json", "a.py", form)
    ran = cli(*arguments, files={"a.py": SCRIPT})
    assert ran.codes == [code] * bool(code), ran.out + ran.err
    assert ran.summary["parameters"][standing] == 1
    if standing == "unknown":
        assert "turn CUDA graphs off" in ran.diagnostics[0]["help"]
