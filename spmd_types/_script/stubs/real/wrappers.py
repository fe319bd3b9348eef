"""The parts of PyTorch that take a device, and move tensors to it or insist on a GPU."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch.distributed.pipelining.stage import _PipelineStageBase
from torch.utils.data import DataLoader

from ...._torch.patching import for_good
from ..devices import as_device, on_cpu


def install() -> None:
    @for_good.wrap(_PipelineStageBase, "__init__")
    def make_stage(original: Any, stage: Any, *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(original).bind(stage, *args, **kwargs)
        given.arguments["device"] = as_device(given.arguments["device"])
        original(*given.args, **given.kwargs)

    @for_good.wrap(DataLoader, "_get_iterator")
    def load_unpinned(original: Any, loader: Any) -> Any:
        asked, loader.pin_memory = loader.pin_memory, False
        try:
            return original(loader)
        finally:
            loader.pin_memory = asked

    @for_good.wrap(torch.amp.autocast_mode, "_cast")
    def cast(original: Any, value: Any, device_type: str, dtype: torch.dtype) -> Any:
        """For `custom_fwd(cast_inputs=...)`."""
        return original(value, on_cpu(device_type), dtype)
