"""`spmd-types verify` as users call it. What it finds is tested through `testing.verify`."""

import json

import pytest

from tests.helpers import ROOT

EXAMPLE = str(ROOT / "examples" / "ddp.py")
SCRIPT = """\
import sys
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
data = torch.randn(100, 8, 64)
rows = int(sys.argv[1])
for batch in data:
    x = batch[rows * dist.get_rank() :][:rows]
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(x).float().square().sum()
    loss.backward()
    optimizer.step()  # HERE
    optimizer.zero_grad()
"""


def test_a_fault_is_named_in_every_output_and_no_profile_is_written(cli, tmp_path):
    outputs = ("--report", "report", "--record", "types.json")
    ran = cli("verify", "--nproc", "2", "--format", "json", *outputs, EXAMPLE, "--fault")
    assert (ran.status, ran.codes) == (1, ["SPMD611"])
    assert "`temperature`" in ran.diagnostics[0]["message"]
    assert ran.summary["parameters"] == {"trained": 5, "verified": 4, "wrong": 1, "unknown": 0}
    assert ran.summary["updates"] == 5
    assert "temperature" in (tmp_path / "report" / "index.html").read_text()
    assert not (tmp_path / "types.json").exists()


def test_the_manual_shows_what_a_correct_script_gets(cli, tmp_path):
    ran = cli("verify", "--nproc", "2", "--record", "types.json", EXAMPLE)
    assert ran.status == 0
    assert ran.out.strip() in (ROOT / "docs" / "verify.md").read_text()
    assert "temperature" in json.dumps(json.loads((tmp_path / "types.json").read_text()))


def test_a_module_is_compared_with_one_rank_and_the_finding_can_be_suppressed(cli):
    script = SCRIPT.replace("HERE", "spmd: ignore[SPMD621]")
    options = ("--nproc", "2", "--steps", "1", "--format", "json", "--reference-args", "8")
    ran = cli("verify", *options, "-m", "train", "4", files={"train.py": script})
    assert (ran.status, ran.codes) == (0, [])
    assert ran.summary["parameters"]["wrong"] == 2
    assert ran.summary["widened"] == ["bfloat16"]


SPAWNING = """\
import os, torch, torch.distributed as dist

def train(rank, size):
    os.environ.update(MASTER_ADDR="localhost", MASTER_PORT="12355")
    dist.init_process_group("nccl", rank=rank, world_size=size)
    torch.manual_seed(rank)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 2).to(rank))
    model(torch.randn(3, 4).to(rank)).square().mean().backward()
    torch.optim.SGD(model.parameters()).step()

torch.multiprocessing.spawn(train, args=(2,), nprocs=2)
"""


def test_a_script_may_spawn_its_own_ranks_and_name_their_address(cli):
    ran = cli("verify", "--nproc", 2, "--format", "json", "t.py", files={"t.py": SPAWNING})
    assert (ran.status, ran.codes, ran.summary["parameters"]["verified"]) == (0, [], 2)
    ran = cli("verify", "--nproc", 1, "t.py")
    assert ran.status == 2 and "spawns 2 ranks, but --nproc is 1" in ran.err


@pytest.mark.parametrize("command", [("verify", "--nproc"), ("check", "--world-size")])
def test_rpc_is_refused_by_name(cli, command):
    script = "from torch.distributed import rpc; rpc.init_rpc('worker', rank=0, world_size=1)"
    ran = cli(*command, 1, "t.py", files={"t.py": script})
    assert ran.status == 2 and "cannot be followed through torch.distributed.rpc" in ran.err


@pytest.mark.parametrize(("limit", "updates"), [("1e-6", 0), ("1e-4", 2)])
def test_a_tape_past_its_limit_verifies_nothing(cli, limit, updates):
    options = ("--nproc", "2", "--format", "json", "--tape-limit", limit)
    ran = cli("verify", *options, "train.py", "4", files={"train.py": SCRIPT})
    assert (ran.status, ran.codes, ran.summary["updates"]) == (0, ["SPMD706"], updates)
    assert ran.summary["parameters"] == {"trained": 2, "verified": 0, "wrong": 0, "unknown": 2}
    assert "the tape passed its limit" in ran.diagnostics[0]["notes"][0]
    assert ("--steps 2" in ran.diagnostics[0]["help"]) == bool(updates)


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ([EXAMPLE], "--nproc N"),
        (["--nproc", "2", "missing.py"], "there is no script missing.py"),
        (["--nproc", "2", "--steps", "0", EXAMPLE], "--steps must be at least 1"),
        (["--nproc", "2", "--tape-limit", "nan", EXAMPLE], "--tape-limit must be a positive"),
        (["--nproc", "2", "--reference-args", "'8", EXAMPLE], "no closing quotation"),
    ],
)
def test_bad_options_are_refused(cli, arguments, says):
    ran = cli("verify", *arguments)
    assert (ran.status, ran.out) == (2, "")
    assert says in ran.err


def test_the_readme_shows_what_is_found(cli, monkeypatch):
    command, *shown = (ROOT / "README.md").read_text().split("```")[1].splitlines()[1:]
    monkeypatch.chdir(ROOT)
    ran = cli(*command.split()[2:])
    assert ran.status == 1 and set(shown) <= set(ran.out.splitlines()), ran.out
