"""What is kept in a tensor's `__dict__`: its type, and where that came from."""

from __future__ import annotations

import copyreg
import enum
import sys
from typing import Any, Final

import torch

from .._core.diagnostics.locations import Site
from .._core.mesh_axis import MeshAxis, axis_label
from .._core.tensor_type import TensorType
from .._torch.frames import module_of, stack

TYPE: Final = "_spmd_type"
ORIGIN: Final = "_spmd_origin"
EPOCH: Final = "_spmd_epoch"

# What `torch.load` accepts by default, with or without this package. We read it as no tag.
_NO_TAG: Final = (torch.Size, ((),))


class Transient:
    """A tag that means nothing in another process, and so is not pickled."""

    __slots__ = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return _NO_TAG

    def __deepcopy__(self, memo: object) -> Transient:
        return self


class OriginKind(enum.Enum):
    DERIVED = enum.auto()
    STATED = enum.auto()
    """The program asserted or overwrote the type of this very tensor."""
    PROFILED = enum.auto()
    """Any annotation may replace the type."""


class Origin(Transient):
    """The call that gave a tensor its type, such as "declared" or "summed over `dp`"."""

    __slots__ = ("axis", "kind", "site", "what")

    def __init__(
        self,
        what: str,
        site: Site | None = None,
        axis: MeshAxis | None = None,
        kind: OriginKind = OriginKind.DERIVED,
    ) -> None:
        self.what, self.site, self.axis, self.kind = what, site or Site.here(), axis, kind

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


def is_stated(value: object) -> bool:
    origin = origin_of(value)
    return origin is not None and origin.kind is OriginKind.STATED


def clear_tags(tensor: torch.Tensor) -> None:
    for name in (TYPE, ORIGIN, EPOCH):
        tensor.__dict__.pop(name, None)


def is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor._api")
    return isinstance(value, getattr(module, "DTensor", ()))


def _reduce_type(typ: TensorType) -> tuple[Any, ...]:
    """`pickle` keeps types, but checkpoints stay plain PyTorch files."""
    if any(module_of(frame) == "torch.serialization" for frame in stack()):
        return _NO_TAG
    return typ.__reduce__()


copyreg.pickle(TensorType, _reduce_type)
