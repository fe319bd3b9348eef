"""`spmd-types run`, by itself and under torchrun."""

import contextlib
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import spmd_types
from spmd_types._cli.main import main
from spmd_types._script import job as script_job

# It has no `typecheck`, and sets no mesh.
SCRIPT = """
import contextlib, os, signal, sys, torch, torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
import spmd_types as spmd

def train(faults):
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("dp",))
    rank = dist.get_rank()
    is_last = rank == mesh.size() - 1
    torch.manual_seed(is_last and "seed" in faults)
    model = torch.nn.Linear(4, 4, bias=False)
    spmd.assert_type(model.weight, {"dp": spmd.R})
    x = spmd.assert_type(torch.randn(2, 4) + rank, {"dp": spmd.V})
    loss = spmd.assert_type(model(x).sum(), {"dp": spmd.P})
    loss.backward()
    if is_last and "type" in faults:
        spmd.assert_type(x * 1, spmd.P).exp()
    if is_last and "raise" in faults:
        raise KeyError("planted")
    if is_last and "kill" in faults:
        os.kill(os.getpid(), signal.SIGKILL)
    if not (is_last and "skip" in faults):
        dist.all_reduce(model.weight.grad)
        torch.optim.SGD(model.parameters()).step()
    print("trained", rank)
    dist.destroy_process_group()

if __name__ == "__main__":
    train(sys.argv[1:])
"""
# The store would listen on every interface, were it not for this one that torchrun then shares.
FIRST_NODE = """
import sys, torch.distributed as dist, torch.distributed.run
port, descriptor, *arguments = sys.argv[1:]
store = dist.TCPStore("127.0.0.1", int(port), is_master=True, multi_tenant=True,
                      wait_for_workers=False, master_listen_fd=int(descriptor))
torch.distributed.run.main(arguments)
"""
ENVIRONMENT = {
    **os.environ,
    "PYTHONPATH": str(Path(spmd_types.__file__).parents[1]),
    "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    "OMP_NUM_THREADS": "1",
}


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(SCRIPT)
    return "train.py"


@pytest.fixture
def run(script, capfd):
    def command(*faults, target=(script,)):
        status = main(["run", "--nproc", "2", "--format", "json", *target, *faults])
        output, errors = capfd.readouterr()
        return status, json.loads(output), errors

    return command


def places(report):
    lines = SCRIPT.splitlines()
    return [(each["code"], lines[each["line"] - 1].strip()) for each in report["diagnostics"]]


@pytest.mark.parametrize("target", [["train.py"], ["-m", "train"]])
def test_a_correct_script_passes(target, run):
    status, report, errors = run("--format", "its-own", target=target)
    assert (status, report["diagnostics"]) == (0, [])
    counts = [report["summary"][key] for key in ("ranks", "collectives_matched", "values_compared")]
    assert counts == [2, 1, 2]
    assert report["summary"]["parameters"] == {
        "trained": 1,
        "verified": 1,
        "wrong": 0,
        "unknown": 0,
    }
    assert errors.count("trained") == 2


def test_findings_of_all_ranks_are_merged(run):
    status, report, _ = run("seed", "type")
    assert status == 1
    assert places(report) == [
        ("SPMD601", 'spmd.assert_type(model.weight, {"dp": spmd.R})'),
        ("SPMD103", "spmd.assert_type(x * 1, spmd.P).exp()"),
    ]
    assert report["diagnostics"][1]["notes"][-1] == "on rank 1"


def test_a_hang_is_a_finding(run):
    status, report, _ = run("skip")
    assert (status, places(report)) == (1, [("SPMD603", "dist.all_reduce(model.weight.grad)")])


def test_a_script_that_fails_shows_its_own_traceback_once(run):
    status, report, errors = run("raise")
    assert (status, report["diagnostics"], report["summary"]["failed"]) == (2, [], True)
    assert errors.startswith("the script failed on rank 1:\nTraceback (most recent call last):\n")
    assert errors.count("File ") == 2
    assert "KeyError: 'planted'" in errors


def test_a_rank_killed_in_mid_step(run):
    status, report, errors = run("kill")
    assert (status, places(report)) == (2, [("SPMD603", "dist.all_reduce(model.weight.grad)")])
    assert report["diagnostics"][0]["message"].startswith("rank 1 ended without coming to")
    assert "rank 1 died without raising an exception: it was killed by SIGKILL" in errors


def test_ranks_that_wait_for_one_that_never_started_are_ended(run, monkeypatch):
    monkeypatch.setattr(script_job, "_GRACE_SECONDS", 0.5)
    Path("early.py").write_text(
        "import os, sys, torch.distributed as dist\n"
        "sys.exit(3) if os.environ['RANK'] == '1' else dist.init_process_group('gloo')\n"
    )
    status, _, errors = run(target=["early.py"])
    assert status == 2
    assert "the script failed on rank 1:\nexited with status 3" in errors


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["train.py"], "give --nproc N"),
        (["--nproc", "0", "train.py"], "--nproc must be from 1 to 128"),
        (["--nproc", "2", "absent.py"], "there is no script absent.py"),
        (["--nproc", "2", "--every", "0", "train.py"], "--every must be a positive"),
    ],
)
def test_bad_usage(arguments, words, script, capsys):
    assert main(["run", *arguments]) == 2
    assert words in capsys.readouterr().err


def on_two_nodes(*command):
    """The exit status, output and errors of each of two launchers, which have one rank each."""
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        port, descriptor = listener.getsockname()[1], listener.fileno()
        launchers = [["-c", FIRST_NODE, port, descriptor], ["-m", "torch.distributed.run"]]
        job = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
        nodes = []
        for node, launcher in enumerate(launchers):
            words = [
                sys.executable,
                *launcher,
                *job,
                "--local-addr=127.0.0.1",
                f"--node-rank={node}",
            ]
            process = subprocess.Popen(
                [*map(str, words), *command],
                env=ENVIRONMENT,
                pass_fds=[descriptor] if node == 0 else [],
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
            stack.callback(process.terminate)
            nodes.append(process)
        listener.close()
        outputs = [process.communicate(timeout=300) for process in nodes]
        return [(process.returncode, *texts) for process, texts in zip(nodes, outputs, strict=True)]


def test_two_nodes_pass_an_audit_that_the_script_asks_for(script):
    Path("audited.py").write_text(
        "import spmd_types as spmd, train\n"
        "spmd.set_current_mesh({'dp': spmd.MeshAxis.of(2, 1)})(\n"
        "    spmd.typecheck('permissive', audit=True)(train.train))([])\n"
    )
    results = on_two_nodes("audited.py")
    assert [result[:2] for result in results] == [(0, "trained 0\n"), (0, "trained 1\n")], results


def test_two_nodes_catch_a_planted_fault_in_one_report(script):
    first, second = on_two_nodes("-m", "spmd_types", "run", "--format", "json", script, "seed")
    assert (first[0], second[0], second[1]) == (1, 1, ""), second[2]
    assert places(json.loads(first[1])) == [
        ("SPMD601", 'spmd.assert_type(model.weight, {"dp": spmd.R})')
    ]


RESTARTED = """
import os, signal, time, train
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
train.train(["type"] if attempt == 0 else [])
if attempt == 0:
    if os.environ["RANK"] == "1":
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(600)
"""


def test_under_torchrun_each_attempt_reports_what_it_found_however_it_ends(script):
    # PyTorch's own keys must differ between attempts too, if the store outlives them.
    prelude = (
        "import os, torch.distributed as dist\n"
        "store, rank, size = next(dist.rendezvous('env://'))\n"
        "store = dist.PrefixStore(os.environ['TORCHELASTIC_RESTART_COUNT'], store)\n"
        "dist.init_process_group('gloo', store=store, rank=rank, world_size=size)\n"
    )
    Path("restarted.py").write_text(prelude + RESTARTED)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port, descriptor = listener.getsockname()[1], listener.fileno()
        job = f"--nproc-per-node=2 --max-restarts=1 --master-addr=127.0.0.1 --master-port={port}"
        command = f"{job} --local-addr=127.0.0.1 -m spmd_types run restarted.py".split()
        ran = subprocess.run(
            [sys.executable, "-c", FIRST_NODE, str(port), str(descriptor), *command],
            env=ENVIRONMENT,
            pass_fds=[descriptor],
            capture_output=True,
            text=True,
            timeout=300,
        )
    verdicts = [line for line in ran.stdout.splitlines() if line.startswith(("Found", "No find"))]
    assert verdicts == ["Found 1 error before the run failed.", "No findings."], ran.stderr
    assert ran.returncode == 0


TEARDOWN = """
import torch, torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate

mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("pp", "dp"))["dp"]
weight = torch.nn.Parameter(DTensor.from_local(torch.ones(4), mesh, [Replicate()]))
weight.sum().backward()
torch.optim.SGD([weight], lr=0.1 + dist.get_rank()).step()
dist.destroy_process_group()
"""


def test_the_last_update_is_compared_after_the_groups_are_destroyed(run):
    Path("teardown.py").write_text(TEARDOWN)
    status, report, _ = run(target=["teardown.py"])
    assert (status, [each["code"] for each in report["diagnostics"]][:1]) == (1, ["SPMD601"])


OUTSIDE_DDP = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
temperature = torch.nn.Parameter(torch.ones(()))
optimizer = torch.optim.SGD([*model.parameters(), temperature])
(model(torch.ones(2, 4) + dist.get_rank()) * temperature).sum().backward()
optimizer.step()
"""


def test_copies_that_part_are_wrong_though_they_have_no_type(run):
    Path("outside.py").write_text(OUTSIDE_DDP)
    status, report, _ = run(target=["outside.py"])
    [found] = report["diagnostics"]
    assert (status, found["code"], found["line"]) == (1, "SPMD601", 8)
    standings = {x["name"]: x["standing"] for x in report["summary"]["trained_parameters"]}
    assert standings == {"weight": "verified", "bias": "verified", "temperature": "wrong"}


def test_a_script_that_trains_nothing_gets_a_warning(run):
    Path("idle.py").write_text("")
    status, report, _ = run(target=["idle.py"])
    assert (status, [each["code"] for each in report["diagnostics"]]) == (0, ["SPMD706"])


LOOP = """
import sys, torch, torch.distributed as dist

dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
optimizer = torch.optim.AdamW(model.parameters())
torch.manual_seed(dist.get_rank())
for step in range(1, 1000):
    if step == int(sys.argv[1]):
        optimizer.param_groups[0]["lr"] *= 1 + dist.get_rank()
    model(torch.randn(2, 4)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    print("made", step, "checked" * torch._C._len_torch_function_stack())
"""


@pytest.mark.parametrize(
    ("counts", "fault", "checked", "codes"),
    [
        (["--check-every", "5"], 0, [1, 5, 10], []),
        (["--check-steps", "2", "--check-every", "5"], 7, [1, 2, 5, 10], ["SPMD601"]),
        ([], 11, None, ["SPMD601"]),
    ],
)
def test_checking_some_steps_and_stopping(counts, fault, checked, codes, cli):
    options = ["--nproc", 2, "--format", "json", "--local-ranks-filter", 0, "--steps", 11]
    ran = cli("run", *options, *counts, "loop.py", fault, files={"loop.py": LOOP})
    assert (ran.status, ran.codes, ran.summary.get("checked_steps")) == (len(codes), codes, checked)
    assert ran.summary["parameters"]["wrong" if codes else "verified"] == 2
    assert ran.err.count("made") == 11
    assert ran.err.count("checked") == (len(checked) - 1 if checked else 11)


@pytest.mark.parametrize("flag", ["--check-steps", "--check-every", "--steps"])
def test_a_count_below_one(flag, cli):
    ran = cli("run", "--nproc", 2, flag, 0, "loop.py", files={"loop.py": LOOP})
    assert ran.status == 2 and f"{flag} must be at least 1" in ran.err
