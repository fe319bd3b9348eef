"""Backward on one of autograd's threads."""

import functools
import json
import subprocess
import sys
import threading

import torch
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.utils.checkpoint import checkpoint

import spmd_types as spmd
from spmd_types import I, P, R, V
from spmd_types.testing import fake_mesh, run
from tests.helpers import ROOT

SAMPLE = [
    "tests/gpu/test_threads.py",
    "tests/checker/autograd/test_functions.py",
    "tests/checker/autograd/test_gradients.py",
    "tests/checker/test_verdict.py",
]


def test_a_sample_of_the_suite_passes_that_way():
    command = [sys.executable, "-m", "pytest", "-q", "--backward-thread", "-p", "no:cacheprovider"]
    command += ["-m", "not gpu", "-k", "not passes_that_way", *SAMPLE]
    ran = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert ran.returncode == 0, ran.stdout + ran.stderr


def leaves_the_thread(mesh, device):
    threads, x = [], torch.ones((), device=device, requires_grad=True)
    x.register_hook(lambda grad: threads.append(threading.get_ident()))
    x.exp().backward()
    return threads != [threading.get_ident()]


def test_the_option_moves_backward_in_every_process(device, request):
    expected = device == "cuda" or request.config.getoption("--backward-thread")
    assert leaves_the_thread(None, device) == expected
    assert run(leaves_the_thread, device, mesh={"dp": 2}, timeout=120) == [expected] * 2


def test_a_finding_in_a_librarys_hook_is_placed_at_backward(device):
    with fake_mesh(dp=2) as mesh, spmd.typecheck(on_error="collect") as found:
        w = spmd.assert_type(torch.randn(2, device=device, requires_grad=True), I)
        group = mesh.get_group("dp")
        w.register_hook(functools.partial(functional.all_reduce, reduceOp="sum", group=group))
        (w * 2).sum().backward()
        line = sys._getframe().f_lineno - 1
        w.grad.sum()  # It waits for the collective.
    (error,) = found.diagnostics
    assert (error.code, error.location.file, error.location.line) == ("SPMD111", __file__, line)


class Checkpointed(nn.Sequential):
    def forward(self, x):
        for block in self:
            x = checkpoint(block, x, use_reentrant=True)
        return x


def test_the_report_knows_the_module_of_each_recomputed_kernel(device, tmp_path):
    blocks = (nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8)) for _ in range(3))
    with fake_mesh(dp=2):
        model = spmd.annotate(Checkpointed(*blocks), {"*": {"dp": R}}).to(device)
        with spmd.typecheck(report=tmp_path):
            x = spmd.assert_type(torch.randn(4, 8, device=device, requires_grad=True), V)
            spmd.reinterpret(model(x).sum(), "dp", src=V, dst=P).backward()
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    modules = [each["args"].get("module") for each in events if each["name"] == "mm"]
    assert modules == [f"{block}.{layer}" for block in (2, 1, 0) for layer in (2, 2, 0, 0)]
