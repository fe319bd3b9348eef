"""Training on real ranks, under the checker, the audit, the report and `verify`."""

import contextlib
import importlib.util
import json
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import spmd_types as spmd
from spmd_types import P, R, V
from spmd_types._torch import streams
from spmd_types.testing import run
from tests.gpu import graphs
from tests.helpers import ROOT


def mlp(device):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2)).to(device)
    torch.manual_seed(1 + dist.get_rank())
    return model


def train(mesh, device, forgotten=None):
    """With autocast and a fused optimizer."""
    model = spmd.annotate(mlp(device), {"*": {"dp": R}})
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for _ in range(2):
        x = spmd.assert_type(torch.randn(4, 8, device=device), {"dp": V})
        with torch.autocast(device, torch.bfloat16):
            loss = model(x).float().square().sum()
        spmd.reinterpret(loss, "dp", src=V, dst=P).backward()
        for name, parameter in model.named_parameters():
            if name != forgotten:
                dist.all_reduce(parameter.grad)
        optimizer.step()
        optimizer.zero_grad()
    return [each.tolist() for each in model.parameters()]


def checked(mesh, device, body, *args):
    with spmd.typecheck("permissive", on_error="collect", audit=True) as found:
        result = body(mesh, device, *args)
    return [each.code for each in found.diagnostics], found.summary.parameters.counts(), result


def counts(verified=0, wrong=0, unknown=0):
    return {"trained": 4, "verified": verified, "wrong": wrong, "unknown": unknown}


def test_checking_changes_no_value(pair):
    assert pair.run(checked, train) == [([], counts(4), each) for each in pair.run(train)]


def test_one_rank_is_checked_too(alone):
    assert alone.run(checked, train) == [([], counts(unknown=4), *alone.run(train))]


def test_a_forgotten_sum_is_found_by_types_and_by_values(pair):
    for codes, verdict, _ in pair.run(checked, train, "2.bias"):
        assert (codes, verdict["wrong"]) == (["SPMD201", "SPMD601"], 1)


def test_verify_measures_gradients(pair):
    assert pair.verify(train).parameters.counts() == counts(4)
    found = pair.verify(train, "2.bias")
    assert "SPMD611" in [each.code for each in found.errors] and found.parameters.wrong == 1


@contextlib.contextmanager
def as_strict_as_cuda(device):
    """On the CPU, a query of a collective or a wait for the stream aborts a capture too."""
    if device == "cuda":
        yield
        return
    stream, is_completed = mock.Mock(synchronize=graphs.refuse_in_capture), dist.Work.is_completed

    def query(work):
        graphs.refuse_in_capture()
        return is_completed(work)

    with (
        mock.patch.object(streams, "stream_of", lambda device: stream),
        mock.patch.object(dist.Work, "is_completed", query),
    ):
        yield


def train_in_one_graph(mesh, device):
    model = spmd.annotate(mlp(device), {"*": {"dp": R}})
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    x = spmd.assert_type(torch.randn(4, 8, device=device), {"dp": V})

    def step():
        spmd.reinterpret(model(x).square().sum(), "dp", src=V, dst=P).backward()
        for work in [dist.all_reduce(each.grad, async_op=True) for each in model.parameters()]:
            work.wait()
        optimizer.step()

    with graphs.side_stream(device):
        step()
    optimizer.zero_grad()
    with graphs.capture(device) as graph:
        step()
    for _ in range(2):
        graph.replay()
    return [each.tolist() for each in model.parameters()]


def test_the_audit_and_the_report_do_not_abort_a_capture(capturable, tmp_path):
    def body(mesh, device):
        options = {"on_error": "collect", "audit": True, "report": tmp_path}
        with as_strict_as_cuda(device), spmd.typecheck("permissive", **options) as found:
            weights = train_in_one_graph(mesh, device)
        assert "the audit does not see into the replay" in str(found.summary)
        return found.diagnostics, found.summary.parameters.counts(), weights

    plain = capturable.run(train_in_one_graph)
    assert plain[0] == plain[1]
    assert capturable.run(body) == [([], counts(4), each) for each in plain]


def replay_ddp(mesh, device):
    with graphs.side_stream(device):
        model = nn.parallel.DistributedDataParallel(mlp(device))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        x = spmd.assert_type(torch.randn(4, 8, device=device), {"dp": V})
        for _ in range(11):  # DDP times its first ten steps, which cannot be captured.
            model(x).sum().backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
    with graphs.capture(device) as graph:
        model(x).sum().backward()
    for _ in range(2):
        graph.replay()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)


def test_ddps_reduction_is_captured_with_its_backward(capturable):
    assert capturable.run(checked, replay_ddp) == [([], counts(4), None)] * 2


def test_verify_judges_nothing_past_a_capture(capturable):
    found = capturable.verify(train_in_one_graph)
    assert not found.errors and found.parameters.counts() == counts(unknown=4)
    assert "a CUDA graph is captured" in str(found)


def test_a_collective_is_timed_until_the_stream_has_run_it(tmp_path):
    """NCCL's `wait()` returns at once. Here the clock moves only while the stream is waited for."""

    def body(mesh):
        now, queued = [0.0], []

        def synchronize():
            now[0] += sum(queued)
            queued.clear()

        with (
            mock.patch.object(streams, "stream_of", lambda _: mock.Mock(synchronize=synchronize)),
            mock.patch("time.perf_counter", lambda: now[0]),
            spmd.typecheck("permissive", report=tmp_path),
        ):
            x = torch.ones(4)
            queued.append(3)
            dist.all_reduce(x)
            y = torch.ones(4)
            work = dist.all_reduce(y, async_op=True)
            queued.append(5)
            work.wait()
            y.neg()

    run(body, mesh={"dp": 2}, timeout=120)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    seconds = [(x["name"], x["dur"] / 1e6) for x in events if x["name"] in ("all_reduce", "neg")]
    assert sorted(seconds) == [("all_reduce", 3), ("all_reduce", 5), ("neg", 0)]


def verified_by_command(cli, device, script, *arguments):
    ran = cli("verify", "--device", device, "--nproc", 2, "--format", "json", script, *arguments)
    return ran.codes, ran.summary["parameters"]


@pytest.mark.parametrize("kernel", ["torch", "triton"])
def test_the_verify_command(cli, device, kernel):
    if kernel == "triton" and not importlib.util.find_spec("triton"):
        pytest.skip("needs Triton")
    script = ROOT / "tests" / "gpu" / "training.py"
    assert verified_by_command(cli, device, script, kernel) == ([], counts(4))
    assert verified_by_command(cli, device, script, kernel, "fault") == (["SPMD611"], counts(3, 1))
