"""The trace, the snapshot, the options, and how the files are written."""

import base64
import itertools
import os
import pickle
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.cuda import _memory_viz

import spmd_types as spmd
from spmd_types._cli.main import main
from spmd_types._report.render import page
from spmd_types._script import job

SCRIPT = """\
import torch, torch.distributed as dist, spmd_types as spmd
dist.init_process_group("nccl")
x = spmd.assert_type(torch.randn(8, 8), {dist.group.WORLD: spmd.V})
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(ending="x @ x"):
        Path("train.py").write_text(SCRIPT + ending + "\n")
        return "train.py"

    return write


def test_the_trace_has_a_thread_for_each_axis_whose_events_do_not_overlap(faulty):
    assert faulty.status == 1
    assert list(faulty.names("process").values()) == ["ranks 0-1, 6 (estimated times)"]
    threads = list(faulty.names("thread").values())
    assert threads == ["phase", "module", "compute", "dp", "tp"]
    for thread in threads:
        events = faulty.events(thread)
        assert len(events) > 4
        assert all(a["ts"] + a["dur"] <= b["ts"] + 1e-6 for a, b in itertools.pairwise(events))
    assert all("transformer.py:" in e["args"]["frames"] for e in faulty.events("compute", "tp"))


def test_the_three_files_agree_on_the_peak(faulty):
    signs = {"alloc": 1, "free_requested": 0, "free_completed": -1}
    (trace,) = faulty.snapshot["device_traces"]
    levels = list(itertools.accumulate(signs[e["action"]] * e["size"] for e in trace))
    counter = [e["args"]["bytes"] for e in faulty.trace["traceEvents"] if e["ph"] == "C"]
    curve = [sum(row[1:]) for row in faulty.view["memory"]]
    assert max(levels) == max(counter) == max(curve) == faulty.view["peak"]["bytes"]
    assert levels[-1] == sum(each["total_size"] for each in faulty.snapshot["segments"])


def test_the_snapshot_of_a_stopped_script_still_has_its_model(llama):
    sizes = [each["total_size"] for each in llama.snapshot["segments"]]
    assert sizes.count(4 * 16384 * 53248 // 8) >= 8 * 3


def test_pytorchs_visualiser_reads_the_snapshot(faulty, python, tmp_path):
    plot = tmp_path / "plot.html"
    python("-m", _memory_viz.__name__, "trace_plot", faulty.folder / "memory.pickle", "-o", plot)
    embedded = pickle.loads(base64.b64decode(re.search('"base64": "(.*?)"', plot.read_text())[1]))
    allocations = [e for e in embedded["device_traces"][0] if e["action"] == "alloc"]
    assert len(allocations) > 500
    assert all(e["frames"][0]["filename"].endswith("transformer.py") for e in allocations)
    assert "total_allocated" in _memory_viz.segsum(faulty.snapshot)
    assert "entries" in _memory_viz.trace(faulty.snapshot)


def test_ranks_that_differ_are_shown_apart(command, script):
    report = command(
        "check",
        "--world-size",
        4,
        "--ranks",
        "all",
        script("x @ x\nif dist.get_rank() == 2: x @ x"),
    )
    assert [view["label"] for view in report.data["views"]] == ["ranks 0-1, 3", "rank 2"]
    assert len(report.names("process")) == len(report.snapshot["device_traces"]) == 2


def test_one_replay_stands_for_all_if_the_script_never_asks_its_rank(command, script):
    report = command("check", "--world-size", 64, "--hardware", "kernel-us=50,tflops=1", script())
    assert report.view["label"] == "ranks 0-63"
    assert [event["dur"] for event in report.events("compute")] == [50, 50]


def test_hints_are_printed_and_can_be_suppressed(command, script, capfd):
    gather = "dist.all_reduce(x)\ndist.all_gather([x.clone(), x.clone()], x)"
    report = command("check", "--world-size", 2, script(gather))
    assert (report.status, report.codes) == (0, ["SPMD802"])
    assert "hint[SPMD802]" in capfd.readouterr().out
    report = command("check", "--world-size", 2, script(gather + "  # spmd: ignore[SPMD802]"))
    assert (report.codes, report.data["suppressed"]) == ([], 1)


@pytest.mark.parametrize(
    ("ending", "views"),
    [("x @ x; 1 / 0", 1), ("import os; os._exit(3)", 1), ("import os; os.kill(os.getpid(), 9)", 0)],
)
def test_a_script_that_fails_has_a_report_that_says_so(command, script, ending, views):
    report = command("check", "--world-size", 2, script(ending))
    assert (report.status, report.data["failed"], len(report.data["views"])) == (2, True, views)


def test_nothing_is_loaded_without_a_report(script, python):
    unloaded = "import sys; assert not [m for m in sys.modules if '_report.record' in m]"
    arguments = ["check", "--world-size", "2", script(f"x @ x\n{unloaded}")]
    python("-c", f"from spmd_types._cli.main import main; assert not main({arguments}); {unloaded}")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--report", "train.py"], "train.py: it is not a folder"),
        (["--report", "train.py/out"], "Not a directory"),
        (["--report", ""], "the name of its folder is empty"),
        (["--hardware", "tflops=1"], "add --report"),
        (["--report", "out", "--hardware", "flops=1"], "no figure 'flops'; there are tflops"),
        (["--report", "out", "--hardware", "tflops"], "tflops must be a number"),
        (["--report", "out", "--hardware", "tflops=0"], "tflops must be a number"),
        (["--report", "out", "--hardware", "latency_us=nan"], "latency_us must be a number"),
        (["--report", "out", "--hardware", "node_size=1.5"], "a whole number"),
    ],
)
def test_bad_options_are_refused_before_the_script_runs(script, capfd, options, message):
    assert main(["check", "--world-size", "2", *options, script("open('ran', 'w')")]) == 2
    assert message in capfd.readouterr().err
    assert os.listdir() == ["train.py"]


def test_bad_arguments_in_python(tmp_path):
    with pytest.raises(TypeError, match="path of a folder"), spmd.typecheck(report=True):
        pass
    with pytest.raises(TypeError, match="report=DIR"):
        spmd.typecheck(hardware={"tflops": 1})
    with pytest.raises(ValueError, match="tflops must be"):
        spmd.typecheck(report=tmp_path, hardware={"tflops": -1}).__enter__()
    assert not spmd.is_type_checking()


def test_a_failed_write_leaves_the_old_report_whole(report_of, monkeypatch):
    folder = report_of(lambda mesh: torch.ones(1)).folder
    (folder / "notes.txt").write_text("mine")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    calls = itertools.count()

    def fill_up(descriptor):
        if next(calls) == 2:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", fill_up)
    with pytest.raises(OSError, match=r"cannot write the report to .*No space left"):
        report_of(lambda mesh: torch.ones(100))
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_a_long_step_is_thinned_but_keeps_its_peak(report_of, monkeypatch):
    monkeypatch.setattr(page, "MOST_EVENTS_DRAWN", 16)
    monkeypatch.setattr(page, "MOST_MEMORY_POINTS", 10)
    report = report_of(lambda mesh: [len(torch.ones(9999 if n == 57 else 1)) for n in range(100)])
    timeline, curve = report.view["timeline"], report.view["memory"]
    assert (len(timeline["events"]), timeline["omitted"]) == (16, 84)
    assert len(curve) <= 10 and max(sum(row[1:]) for row in curve) == 4 * 9999
    assert len(report.events("compute")) == 100


def test_the_405b_page_stays_under_5_mb(llama):
    """All that grows with the layers is at most in proportion to them."""
    assert (llama.folder / "index.html").stat().st_size * 126 / 8 < 5_000_000


def test_a_large_recording_passes_between_launched_ranks():
    store = dist.TCPStore("127.0.0.1", 0, 1, is_master=True)
    recording = os.urandom(9 << 20)
    job._post(store, 0, pickle.dumps(recording))
    assert dict(job._results(store, 1)) == {0: recording}
