"""Keeping a script's checkpoints, whose values mean nothing, from replacing real ones."""

from __future__ import annotations

import concurrent.futures
import hashlib
import os
import shutil
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch._C import DisableTorchFunction
from torch.utils._python_dispatch import _disable_current_modes

from .hollow import is_hollow, placeholder
from .replacing import instead_of, unverified


def install(shelf: str) -> None:
    """What is saved to a path goes into the folder `shelf`, and is loaded from there."""
    _shelve_files(shelf)
    _save_no_data()
    _skip_distributed_checkpoints()


def _shelve_files(shelf: str) -> None:
    exists = os.path.exists

    def place(path: Any) -> str | None:
        if not isinstance(path, (str, os.PathLike)):
            return None
        return os.path.join(shelf, hashlib.sha256(os.fsencode(os.path.abspath(path))).hexdigest())

    def shelved(path: Any) -> str | None:
        found = place(path)
        return found if found and exists(found) else None

    @instead_of(torch.serialization, "save", torch)
    def save(original: Any, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        original(obj, place(f) or f, *args, **kwargs)

    @instead_of(torch.serialization, "load", torch)
    def load(original: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
        return original(shelved(f) or f, *args, **kwargs)

    def look(original: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        return original(shelved(path) or path, *args, **kwargs)

    def move(original: Any, src: Any, dst: Any, *args: Any, **kwargs: Any) -> Any:
        if found := shelved(src):
            src, dst = found, place(dst)
        return original(src, dst, *args, **kwargs)

    def remove(original: Any, path: Any, **kwargs: Any) -> None:
        # It stays on the shelf, for a rank that is replayed later.
        if not shelved(path):
            original(path, **kwargs)

    for owner, name in [(os.path, "exists"), (os.path, "isfile"), (os.path, "getsize")]:
        instead_of(owner, name)(look)
    for owner, name in [(os, "replace"), (os, "rename"), (shutil, "copyfile")]:
        instead_of(owner, name)(move)
    for name in ("remove", "unlink"):
        instead_of(os, name)(remove)

    @instead_of(Path, "stat")
    def stat(original: Any, path: Path, **kwargs: Any) -> Any:
        return original(Path(shelved(path) or path), **kwargs)


def _save_no_data() -> None:
    """A hollow tensor is saved as one value, repeated."""

    @instead_of(torch.Tensor, "_reduce_ex_internal")
    def reduce(original: Any, tensor: torch.Tensor, protocol: int) -> Any:
        with DisableTorchFunction(), _disable_current_modes():
            if type(tensor) is torch.Tensor and is_hollow(tensor):
                filled = placeholder(tensor).expand(tensor.shape)
                return original(filled.requires_grad_(tensor.requires_grad), protocol)
        return original(tensor, protocol)

    @instead_of(torch._utils, "_rebuild_tensor")
    def rebuild(original: Any, *args: Any) -> Any:
        tensor = original(*args)
        with DisableTorchFunction():
            if tensor.is_floating_point() and tensor.numel() > 1 and not any(tensor.stride()):
                return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor)
        return tensor


def _skip_distributed_checkpoints() -> None:
    def skip(*args: Any, **kwargs: Any) -> None:
        unverified("torch.distributed.checkpoint neither saves nor loads here")

    def skip_later(*args: Any, **kwargs: Any) -> concurrent.futures.Future[None]:
        done: concurrent.futures.Future[None] = concurrent.futures.Future()
        done.set_result(skip())  # type: ignore[func-returns-value]
        return done

    for name in ("save", "save_state_dict"):
        instead_of(dcp.state_dict_saver, name, dcp)(skip)
    for name in ("load", "load_state_dict"):
        instead_of(dcp.state_dict_loader, name, dcp)(skip)
    instead_of(dcp.state_dict_saver, "async_save", dcp)(skip_later)
