"""Keeping a script's checkpoints, whose values mean nothing, from replacing real ones."""

from __future__ import annotations

import builtins
import concurrent.futures
import hashlib
import inspect
import io
import os
import shutil
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.utils._python_dispatch import _disable_current_modes

from ..._runtime.scope import unverified
from ..._torch.patching import for_good
from ..._torch.private import DisableTorchFunction
from ..dataless import is_dataless, placeholder


def install(scratch_folder: str) -> None:
    """What is saved to a path goes into `scratch_folder`, and is loaded from there."""
    _redirect_files(scratch_folder)
    _save_no_data()
    _skip_distributed_checkpoints()


def _redirect_files(scratch_folder: str) -> None:
    def redirected(path: Any) -> str | None:
        if not isinstance(path, (str, os.PathLike)):
            return None
        return os.path.join(
            scratch_folder, hashlib.sha256(os.fsencode(os.path.abspath(path))).hexdigest()
        )

    def saved_copy(path: Any) -> str | None:
        found = redirected(path)
        return found if found and os.access(found, os.F_OK) else None

    @for_good.wrap(torch.serialization, "save", also=[torch])
    def save(original: Any, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        original(obj, redirected(f) or f, *args, **kwargs)

    @for_good.wrap(torch.serialization, "load", also=[torch])
    def load(original: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
        return original(saved_copy(f) or f, *args, **kwargs)

    @for_good.wrap(os, "stat")  # `os.path.exists`, `getsize` and the like call it.
    def look(original: Any, path: Any, **kwargs: Any) -> Any:
        found = saved_copy(path) if kwargs.get("dir_fd") is None else None
        return original(found or path, **kwargs)

    os.supports_follow_symlinks.add(os.stat)  # `shutil` looks it up there.

    @for_good.wrap(io, "open", also=[builtins])
    def read(original: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        return original((mode == "rb" and saved_copy(file)) or file, mode, *args, **kwargs)

    def move(original: Any, src: Any, dst: Any, *args: Any, **kwargs: Any) -> Any:
        if found := saved_copy(src):
            src, dst = found, redirected(dst)
        return original(src, dst, *args, **kwargs)

    def remove(original: Any, path: Any, **kwargs: Any) -> None:
        # The copy stays, for a rank that is replayed later.
        if kwargs.get("dir_fd") is not None or not saved_copy(path):
            original(path, **kwargs)

    for name in ("replace", "rename"):
        for_good.wrap(os, name)(move)
    for name in ("copyfile", "copymode", "copystat"):
        for_good.wrap(shutil, name)(move)
    for name in ("remove", "unlink"):
        for_good.wrap(os, name)(remove)

    @for_good.wrap(Path, "stat")  # Python 3.10 has kept the original `os.stat` for it.
    def stat(original: Any, path: Path, **kwargs: Any) -> Any:
        return original(Path(saved_copy(path) or path), **kwargs)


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


def _skip_distributed_checkpoints() -> None:
    def skip(original: Any, *args: Any, **kwargs: Any) -> None:
        unverified("torch.distributed.checkpoint neither saves nor loads here")
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        is_alone = given.get("no_dist") or not given.get("use_collectives", True)
        if dist.is_initialized() and not is_alone:  # Every rank must come to the real one too.
            dist.barrier(given.get("process_group"))

    def skip_later(*args: Any, **kwargs: Any) -> concurrent.futures.Future[None]:
        done: concurrent.futures.Future[None] = concurrent.futures.Future()
        done.set_result(skip(*args, **kwargs))  # type: ignore[func-returns-value]
        return done

    for name in ("save", "save_state_dict"):
        for_good.wrap(dcp.state_dict_saver, name, also=[dcp])(skip)
    for name in ("load", "load_state_dict"):
        for_good.wrap(dcp.state_dict_loader, name, also=[dcp])(skip)
    for_good.wrap(dcp.state_dict_saver, "async_save", also=[dcp])(skip_later)
