"""What a script with real values is told of where its tensors and storages are."""

from __future__ import annotations

from typing import Any, Final

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.utils import _device

from ...._torch.frames import frame_at, module_of
from ...._torch.patching import for_good
from ...._torch.private import DisableTorchFunction, bindings
from ..answers import tell_program
from ..devices import STAND_IN_DEVICES, STAND_IN_TYPE, as_device, gpu_index
from ..kernels.extensions import needs_gpu, refuse
from ..marks import MARK, gpu_of
from ..moves import Kernel, Kernels, beside_tensor, caller, cuda_device, natively

_PINNED: Final = "_spmd_types_pinned"


class CpuKernels(Kernels):
    def choose(self, func: Any) -> Kernel:
        if not isinstance(func, torch._ops.HigherOrderOperator) and needs_gpu(func):
            refuse(func.name())
        return natively


def _is_program(module: str) -> bool:
    return module.partition(".")[0] not in ("torch", "spmd_types")


def _pin(func: Any, tensor: Tensor, *_: Any, **__: Any) -> Tensor:
    if not _is_pinned(func, tensor):
        tensor = tensor.clone()
        with DisableTorchFunction():
            vars(tensor.untyped_storage())[_PINNED] = True
    return tensor


def _is_pinned(func: Any, tensor: Tensor, *_: Any, **__: Any) -> bool:
    with DisableTorchFunction():
        return _PINNED in vars(tensor.untyped_storage())


def _device_of(func: Any, tensor: Tensor) -> Any:
    index = gpu_of(tensor)
    if index is None:
        return func(tensor)
    return cuda_device(index) if _is_program(caller()) else STAND_IN_DEVICES[index]


def _is_cuda(func: Any, tensor: Tensor) -> bool:
    return gpu_of(tensor) is not None and _is_program(caller())


def _is_cpu(func: Any, tensor: Tensor) -> Any:
    return func(tensor) and not (gpu_of(tensor) is not None and _is_program(caller()))


def _get_device(func: Any, tensor: Tensor) -> Any:
    index = gpu_of(tensor)
    return index if index is not None and _is_program(caller()) else func(tensor)


_tensor: Final[Any] = Tensor
SPECIAL: Final[dict[Any, Any]] = {
    Tensor.pin_memory: _pin,
    Tensor.is_pinned: _is_pinned,
    Tensor.get_device: _get_device,
    _tensor.device.__get__: _device_of,
    _tensor.is_cuda.__get__: _is_cuda,
    _tensor.is_cpu.__get__: _is_cpu,
    _tensor.grad.__get__: beside_tensor,
}


def _storage_on_gpu(storage: Any, index: int) -> Any:
    if vars(storage.untyped()).get(MARK) != index:
        storage = storage.clone()
        vars(storage.untyped())[MARK] = index
    return storage


def install() -> None:
    """Cover the moves and questions that no mode sees."""

    def storage_to_gpu(original: Any, storage: Any, device: Any = None, *_: Any, **__: Any) -> Any:
        return _storage_on_gpu(storage, gpu_index("cuda" if device is None else device) or 0)

    for storage in (torch.UntypedStorage, torch.TypedStorage):
        for_good.wrap(storage, "cuda")(storage_to_gpu)

    def marked(storage: Any, device: Any) -> Any:
        if (index := gpu_index(device)) is not None:
            vars(storage)[MARK] = index
        return storage

    @for_good.wrap(bindings, "_construct_storage_from_data_pointer")
    def storage_at(original: Any, address: int, device: Any, size: int) -> Any:
        return marked(original(address, as_device(device), size), device)

    @for_good.wrap(torch.UntypedStorage, "__new__")
    def new_storage(original: Any, *args: Any, device: Any = None, **kwargs: Any) -> Any:
        named = {} if device is None else {"device": as_device(device)}
        return marked(original(*args, **kwargs, **named), device)

    @for_good.wrap(torch.serialization, "default_restore_location")
    def restore(original: Any, storage: Any, location: str) -> Any:
        index = gpu_index(location)
        return original(storage, location) if index is None else _storage_on_gpu(storage, index)

    true_default = torch.get_default_device

    def default_device() -> torch.device:
        index = gpu_index(_device.CURRENT_DEVICE)
        return true_default() if index is None else cuda_device(index)

    tell_program(torch, "get_default_device", default_device)

    def device_type(mesh: Any) -> Any:
        is_told = mesh._device_type is STAND_IN_TYPE and _is_program(module_of(frame_at(1)))
        return "cuda" if is_told else mesh._device_type

    for_good.replace(DeviceMesh, "device_type", lambda _: property(device_type))
