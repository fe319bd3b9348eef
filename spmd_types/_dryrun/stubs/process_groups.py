"""Being one rank of a job that has no others: torchrun's variables, and fake process groups."""

from __future__ import annotations

import os
import threading
from typing import Any, Final

import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.distributed.device_mesh import DeviceMesh

from ..._launch.torchrun import rank_variables
from ..._script.spawning import be_the_spawned_rank, refuse_rpc
from ..._script.stubs import nccl
from ..._script.stubs.answers import tell_program
from ..._torch.frames import called_by_program, called_from
from ..._torch.patching import for_good
from ..._torch.private import HashStore

_RANK_VARIABLES: Final = ("RANK", "LOCAL_RANK", "GROUP_RANK", "ROLE_RANK")
_MOST_RANKS_PER_NODE: Final = 8


def ranks_per_node(world_size: int) -> int:
    return max(n for n in range(1, _MOST_RANKS_PER_NODE + 1) if world_size % n == 0)


def install(rank: int, world_size: int, reads_rank: threading.Event) -> None:
    os.environ.update(rank_variables(rank, world_size, ranks_per_node(world_size), None))
    _fake_groups(rank, world_size)
    _watch_rank(reads_rank)

    def choose(nprocs: int) -> int:
        reads_rank.set()
        return rank % nprocs

    be_the_spawned_rank(choose)
    refuse_rpc(for_good)


def _fake_groups(own_rank: int, size: int) -> None:
    asked = "nccl"

    @for_good.wrap(distributed_c10d, "init_process_group", also=nccl.IMPORTERS)
    def init_process_group(
        original: Any,
        backend: str | None = None,
        init_method: Any = None,
        timeout: Any = None,
        world_size: int = -1,
        rank: int = -1,
        *_: Any,
        **__: Any,
    ) -> None:
        nonlocal asked
        if backend == "fake" and world_size > 0:  # The script has chosen its own pretence.
            original(backend, rank=rank, world_size=world_size, store=HashStore())
            return
        if world_size not in (-1, size):
            raise ValueError(f"the script asks for {world_size} ranks, but --world-size is {size}")
        asked = backend or asked
        original("fake", rank=own_rank, world_size=size, store=HashStore())

    @for_good.wrap(distributed_c10d, "_new_group_with_tag")
    def new_group(original: Any, ranks: Any = None, *_: Any, **named: Any) -> Any:
        kept = ("pg_tag", "use_local_synchronization", "group_desc", "sort_ranks")
        return original(ranks, **{name: named[name] for name in kept if name in named})

    @for_good.wrap(distributed_c10d, "monitored_barrier", also=[dist])
    def monitored_barrier(original: Any, group: Any = None, *_: Any, **__: Any) -> None:
        dist.barrier(group)

    @for_good.wrap(dist, "get_backend")
    def get_backend(original: Any, group: Any = None) -> Any:
        """From torch 2.14, stages refuse to send their shapes on a fake group. These do arrive."""
        return asked if called_from("torch.distributed.pipelining") else original(group)

    def backend_of(group: Any) -> str:
        """For other backends, PyTorch builds the same sums from parts that are harder to follow."""
        return "nccl" if called_from(nccl.DIFFERENTIABLE) else asked

    nccl.install(backend_of, dist.new_group)
    # A real one would listen on a port, and wait for the other ranks.
    tell_program(dist, "TCPStore", lambda *args, **kwargs: HashStore())


def _watch_rank(reads_rank: threading.Event) -> None:
    def read(original: Any, *args: Any, **kwargs: Any) -> Any:
        if not reads_rank.is_set() and called_by_program():
            reads_rank.set()
        return original(*args, **kwargs)

    for name in ("get_rank", "get_node_local_rank", "get_process_group_ranks", "get_global_rank"):
        for_good.wrap(dist, name)(read)
    for name in ("get_rank", "get_local_rank", "get_coordinate"):
        for_good.wrap(DeviceMesh, name)(read)
    for_good.wrap(dist.ProcessGroup, "rank")(read)

    @for_good.wrap(type(os.environ), "__getitem__")
    def read_variable(original: Any, environment: Any, name: str) -> Any:
        if name in _RANK_VARIABLES and called_by_program():
            reads_rank.set()
        return original(environment, name)
