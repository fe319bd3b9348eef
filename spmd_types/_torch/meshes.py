"""The ranks of a `DeviceMesh` and of the process groups, read without a call on any group."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist

from .private import DisableDispatch, DisableTorchFunction


def ranks_on_dim(mesh: Any, dim: int, rank: int) -> list[int]:
    """`rank` and its peers along one dim. Unlike `get_group`, it outlives the process groups."""
    with DisableTorchFunction(), DisableDispatch():
        grids = mesh._layout.remap_to_tensor(mesh._rank_map)
        lines: list[list[int]] = grids.movedim(dim + 1, -1).flatten(0, -2).tolist()
    return next((line for line in lines if rank in line), [])


def ranks_of_groups() -> list[list[int]]:
    """The members of each live process group that has this rank."""
    return [list(members) for members in dist.distributed_c10d._world.pg_group_ranks.values()]
