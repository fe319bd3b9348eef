"""What is kept in a tensor's `__dict__`: its type, and where that came from."""

from __future__ import annotations

import collections
import copy
import copyreg
import enum
import sys
from collections.abc import Iterator
from typing import Any, Final

import torch

from .._core.diagnostics.locations import Site
from .._core.mesh_axis import MeshAxis, axis_label
from .._core.tensor_type import TensorType
from .._torch.frames import module_of, stack

_PREFIX: Final = "_spmd_"
TYPE: Final = "_spmd_type"
ORIGIN: Final = "_spmd_origin"
EPOCH: Final = "_spmd_epoch"
TRACE_NOTES: Final = "_spmd_trace_notes"
"""What inference knows of a storage, or of a view that it counts as a copy."""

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

    __slots__ = ("axis", "is_of_loss", "kind", "site", "what")

    def __init__(
        self,
        what: str,
        site: Site | None = None,
        axis: MeshAxis | None = None,
        kind: OriginKind = OriginKind.DERIVED,
    ) -> None:
        self.what, self.site, self.axis, self.kind = what, site or Site.here(), axis, kind
        self.is_of_loss = False
        """Whether backward has started from the pending sum that began here."""

    def __str__(self) -> str:
        what = self.what if self.axis is None else f"{self.what} over `{axis_label(self.axis)}`"
        return what if self.site is None else f"{what} at {self.site.location()}"


class Attributes(dict[str, Any]):
    """A parameter's `__dict__`, which lists none of this package's keys.

    Libraries rebuild a parameter with `**vars(parameter)`. Looking up an attribute or a key does
    not go through these methods, and so costs no more.
    """

    __slots__ = ()

    def _shown(self) -> dict[str, Any]:
        return {key: each for key, each in dict.items(self) if not key.startswith(_PREFIX)}

    def __iter__(self) -> Iterator[str]:
        return iter(self._shown())

    def keys(self) -> Any:
        return self._shown().keys()

    def values(self) -> Any:
        return self._shown().values()

    def items(self) -> Any:
        return self._shown().items()

    def __len__(self) -> int:
        return len(self._shown())

    def __bool__(self) -> bool:
        """PyTorch pickles it only if this is true."""
        return dict.__len__(self) > 0

    def __eq__(self, other: object) -> bool:
        return self._shown() == (other._shown() if isinstance(other, Attributes) else other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __repr__(self) -> str:
        return repr(self._shown())

    def copy(self) -> Attributes:
        return Attributes(dict.items(self))

    __copy__ = copy

    def __deepcopy__(self, memo: dict[int, Any]) -> Attributes:
        return Attributes(copy.deepcopy(dict(dict.items(self)), memo))

    def __reduce__(self) -> tuple[Any, ...]:
        """As a class that `torch.load` accepts by default."""
        items = self.items() if _in_checkpoint() else dict.items(self)
        return collections.OrderedDict, (), None, None, iter(items)


def hide_tags(tensor: torch.Tensor) -> None:
    """Only parameters are rebuilt that way, and other tensors are too many."""
    if issubclass(type(tensor), torch.nn.Parameter) and type(tensor.__dict__) is dict:
        tensor.__dict__ = Attributes(tensor.__dict__)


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
    if type(value) is torch.Tensor or type(value) is torch.nn.Parameter:
        return False
    module = sys.modules.get("torch.distributed.tensor._api")
    return isinstance(value, getattr(module, "DTensor", ()))


def _in_checkpoint() -> bool:
    return any(module_of(frame) == "torch.serialization" for frame in stack())


def state_to_save(state: Any) -> Any:
    """A tensor's attributes, without ours if `torch.save` is asking."""
    return (
        Attributes(state)._shown() if type(state) is dict and state and _in_checkpoint() else state
    )


def _reduce_type(typ: TensorType) -> tuple[Any, ...]:
    """`pickle` keeps types, but checkpoints stay plain PyTorch files."""
    return _NO_TAG if _in_checkpoint() else typ.__reduce__()


copyreg.pickle(TensorType, _reduce_type)
