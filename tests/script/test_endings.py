"""However a script ends, or fails to, what was found is reported."""

import os
import re
import textwrap

import pytest

from spmd_types._script import watch

FAULTY = """\
import itertools, os, signal, sys, time, torch, torch.distributed as dist
import spmd_types as spmd

dist.init_process_group("gloo")
world = dist.group.WORLD
torch.manual_seed(0)
model = spmd.annotate(torch.nn.Linear(4, 4), {"*": {world: spmd.R}})
x = spmd.assert_type(torch.randn(2, 4) + int(os.environ["RANK"]), {world: spmd.V})
spmd.reinterpret(model(x).square().sum(), world, src=spmd.V, dst=spmd.P).backward()
torch.optim.SGD(model.parameters()).step()
dist.barrier()
"""
CHECK, RUN, VERIFY = ("check", "--world-size", 2), ("run", "--nproc", 2), ("verify", "--nproc", 2)
NEXT_LINE = len(FAULTY.splitlines()) + 1


@pytest.fixture
def end(cli):
    def run(command, ending, *options):
        script = {"train.py": FAULTY + textwrap.dedent(ending)}
        return cli(*command, "--format", "json", *options, "train.py", os.getpid(), files=script)

    return run


@pytest.mark.parametrize("command", [CHECK, RUN, VERIFY], ids=lambda command: command[0])
@pytest.mark.parametrize(
    ("ending", "status", "said"),
    [
        ("os._exit(0)", 2, "exited with status 0"),
        ("os.kill(os.getpid(), signal.SIGKILL)", 2, "killed by SIGKILL"),
        (
            "dist.get_rank() or os.kill(int(sys.argv[1]), signal.SIGINT); time.sleep(600)",
            130,
            "was interrupted",
        ),
    ],
    ids=["exit", "crash", "ctrl-c"],
)
def test_findings_and_the_report_survive(end, tmp_path, command, ending, status, said):
    ran = end(command, ending, "--report", "out")
    assert ran.status == status and said in ran.err, ran.err
    assert ran.summary["failed"] and ran.summary["ops_checked"]
    if command is VERIFY:
        assert ran.summary["updates"] == 1 and ran.codes
    else:
        assert "SPMD201" in ran.codes
    assert "addmm" in (tmp_path / "out/trace.json").read_text()


@pytest.mark.parametrize("command", [CHECK, VERIFY], ids=lambda command: command[0])
def test_a_timeout_names_the_line(end, command):
    ran = end(command, "time.sleep(600)", "--timeout", 3)
    assert ran.status == 2 and ran.codes and "ran out of its --timeout" in ran.err
    assert f'train.py", line {NEXT_LINE}' in ran.err


def test_a_long_silence_is_announced(end, monkeypatch):
    monkeypatch.setattr(watch, "SILENCE_SECONDS", 0.2)
    ran = end((*CHECK, "--ranks", 0), "time.sleep(1)")
    assert ran.status == 1 and f'train.py", line {NEXT_LINE}' in ran.err


@pytest.mark.parametrize(
    "loop",
    [
        "while x.max().item() > 0.5: x = x / 2",
        "for _ in itertools.count():\n    if not (x > 0.5).any(): break",
    ],
)
def test_a_loop_on_a_missing_value_ends(end, loop):
    ran = end(CHECK, loop)
    assert (ran.status, ran.codes) == (2, ["SPMD201"])
    assert re.search(rf"the loop at \S+train.py:{NEXT_LINE} seems to wait", ran.err)
    assert "--real" in ran.err


def test_loops_with_a_bound_and_truncated_normals_go_on(end):
    ending = """
        torch.nn.init.trunc_normal_(model.weight, std=0.02, a=-0.06, b=0.06)
        torch.nn.init.trunc_normal_(model.weight, a=3, b=4)
        done, loss = 0, x.sum()
        while done < 1200:
            done += loss.item()
        for _ in range(1200):
            if loss.item() < 0:
                break
    """
    assert end((*CHECK, "--ranks", 0), ending).status == 1


def test_one_ranks_output_and_torchruns_variables(cli):
    script = "import os; print(*(os.environ[name] for name in ('ROLE_RANK', 'ROLE_NAME')))"
    options = "--nproc-per-node", 2, "--local-ranks-filter", 1, "--format", "json"
    assert cli("run", *options, "a.py", files={"a.py": script}).err == "1 default\n"


@pytest.mark.parametrize(
    "arguments",
    [(*CHECK, "--timeout", 0), (*VERIFY, "--timeout", "nan"), (*RUN, "--local-ranks-filter", 2)],
)
def test_bad_usage(cli, arguments):
    ran = cli(*arguments, "a.py", files={"a.py": ""})
    assert ran.status == 2 and f"error: {arguments[3]}" in ran.err
