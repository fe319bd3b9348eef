"""Letting `FullyShardedDataParallel`, which insists on a GPU, run on a stand-in."""

from __future__ import annotations

import inspect
from typing import Any

from torch.distributed.fsdp import FullyShardedDataParallel, _init_utils

from ..._torch.patching import for_good
from .answers import nothing, tell_all
from .devices import as_device


def install() -> None:
    @for_good.wrap(FullyShardedDataParallel, "__init__")
    def shard(original: Any, *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(original).bind(*args, **kwargs)
        device = given.arguments.get("device_id")
        given.arguments["device_id"] = as_device("cuda" if device is None else device)
        original(*given.args, **given.kwargs)

    @for_good.wrap(_init_utils, "_get_compute_device")
    def compute_device(original: Any, module: Any, ignored: Any, device: Any, *rest: Any) -> Any:
        return device

    for name in ("_check_module_states_for_sync_module_states", "_warn_cpu_init"):
        tell_all(_init_utils, name, nothing)
