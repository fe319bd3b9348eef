"""What `check` predicts, against real ranks."""

import gc
import math
import runpy
import textwrap
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import spmd_types as spmd
from spmd_types import testing
from tests.helpers import ROOT

EXAMPLE = ROOT / "examples" / "transformer.py"
START = f"""\
import runpy, torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
import spmd_types as spmd

AXES = {{}}
EXAMPLE = {str(EXAMPLE)!r}

def fit(model, rows):
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        optimizer.zero_grad()
        model(torch.randn(rows, 256)).square().mean().backward()
        optimizer.step()

def layers():
    return nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.GELU()) for _ in range(6)))
"""
END = """
if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    train(init_device_mesh("cpu", tuple(AXES.values()), mesh_dim_names=tuple(AXES)))
"""
PROGRAMS = {
    "by hand": """
        AXES = {"dp": 2, "tp": 2}

        def train(mesh):
            example = runpy.run_path(EXAMPLE)
            with spmd.set_current_mesh(mesh):
                example["train"](mesh, 2, example["Config"](width=128, batch=4, length=128))
    """,
    "ddp": """
        AXES = {"dp": 2}

        def train(mesh):
            fit(nn.parallel.DistributedDataParallel(layers()), 512)
    """,
    "fsdp": """
        AXES = {"dp": 2}

        def train(mesh):
            from torch.distributed.fsdp import fully_shard

            model = layers()
            for part in (*model, model):
                fully_shard(part, mesh=mesh)
            fit(model, 1024)
    """,
}


@pytest.fixture(scope="module", params=PROGRAMS)
def script(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("script") / "train.py"
    path.write_text(START + textwrap.dedent(PROGRAMS[request.param]) + END)
    return str(path)


@pytest.fixture(scope="module")
def axes(script):
    return runpy.run_path(script)["AXES"]


@pytest.fixture(scope="module")
def predicted(command, script, axes):
    report = command("check", "--world-size", math.prod(axes.values()), "--ranks", 0, script)
    assert report.status == 0
    return report


@pytest.fixture(scope="module")
def seen(command, script, axes):
    report = command("run", "--nproc", math.prod(axes.values()), script)
    assert report.status == 0
    return report


def gloo_is_busy():
    """Whether one of its workers runs or waits for a core, as far as the system tells."""
    return any(
        "(pt_gloo_runloop) R" in f.read_text() for f in Path("/proc/self/task").glob("*/stat")
    )


def then_let_gloo_finish(function):
    """The profiler misses what gloo's threads free, so they must never hold a last reference."""

    def patient(*args, **kwargs):
        result = function(*args, **kwargs)
        time.sleep(0.02)
        while gloo_is_busy():
            time.sleep(0.02)
        return result

    return patient


def broadcast_in_place(group, tensors, bucket_size, source):
    """DDP's own drops a flat copy in C++, at once, so gloo's thread may be the one to free it."""
    for tensor in tensors:
        dist.broadcast(tensor, source, group)


def allocator_peak(mesh, script):
    """By PyTorch's CPU allocator, with no checker and no dispatch mode."""
    train = runpy.run_path(script)["train"]
    gc.collect()
    with (
        mock.patch.object(dist.Work, "wait", then_let_gloo_finish(dist.Work.wait)),
        mock.patch.object(dist, "_broadcast_coalesced", broadcast_in_place),
        # DDP waits in C++, as backward ends.
        mock.patch.object(torch.Tensor, "backward", then_let_gloo_finish(torch.Tensor.backward)),
        spmd.no_typecheck(),
        torch.autograd.profiler.profile(profile_memory=True) as profile,
    ):
        train(mesh)
    events = [e for e in profile.kineto_results.events() if e.name() == "[memory]"]
    total = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        total += event.nbytes()
        peak = max(peak, total)
    return peak


def test_the_predicted_peak_is_within_5_percent_of_the_allocators(script, axes, predicted):
    peaks = testing.run(allocator_peak, script, mesh=axes)
    measured = min(peaks)  # The ranks are alike, and a free that is missed can only add.
    print(f"predicted {predicted.view['peak']['bytes']}, measured {peaks}")
    assert measured > 4 << 20
    assert predicted.view["peak"]["bytes"] == pytest.approx(measured, rel=0.05)


def test_each_collective_has_the_bytes_that_real_ranks_saw(predicted, seen):
    def collectives(report):
        events = [e for e in report.events("dp", "tp") if e["args"]["step"] <= 2]
        return [(e["thread"], e["name"], e["cat"], e["args"]["bytes"]) for e in events]

    print(len(collectives(seen)), "collectives; peak under run", seen.view["peak"]["bytes"])
    assert len(collectives(seen)) >= 4
    assert collectives(predicted) == collectives(seen)


def test_sharded_or_not_parameters_and_their_state_are_told_apart(predicted):
    uses = dict(zip(predicted.data["uses"], predicted.view["peak"]["uses"], strict=True))
    held = predicted.view["tree"][0]["bytes"]
    assert uses["parameters"] >= held > 0
    assert uses["optimizer state"] == pytest.approx(2 * held, rel=0.01)


def test_times_say_how_they_were_found(predicted, seen):
    assert predicted.trace["otherData"]["times"] == "estimated"
    assert seen.trace["otherData"]["times"] == "measured"
    assert list(seen.names("process").values()) == [f"ranks 0-{seen.view['worldSize'] - 1}"]
    assert 0 < seen.view["totals"]["computeSeconds"] < seen.view["totals"]["seconds"] < 600
    assert predicted.view["totals"]["flops"] == seen.view["totals"]["flops"] > 0
