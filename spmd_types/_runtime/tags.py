"""What is kept in a tensor's `__dict__`: its type, and where that came from."""

from __future__ import annotations

import copyreg
import sys
from types import FrameType
from typing import Any, Final

import torch

from .._core.diagnostics.locations import Site
from .._core.mesh_axis import MeshAxis, axis_label
from .._core.tensor_type import TensorType

TYPE: Final = "_spmd_type"
ORIGIN: Final = "_spmd_origin"
EPOCH: Final = "_spmd_epoch"
PROFILED: Final = "typed by the profile"
"""The origin of a type that any annotation may replace."""

# What `torch.load` accepts by default, with or without this package. We read it as no tag.
_NO_TAG: Final = (torch.Size, ((),))


class Transient:
    """A tag that means nothing in another process, and so is not pickled."""

    __slots__ = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return _NO_TAG

    def __deepcopy__(self, memo: object) -> Transient:
        return self


class Origin(Transient):
    """The call that gave a tensor its type, such as "declared" or "summed over `dp`"."""

    __slots__ = ("axis", "site", "what")

    def __init__(self, what: str, site: Site | None = None, axis: MeshAxis | None = None) -> None:
        self.what, self.site, self.axis = what, site or Site.here(), axis

    def __str__(self) -> str:
        what = self.what if self.axis is None else f"{self.what} over `{axis_label(self.axis)}`"
        return what if self.site is None else f"{what} at {self.site.location()}"


def own_type(value: object) -> TensorType | None:
    """The type that `value` was last given. Writes through its aliases may have outdated it."""
    typ = getattr(value, TYPE, None)
    return typ if isinstance(typ, TensorType) else None


def origin_of(value: object) -> Origin | None:
    origin = getattr(value, ORIGIN, None)
    return origin if isinstance(origin, Origin) else None


def clear_tags(tensor: torch.Tensor) -> None:
    for name in (TYPE, ORIGIN, EPOCH):
        tensor.__dict__.pop(name, None)


def is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor._api")
    return isinstance(value, getattr(module, "DTensor", ()))


def _reduce_type(typ: TensorType) -> tuple[Any, ...]:
    """`pickle` keeps types, but checkpoints stay plain PyTorch files."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_globals.get("__name__") == "torch.serialization":
            return _NO_TAG
        frame = frame.f_back
    return typ.__reduce__()


copyreg.pickle(TensorType, _reduce_type)
