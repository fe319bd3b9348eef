"""Saving and loading checkpoints whose tensors have no values, or belong to absent ranks."""

from __future__ import annotations

import concurrent.futures
import dataclasses
import inspect
import os
import warnings
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.planner import LoadPlan
from torch.utils._python_dispatch import _disable_current_modes

from ..._core.diagnostics.findings import UnverifiedKind
from ..._runtime.scope import unverified
from ..._torch.patching import for_good
from ..._torch.private import DisableTorchFunction
from ..dataless import is_dataless, placeholder


def install() -> None:
    _save_no_data()
    _checkpoint_alone()


def _save_no_data() -> None:
    """A dataless tensor is saved as one value, repeated."""

    @for_good.wrap(torch.Tensor, "_reduce_ex_internal")
    def reduce(original: Any, tensor: torch.Tensor, protocol: int) -> Any:
        with DisableTorchFunction(), _disable_current_modes():
            if type(tensor) is torch.Tensor and is_dataless(tensor):
                filled = placeholder(tensor).expand(tensor.shape)
                return original(filled.requires_grad_(tensor.requires_grad), protocol)
        return original(tensor, protocol)

    @for_good.wrap(torch._utils, "_rebuild_tensor")
    def rebuild(original: Any, *args: Any) -> Any:
        tensor = original(*args)
        with DisableTorchFunction():
            if tensor.is_floating_point() and tensor.numel() > 1 and not any(tensor.stride()):
                return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor)
        return tensor


def _is_at_hand(value: object) -> bool:
    """Whether this rank has all of it, as it has a step count or a generator's state."""
    if not isinstance(value, torch.Tensor):
        return True
    with DisableTorchFunction():
        return type(value) is torch.Tensor and not (value.is_meta or is_dataless(value))


class _SavePlanner(DefaultSavePlanner):
    def set_up_planner(self, *args: Any, **kwargs: Any) -> None:
        super().set_up_planner(*args, **kwargs)
        self.state_dict = {key: each for key, each in self.state_dict.items() if _is_at_hand(each)}


class _LoadPlanner(DefaultLoadPlanner):
    def create_local_plan(self) -> LoadPlan:
        plan = super().create_local_plan()
        items = [each for each in plan.items if _is_at_hand(self.state_dict[each.dest_index.fqn])]
        return dataclasses.replace(plan, items=items)


def _local_folder(given: dict[str, Any]) -> str | None:
    storage = given.get("storage_writer") or given.get("storage_reader")
    if storage is not None and type(storage) not in (FileSystemWriter, FileSystemReader):
        return None
    path = given.get("checkpoint_id") or getattr(storage, "path", None)
    return None if path is None or "://" in os.fspath(path) else os.fspath(path)


def _checkpoint_alone() -> None:
    """A local folder gets what this rank has at hand, so that it can be moved and resumed from."""
    save_now, load_now = dcp.state_dict_saver.save, dcp.state_dict_loader.load

    def meet(original: Any, args: Any, kwargs: Any) -> dict[str, Any]:
        unverified(
            "torch.distributed.checkpoint neither saves nor loads weights here",
            UnverifiedKind.STAND_IN,
        )
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        is_alone = given.get("no_dist") or not given.get("use_collectives", True)
        if dist.is_initialized() and not is_alone:  # Every rank must come to the real one too.
            dist.barrier(given.get("process_group"))
        return given

    def alone(function: Any, given: dict[str, Any], planner: Any) -> Any:
        if (folder := _local_folder(given)) is None:
            return None
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # That there is only one process.
            return function(
                given["state_dict"], checkpoint_id=folder, planner=planner, no_dist=True
            )

    def save(original: Any, *args: Any, **kwargs: Any) -> Any:
        return alone(save_now, meet(original, args, kwargs), _SavePlanner())

    def load(original: Any, *args: Any, **kwargs: Any) -> None:
        alone(load_now, meet(original, args, kwargs), _LoadPlanner(allow_partial_load=True))

    def save_later(*args: Any, **kwargs: Any) -> concurrent.futures.Future[Any]:
        done: concurrent.futures.Future[Any] = concurrent.futures.Future()
        done.set_result(save(*args, **kwargs))
        return done

    for_good.wrap(dcp.state_dict_saver, "save", "save_state_dict", also=[dcp])(save)
    for_good.wrap(dcp.state_dict_loader, "load", "load_state_dict", also=[dcp])(load)
    for_good.wrap(dcp.state_dict_saver, "async_save", also=[dcp])(save_later)
