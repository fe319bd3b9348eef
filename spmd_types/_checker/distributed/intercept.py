"""Which calls of `torch.distributed` reach the mode, and making the builtins reach it too."""

from __future__ import annotations

import re
from collections.abc import Iterator
from types import FunctionType
from typing import Any, Final

import torch.distributed as dist
import torch.distributed._functional_collectives  # noqa: F401 (it defines operators)
from torch.distributed import distributed_c10d
from torch.overrides import handle_torch_function

from ..._core.distributed_calls import (
    MOVE_NO_TENSOR_DATA,
    NAMESPACES,
    REDUCING,
    SPELLINGS,
    Api,
    Spelling,
)
from ..._torch.c10d import FUNCTIONS, call_unboxed
from ..._torch.frames import frame_at
from ..._torch.patching import while_checking
from ..._torch.private import count_dispatch_modes, operator_names
from ..mode import mode_is_live
from . import between_blocks  # noqa: F401 (its patch must come first)


def _expose(owner: Any, name: str, spelling: Spelling | None) -> Any:
    """Send a builtin to the mode. In torch 2.11, most collectives reach it in no other way."""
    originals: list[Any] = []
    reduces = spelling is not None and spelling.row.kind in REDUCING

    def builtin(*args: Any, **kwargs: Any) -> Any:
        # What a coalescing block issues was seen when it was queued.
        if mode_is_live() and frame_at(1).f_code.co_name != "_coalescing_manager":
            return handle_torch_function(builtin, (), *args, **kwargs)
        if reduces and count_dispatch_modes():
            return call_unboxed(originals[-1], args, kwargs)
        return originals[-1](*args, **kwargs)

    def stand_in(original: Any) -> Any:
        originals[:] = [original]
        return builtin

    builtin.__name__ = builtin.__qualname__ = name
    while_checking.replace(owner, name, stand_in)
    if spelling is not None:
        FUNCTIONS[builtin] = spelling
    return builtin


def methods_that_take_tensors() -> list[str]:
    """Those of a process group. pybind11 puts their signatures in their docstrings."""
    members = {name: getattr(dist.ProcessGroup, name) for name in vars(dist.ProcessGroup)}
    return [
        name
        for name, member in members.items()
        if callable(member) and re.search(r"\(self: .*torch\.Tensor.*->", member.__doc__ or "")
    ]


def _with_rows() -> Iterator[Any]:
    yield from [func for func, spelling in FUNCTIONS.items() if spelling.row.moves_tensors]
    for name, spelling in SPELLINGS.items():
        owner = {Api.METHOD: dist.ProcessGroup, Api.BUILTIN: dist}.get(spelling.api)
        if owner is not None and hasattr(owner, spelling.name):
            yield _expose(owner, spelling.name, spelling)
        elif name.startswith(NAMESPACES) and spelling.row.moves_tensors:
            yield name


def _without_rows() -> Iterator[Any]:
    # Of the functions, only those that take tensors hand themselves to a mode.
    for func in vars(distributed_c10d).values():
        is_own = type(func) is FunctionType and func.__module__ == distributed_c10d.__name__
        if is_own and func not in FUNCTIONS:
            yield func
    for name in methods_that_take_tensors():
        if Api.METHOD.value + name not in SPELLINGS:
            yield _expose(dist.ProcessGroup, name, None)
    for overload in operator_names():
        name = overload.partition(".")[0]
        if name.startswith(NAMESPACES) and not (name in SPELLINGS or name in MOVE_NO_TENSOR_DATA):
            yield name


WITHOUT_ROWS: Final = tuple(_without_rows())
WITH_ROWS: Final = tuple(_with_rows())
