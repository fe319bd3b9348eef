"""Making a gloo group wherever the script asks for NCCL."""

from __future__ import annotations

import collections
import inspect
from typing import Any, Final

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from ...._torch import c10d
from ...._torch.patching import for_good
from .. import nccl
from ..marks import gpu_of

_asked: Final[dict[dist.ProcessGroup, str]] = {}
"""For each group that stands for NCCL, the backend that the script named."""


def stands_for_nccl(group: dist.ProcessGroup) -> bool:
    """A group that the script made with gloo is left as it is."""
    return group in _asked


def _backend_of(group: dist.ProcessGroup | None) -> str:
    group = group or dist.group.WORLD
    return dist.Backend(_asked[group]) if group in _asked else distributed_c10d.get_backend(group)


def _on_gloo(original: Any, default: str, args: Any, kwargs: Any) -> Any:
    """Call a function that makes a group, and return it with the backend that it stands for."""
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    given.pop("device_id", None)
    asked = str(given.get("backend") or default).lower()
    if "nccl" not in asked and asked != dist.Backend.UNDEFINED:
        return original(**given), None
    for name in ("pg_options", "backend_options"):
        given.pop(name, None)
    return original(**{**given, "backend": "gloo"}), asked


def install() -> None:
    splits: collections.Counter[tuple[int, ...]] = collections.Counter()
    next_name: list[str] = []

    @for_good.wrap(distributed_c10d, "init_process_group", also=nccl.IMPORTERS)
    def init_process_group(original: Any, *args: Any, **kwargs: Any) -> None:
        _, asked = _on_gloo(original, "nccl", args, kwargs)
        if asked and dist.group.WORLD:
            _asked[dist.group.WORLD] = asked

    @for_good.wrap(distributed_c10d, "_new_group_with_tag")
    def new_group(original: Any, *args: Any, **kwargs: Any) -> Any:
        group, asked = _on_gloo(original, _backend_of(None), args, kwargs)
        if asked and isinstance(group, dist.ProcessGroup):
            _asked[group] = asked
        return group

    @for_good.wrap(distributed_c10d, "_process_group_name")
    def name_group(original: Any, *args: Any, **kwargs: Any) -> Any:
        # PyTorch counts groups to name them, and the other ranks have not counted this one.
        return next_name.pop() if next_name else original(*args, **kwargs)

    def new_part(ranks: list[int], group_desc: str | None) -> Any:
        splits[tuple(ranks)] += 1
        next_name.append(f"split_{splits[tuple(ranks)]}_of_{'_'.join(map(str, ranks))}")
        in_order: dict[str, Any] = {} if ranks == sorted(ranks) else {"sort_ranks": False}
        return dist.new_group(
            ranks, use_local_synchronization=True, group_desc=group_desc, **in_order
        )

    nccl.install(_backend_of, new_part)

    @for_good.wrap(dist.ProcessGroup, "barrier")
    def barrier(original: Any, group: Any, *args: Any, **kwargs: Any) -> Any:
        for options in (*args, *kwargs.values()):
            if isinstance(options, distributed_c10d.BarrierOptions):
                options.device, options.device_ids = torch.device("cpu"), []
        return original(group, *args, **kwargs)

    @for_good.wrap(dist.ProcessGroup, "_get_backend")
    def get_backend(original: Any, group: Any, device: Any) -> Any:
        return original(group, torch.device("cpu") if group in _asked else device)

    @for_good.wrap(c10d, "backends_of")
    def backends_of(original: Any, group: Any) -> Any:
        if (asked := _asked.get(group)) is None:
            return original(group)
        return c10d.backends_in(asked if ":" in asked else "cuda:nccl")

    @for_good.wrap(c10d, "device_type_of")
    def device_type_of(original: Any, tensor: torch.Tensor) -> Any:
        return original(tensor) if gpu_of(tensor) is None else "cuda"
