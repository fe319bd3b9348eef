"""Scripts that were written for CUDA and NCCL, on real ranks that have neither."""

import json

import pytest
import torch

from spmd_types._cli.main import main
from tests.script import gpu_cases

TRAINING = """
import os, sys, torch, torch.distributed as dist
from torch import nn

rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(rank)
dist.init_process_group("nccl", device_id=torch.device("cuda", rank))
torch.manual_seed(0)
model = nn.Sequential(
    nn.Linear(4, 8, bias=False), nn.SyncBatchNorm(8), nn.RReLU(), nn.Dropout(), nn.Linear(8, 2)
).cuda()
torch.cuda.manual_seed(rank)
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
scaler = torch.amp.GradScaler(init_scale=4)
for _ in range(2):
    with torch.autocast("cuda"):
        loss = torch.compile(model)(torch.randn(6, 4, device="cuda")).square().mean()
    scaler.scale(loss).backward()
    for name, weight in model.named_parameters():
        dist.all_reduce(weight.grad, dist.ReduceOp.SUM if name in sys.argv else dist.ReduceOp.AVG)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
"""
RING = """
import torch, torch.distributed as dist, torch.nn.functional as F
from torch.distributed.tensor.experimental import context_parallel

mesh = dist.init_device_mesh("cuda", (2,))
torch.manual_seed(0)
model = torch.nn.Linear(4, 12, bias=False).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
x = torch.randn(1, 2, 8, 4, device="cuda")
with context_parallel(mesh, buffers=[x], buffer_seq_dims=[2]):
    F.scaled_dot_product_attention(*model(x).chunk(3, -1), is_causal=True).square().sum().backward()
dist.all_reduce(model.weight.grad)
optimizer.step()
with torch.no_grad(), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    model(x)
graph.replay()
graph.replay()
optimizer.step()
"""


@pytest.fixture(scope="module")
def endings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        assert main(["run", "--device=cpu", "--gpu=v100", "--nproc=2", gpu_cases.__file__]) == 0
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("name", gpu_cases.CASES)
def test_as_on_gpus(name, endings):
    if name == "masked_attention_on_dtensors" and torch.__version__ < "2.12":
        pytest.skip("this DTensor refuses a backward that leaves out the mask's gradient")
    assert not any(each[name] for each in endings), "\n".join(each[name] for each in endings)


def test_verify_sees_the_calls_that_the_script_made(cli):
    arguments = ("verify", "--nproc", 2, "--format", "json", "train.py", "4.bias")
    ran = cli(*arguments, files={"train.py": TRAINING})
    assert ran.status == 1, ran.err
    assert ran.codes == ["SPMD611"]
    standings = {each["name"]: each["standing"] for each in ran.summary["trained_parameters"]}
    assert standings.pop("4.bias") == "wrong" and set(standings.values()) == {"verified"}


def test_run_stands_in_only_when_asked(cli):
    script = "import torch; print('GPUs:', torch.cuda.device_count())"
    ran = cli("run", "--nproc", 1, "count.py", files={"count.py": script})
    assert f"GPUs: {torch.cuda.device_count()}" in ran.out


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_real_gpus_are_asked_for_in_vain(cli):
    ran = cli("verify", "--device", "cuda", "--nproc", 2, "train.py", files={"train.py": ""})
    assert ran.status == 2 and "PyTorch finds no GPU" in ran.err


def test_a_card_is_only_pretended_on_the_cpu(cli):
    ran = cli("run", "--gpu", "H100", "--nproc", 2, "train.py", files={"train.py": ""})
    assert ran.status == 2 and "--device cpu" in ran.err


def test_ring_attention_is_verified_up_to_the_replay_of_a_graph(cli):
    ran = cli("verify", "--nproc", 2, "--format", "json", "ring.py", files={"ring.py": RING})
    summary = ran.assert_clean().summary
    assert (summary["updates"], summary["parameters"]["verified"]) == (1, 1)
    assert any("CUDA graph" in each["reason"] for each in summary["unverified"])
