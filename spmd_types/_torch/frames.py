"""Who made the current call: the user, an optimizer, a constructor, or PyTorch for itself."""

from __future__ import annotations

import itertools
import os
import sys
import sysconfig
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Final

from torch.nn import Module

from .._core.diagnostics.locations import INTERCEPTORS, Backward, Location, Site, is_library

frame_at: Final = sys._getframe

_MODULE_CALL: Final = "_call_impl"
_CONSTRUCTION: Final = ("__init__", "reset_parameters")
_MODULE_BOOKKEEPING: Final = ("_load_from_state_dict", "_apply", "state_dict")
_BOOKKEEPING: Final = tuple(
    f"torch.{name}"
    for name in (
        *("amp", "cuda.amp", "nn.utils.clip_grad", "nn.init", "distributed"),
        *("serialization", "_utils", "random", "utils.data", "testing", "_dynamo"),
        "distributions",
    )
)
# The modules through which a program's own collectives pass.
_FRONTS: Final = tuple(
    f"torch.distributed.{name}"
    for name in ("distributed_c10d", "c10d_logger", "_functional_collectives", "nn.functional")
)


def stack() -> Iterator[FrameType]:
    """The frame that asks, and those that called it, innermost first, across autograd's threads."""
    return _outwards(frame_at(1))


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back
    frame = Backward.waiting_frame()
    while frame is not None:
        yield frame
        frame = frame.f_back


_INSTALLED: Final = tuple(
    os.path.join(sysconfig.get_path(name), "") for name in ("stdlib", "purelib", "platlib")
)
_locations: Final[dict[tuple[CodeType, int], Location]] = {}


def own_code_location() -> Location | None:
    """The innermost call in the user's own files, or else in a library other than PyTorch."""
    chosen = None
    for frame in stack():
        if not is_library(frame) and frame.f_code.co_name not in INTERCEPTORS:
            is_own = not frame.f_code.co_filename.startswith((*_INSTALLED, "<"))
            chosen = frame if is_own else chosen or frame
            if is_own:
                break
    if chosen is None:
        return None
    key = chosen.f_code, chosen.f_lasti
    return _locations.get(key) or _locations.setdefault(key, Site(*key).location())


def imported_by_own_code() -> bool:
    """During an import, whether it was asked for in the user's own files."""
    files = (frame.f_code.co_filename for frame in stack() if not is_library(frame))
    asker = next((file for file in files if not file.startswith("<frozen")), "<")
    return not asker.startswith((*_INSTALLED, "<"))


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _within_module() -> Iterator[FrameType]:
    """The frames between here and the user's code, or the nearest call of a module."""
    for frame in _outwards(frame_at(1)):
        if not is_library(frame) or frame.f_code.co_name == _MODULE_CALL:
            return
        yield frame


def called_from(package: str, *, within_module: bool = False) -> bool:
    """Whether the user's current call went through `package`."""
    frames = _within_module() if within_module else itertools.takewhile(is_library, stack())
    return any(module_of(frame).startswith(package) for frame in frames)


def called_by_program(also: tuple[str, ...] = ()) -> bool:
    """In a patch's wrapper, whether its caller is neither PyTorch nor this package.

    The modules in `also` count as the program's.
    """
    callers = (module_of(frame) for frame in _outwards(frame_at(3)))
    caller = next((name for name in callers if name not in ("os", "collections.abc")), "")
    return caller in also or caller.partition(".")[0] not in ("torch", "spmd_types")


def in_bookkeeping(*, optimizers: bool = True) -> bool:
    """Whether PyTorch makes this call for its own ends, on tensors that users cannot annotate."""
    for frame in _within_module():
        module = module_of(frame)
        if module.startswith("torch.optim"):
            return optimizers
        if module.startswith(_BOOKKEEPING) or (
            module.startswith("torch.nn") and frame.f_code.co_name in _MODULE_BOOKKEEPING
        ):
            return True
    return False


class Caller:
    """Who made the current call. The stack is read only when a question is asked."""

    __slots__ = ()

    @property
    def makes_own_values(self) -> bool:
        """Whether a module is being built or a sample drawn, from values that nobody declared."""
        for frame in stack():
            name = frame.f_code.co_name
            if name == _MODULE_CALL:
                break
            if name in _CONSTRUCTION and issubclass(type(frame.f_locals.get("self")), Module):
                return True
        return called_from("torch.distributions")

    @property
    def is_initialiser(self) -> bool:
        return called_from("torch.nn.init")

    @property
    def is_bookkeeping(self) -> bool:
        return in_bookkeeping()

    @property
    def is_pytorchs_collective(self) -> bool:
        """Whether PyTorch issues this collective for itself, as the object collectives do."""
        for frame in _within_module():
            module = module_of(frame)
            is_distributed = module.startswith(("torch.distributed", "torch.nn.parallel"))
            if "object" in frame.f_code.co_name or (is_distributed and module not in _FRONTS):
                return True
        return False


CALLER: Final = Caller()
