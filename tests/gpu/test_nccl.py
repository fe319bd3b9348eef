"""NCCL pairs transfers by their order, and a group of two backends picks one by the device."""

import pytest
import torch
import torch.distributed as dist

import spmd_types as spmd
from spmd_types.testing import run


def exchange(device, sizes_and_tags):
    """Sends 2 elements with tag 1, and then 5 with tag 2."""
    if dist.get_rank() == 0:
        sent = [torch.ones(size, device=device) for size in (2, 5)]
        works = [dist.isend(x, 1, tag=tag) for tag, x in enumerate(sent, 1)]
    else:
        rooms = [(torch.empty(size, device=device), tag) for size, tag in sizes_and_tags]
        works = [dist.irecv(x, 0, tag=tag) for x, tag in rooms]
    for work in works:
        work.wait()


SWAPPED = [(5, 2), (2, 1)]


def audited(mesh, backend):
    """PyTorch's own record of the group's backends is what is read, so on a CPU it is changed."""
    configs, group = dist.distributed_c10d._world.pg_backend_config, dist.group.WORLD
    if dist.get_backend() != backend:
        configs[group] = f"cpu:{backend}"
    with spmd.typecheck("permissive", audit=True):
        exchange(mesh.device_type, SWAPPED)


def test_tags_reorder_transfers_on_gloo_alone(capturable):
    run(audited, "gloo", mesh={"dp": 2}, timeout=120)
    with pytest.raises(
        spmd.SpmdTypeError, match=r"(?s)SPMD602.*send\(float32\[2.*recv\(float32\[5"
    ):
        run(audited, "nccl", mesh={"dp": 2}, backend=capturable.backend, timeout=120)


SCRIPT = """
import sys, torch, torch.distributed as dist
from tests.gpu.test_nccl import SWAPPED, exchange

dist.init_process_group("cpu:gloo,cuda:nccl")
torch.cuda.set_device(dist.get_rank())
exchange("cuda", [(2, 0), (5, 0)])
exchange("cpu", SWAPPED)
dist.all_reduce(torch.ones(3, device="cuda" if dist.get_rank() else "cpu"))
"""


def test_a_tensor_on_the_cpu_does_not_meet_one_on_a_gpu(cli, capturable):
    arguments = ("--device", capturable.device, "--nproc", 2, "--format", "json", "mixed.py")
    ran = cli("run", *arguments, files={"mixed.py": SCRIPT})
    assert ran.codes == ["SPMD602"], ran.out + ran.err
    notes = "\n".join(ran.diagnostics[0]["notes"])
    for device in ("cpu", "cuda"):
        assert f"all_reduce(float32[3], SUM) on {device}" in notes
