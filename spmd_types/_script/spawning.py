"""Scripts that start their own ranks, or say for themselves where those meet."""

from __future__ import annotations

import os
import types
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d, rpc

from .._torch.patching import Original, Patches, for_good
from .._torch.private import TCPStore


def be_the_spawned_rank(choose: Callable[[int], int]) -> None:
    """The ranks are running already, so each calls the function itself.

    `choose` is told how many the script asks for, and says which of them this one is.
    """

    @for_good.wrap(torch.multiprocessing, "spawn", "start_processes")
    def spawn(
        original: Original,
        fn: Callable[..., object],
        args: Any = (),
        nprocs: int = 1,
        join: bool = True,
        *more: Any,
        **named: Any,
    ) -> Any:
        if dist.is_initialized():  # Then they are a rank's own workers.
            return original(fn, args, nprocs, join, *more, **named)
        fn(choose(nprocs), *args)
        return None if join else types.SimpleNamespace(join=lambda *_, **__: True, pids=list)


def join_the_local_job() -> None:
    """Whatever address the script names, its ranks meet at the store that we have started."""
    own_rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    address = os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]

    def choose(nprocs: int) -> int:
        if nprocs != size:
            raise ValueError(f"the script spawns {nprocs} ranks, but --nproc is {size}")
        return own_rank

    be_the_spawned_rank(choose)

    @for_good.wrap(distributed_c10d, "rendezvous")
    def meet(
        original: Original, url: str, rank: int = -1, world_size: int = -1, **named: Any
    ) -> Any:
        is_ours = address == (os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT"))
        if (url == "env://" and is_ours) or world_size == 1 < size:
            return original(url, rank, world_size, **named)
        if world_size not in (-1, size):
            raise ValueError(f"the script asks for {world_size} ranks, but --nproc is {size}")
        store = TCPStore(address[0], int(address[1]), **named)
        return iter([(store, own_rank if rank < 0 else rank, size)])


def refuse_rpc(patches: Patches) -> None:
    @patches.wrap(rpc, "init_rpc", optional=True)
    def init_rpc(*_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError(
            "gradients cannot be followed through torch.distributed.rpc; check the part of the "
            "script that trains with collectives"
        )
