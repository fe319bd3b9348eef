"""The draws that seem to be on the CPU, and yet may be on a GPU in a real run."""

from __future__ import annotations

from types import FrameType
from typing import Any, Final

import torch

from .._script.stubs.devices import STAND_IN_TYPE, CurrentGpu
from .._torch.frames import module_of, stack
from .._torch.patching import for_good

_WRITTEN_OUT: Final = "cpu"
_PASSING_ON: Final = ("spmd_types.", "torch.overrides", "torch.utils._device")
_ON_THE_CPU: Final = ("torch.nn.init", "torch.utils.data")

_doubts: Final[list[str]] = []


def install() -> None:
    @for_good.wrap(torch, "set_default_tensor_type")
    def default_type(original: Any, kind: Any) -> None:
        _doubts.append("the default tensor type may be CUDA's")
        original(kind)


def hear_device(device: Any) -> None:
    """Python interns the "cpu" of a script's source, and not that of `x.device.type`."""
    is_computed = type(device) is str and device is not _WRITTEN_OUT and device is not STAND_IN_TYPE
    if is_computed and device == "cpu" and CurrentGpu.is_used and not _doubts:
        callers = (name for name in map(module_of, stack()) if not name.startswith(_PASSING_ON))
        if not next(callers, "torch.").startswith("torch."):
            _doubts.append('a device is named by a computed "cpu", as a GPU\'s `type` is here')


def why_untold(*, follows_operand: bool) -> str | None:
    """For the draw that is being made, which no mark puts on a GPU."""
    if _doubts:
        return _doubts[0]
    if not (follows_operand and CurrentGpu.is_used) or any(map(_prepares, stack())):
        return None
    return "its tensor may have reached the GPU unseen, as a wrapper's input does"


def _prepares(frame: FrameType) -> bool:
    """Whether it loads data or makes a module, which is before anything moves them."""
    is_constructor = frame.f_code.co_name == "__init__"
    return module_of(frame).startswith(_ON_THE_CPU) or (
        is_constructor and issubclass(type(frame.f_locals.get("self")), torch.nn.Module)
    )
