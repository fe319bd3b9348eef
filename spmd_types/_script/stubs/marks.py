"""Which tensors the script takes to be on a GPU. Their storages are marked with its index."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Final

from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn import Parameter

from ..._torch.functorch import unwrapped
from ..._torch.private import DisableTorchFunction, has_storage
from .devices import gpu_index

MARK: Final = "_spmd_types_gpu"


def _notes(tensor: Tensor) -> dict[str, Any]:
    """A dictionary that the tensor shares with its aliases."""
    if type(tensor) is not Tensor and type(tensor) is not Parameter:
        flatten = getattr(tensor, "__tensor_flatten__", None)
        if flatten and (inner := flatten()[0]):
            notes = _notes(getattr(tensor, inner[0]))
            if isinstance(tensor, DTensor):
                index = gpu_index(tensor.device_mesh.device_type)
                if index is not None:
                    notes.setdefault(MARK, index)
            return notes
    tensor = unwrapped(tensor)
    return vars(tensor.untyped_storage() if has_storage(tensor) else tensor)


def gpu_of(tensor: Tensor) -> int | None:
    with DisableTorchFunction():
        return None if tensor.is_meta else _notes(tensor).get(MARK)


def first_gpu(values: Iterable[Any]) -> int | None:
    """That of the first tensor among `values`, or in their lists, which is on one."""
    for value in values:
        if isinstance(value, Tensor):
            index = gpu_of(value)
        elif type(value) is list or type(value) is tuple:
            index = first_gpu(value)
        else:
            continue
        if index is not None:
            return index
    return None


def mark(value: Any, index: int) -> None:
    """Put a tensor, or those of a list, on that GPU, unless they are on one."""
    if isinstance(value, Tensor):
        with DisableTorchFunction():
            _notes(value).setdefault(MARK, index)
    elif isinstance(value, (list, tuple)):
        for each in value:
            mark(each, index)
