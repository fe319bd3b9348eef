"""What a script is told of NCCL, whichever groups stand for it."""

from __future__ import annotations

import os
import types
from collections.abc import Callable
from typing import Any, Final

import torch.distributed as dist
from torch.distributed import device_mesh, distributed_c10d
from torch.distributed.device_mesh import DeviceMesh

from ..._torch.frames import called_by_program
from ..._torch.patching import for_good
from .answers import tell_program
from .devices import STAND_IN_TYPE, CurrentGpu, gpu_index

IMPORTERS: Final = (dist, device_mesh)
"""The modules that import the functions which make groups."""
DIFFERENTIABLE: Final = "torch.distributed.nn.functional"
"""It chooses its collectives by the backend."""


class _Options:
    _timeout = None

    def __init__(self, is_high_priority_stream: bool = False) -> None:
        self.is_high_priority_stream = is_high_priority_stream
        self.config = types.SimpleNamespace()


def gpus_per_node() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ["WORLD_SIZE"])


def install(backend_of: Callable[[Any], str], new_part: Callable[..., Any]) -> None:
    """`new_part` is as `new_group`, but only the ranks of the new group call it."""

    @for_good.wrap(distributed_c10d, "split_group", also=IMPORTERS)
    def split_group(
        original: Any, parent_pg: Any = None, split_ranks: Any = (), *_: Any, **named: Any
    ) -> Any:
        parent = dist.get_process_group_ranks(parent_pg or dist.group.WORLD)
        parts = ([parent[index] for index in part] for part in split_ranks)
        own = next((part for part in parts if dist.get_rank() in part), None)
        return own and new_part(own, group_desc=named.get("group_desc"))

    @for_good.wrap(DeviceMesh, "__init__")
    def make_mesh(original: Any, self: Any, device_type: str, *rest: Any, **named: Any) -> None:
        if gpu_index(device_type) is not None:
            device_type = STAND_IN_TYPE
            if not CurrentGpu.is_chosen:  # A CUDA mesh chooses for the script.
                CurrentGpu.index = int(os.environ.get("LOCAL_RANK", 0))
        original(self, device_type, *rest, **named)

    @for_good.wrap(distributed_c10d, "new_subgroups", also=[dist])
    def new_subgroups(
        original: Any, group_size: int | None = None, *rest: Any, **named: Any
    ) -> Any:
        """By default, the GPUs of a node are one group."""
        return original(gpus_per_node() if group_size is None else group_size, *rest, **named)

    @for_good.wrap(dist, "get_backend")
    def get_backend(original: Any, group: Any = None) -> Any:
        return backend_of(group) if called_by_program(also=(DIFFERENTIABLE,)) else original(group)

    tell_program(dist, "is_nccl_available", lambda: True)
    if not hasattr(dist, "ProcessGroupNCCL"):
        stand_in = type("ProcessGroupNCCL", (), {"Options": _Options})
        for_good.define_once(dist, "ProcessGroupNCCL", stand_in)
