"""A mesh of any size in one process, on PyTorch's fake process group."""

from __future__ import annotations

import contextlib
import importlib
import math
from collections.abc import Iterator, Mapping

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from .current import set_current_mesh

MOST_RANKS = 2**20


@contextlib.contextmanager
def fake_mesh(*, rank: int = 0, **sizes: int) -> Iterator[DeviceMesh]:
    """Act as one rank of a mesh, which is made current: `fake_mesh(dp=2, tp=4)`.

    Axes are given outermost first. Collectives move no data, so values are meaningless.
    """
    world_size = mesh_size(sizes, "fake_mesh")
    if not isinstance(rank, int) or not 0 <= rank < world_size:
        raise ValueError(f"fake_mesh: `rank` must be from 0 to {world_size - 1}, got {rank!r}")
    if dist.is_initialized():
        raise RuntimeError(
            "fake_mesh creates its own process group, but one is initialised already; "
            "use set_current_mesh(init_device_mesh(...)) with that one"
        )
    with fake_process_group(rank, world_size):
        mesh = init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        with set_current_mesh(mesh):
            yield mesh


def mesh_size(sizes: Mapping[str, int], caller: str) -> int:
    """The number of ranks in a mesh with these axes, once they are seen to make sense."""
    if not sizes:
        raise ValueError(f"{caller} needs at least one axis, such as tp=2")
    for name, size in sizes.items():
        if isinstance(size, bool) or not isinstance(size, int) or size < 1:
            raise ValueError(f"{caller}: the size of `{name}` must be a positive int, got {size!r}")
    world_size = math.prod(sizes.values())
    if world_size > MOST_RANKS:
        raise ValueError(f"{caller}: {world_size} ranks is more than the limit of {MOST_RANKS}")
    return world_size


@contextlib.contextmanager
def fake_process_group(rank: int, world_size: int) -> Iterator[None]:
    # Importing this module is what registers the backend.
    backend = importlib.import_module("torch.testing._internal.distributed.fake_pg")
    dist.init_process_group("fake", rank=rank, world_size=world_size, store=backend.FakeStore())
    try:
        yield
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
