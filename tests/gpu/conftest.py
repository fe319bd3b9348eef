"""Each test here has one body, which runs on the CPU and on whatever GPUs there are."""

from typing import NamedTuple

import pytest
import torch

from spmd_types._launch.pool import why_unavailable
from spmd_types.testing import run, verify


class Job(NamedTuple):
    device: str
    backend: str
    size: int

    def run(self, body, *args):
        """`body(mesh, device, *args)` on each rank."""
        return run(body, self.device, *args, **self._options)

    def verify(self, body, *args):
        return verify(body, self.device, *args, on_error="collect", **self._options)

    @property
    def _options(self):
        return {"mesh": {"dp": self.size}, "backend": self.backend, "timeout": 120}


def _case(value, name, is_on_gpu):
    return pytest.param(value, id=name, marks=[pytest.mark.gpu] * is_on_gpu)


def _jobs(*jobs):
    return [_case(x, "-".join(map(str, x)), x.device == "cuda") for x in map(Job._make, jobs)]


def _available(job):
    if job.device == "cuda" and not torch.cuda.device_count():
        pytest.skip(f"{job.backend} on CUDA tensors needs a GPU, and this machine has none")
    if reason := why_unavailable(job.backend, job.size):
        pytest.skip(reason)
    return job


@pytest.fixture(params=[_case("cpu", "cpu", False), _case("cuda", "cuda", True)])
def device(request):
    if request.param == "cuda" and not torch.cuda.device_count():
        pytest.skip("needs a GPU, and this machine has none")
    return request.param


@pytest.fixture(params=_jobs(("cpu", "gloo", 2), ("cuda", "gloo", 2), ("cuda", "nccl", 2)))
def pair(request):
    """Two ranks. On gloo they share one GPU."""
    return _available(request.param)


@pytest.fixture(params=_jobs(("cpu", "gloo", 1), ("cuda", "nccl", 1)))
def alone(request):
    return _available(request.param)


@pytest.fixture(params=_jobs(("cpu", "gloo", 2), ("cuda", "nccl", 2)))
def capturable(request):
    """Two ranks whose collectives can be captured."""
    return _available(request.param)
