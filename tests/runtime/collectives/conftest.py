"""One program, run on simulated ranks or on real processes."""

import math

import pytest
import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed._local_tensor import LocalTensor, LocalTensorMode

from spmd_types._launch.pool import why_unavailable
from spmd_types.testing import fake_mesh, run


def simulate(program, mesh, *held):
    count = math.prod(mesh.values())
    with fake_mesh(**mesh), LocalTensorMode(count):
        results = program(*(LocalTensor({r: x[r].clone() for r in range(count)}) for x in held))
    return [[x._local_tensors[rank].detach() for rank in range(count)] for x in results]


def on_processes(backend):
    def launch(program, mesh, *held):
        def one_rank(mesh):
            results = program(*(x[dist.get_rank()].to(mesh.device_type) for x in held))
            waited = (x.wait() if isinstance(x, AsyncCollectiveTensor) else x for x in results)
            return [torch.Tensor.detach(x).cpu() for x in waited]

        return [list(x) for x in zip(*run(one_rank, mesh=mesh, backend=backend), strict=True)]

    return launch


@pytest.fixture(
    scope="session", params=["simulated", "gloo", pytest.param("nccl", marks=pytest.mark.gpu)]
)
def on_ranks(request):
    """`on_ranks(program, mesh, *held)`. Each input and each result is a list, by rank."""
    if request.param == "simulated":
        return simulate
    if reason := why_unavailable(request.param, 4):
        pytest.skip(reason)
    return on_processes(request.param)


@pytest.fixture
def mesh():
    with fake_mesh(dp=2, tp=2, rank=1) as mesh:
        yield mesh
