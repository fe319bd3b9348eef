"""Following which tensors would be on a GPU: moves copy and mark them, and ops spread the marks."""

from __future__ import annotations

import functools
import threading
from collections.abc import Sequence
from typing import Any, Final, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.utils import _device

from ...._torch.dispatch import KernelMode
from ...._torch.frames import frame_at, module_of
from ...._torch.patching import for_good
from ...._torch.private import DisableTorchFunction, bindings, parse_to
from ..answers import tell_program
from ..devices import (
    STAND_IN_DEVICES,
    STAND_IN_TYPE,
    CurrentGpu,
    OnCpu,
    as_device,
    gpu_index,
    on_cpu,
    without_cuda,
)
from ..kernels.extensions import needs_gpu, refuse
from . import generators
from .marks import MARK, first_gpu, gpu_of, mark

_HOST: Final = -1
_PINNED: Final = "_spmd_types_pinned"
_PASSING_ON: Final = ("__torch_function__", "handle_torch_function")
_CONSTRUCTORS: Final = _device._device_constructors()
_cuda_device: Final = functools.cache(functools.partial(torch.device, "cuda"))


class _CallInProgress(threading.local):
    """What the kernels of a call cannot tell from their own arguments."""

    call: tuple[int | None, Sequence[Any]] = (None, ())
    """The device that it names, if any, and its operands."""


_thread: Final = _CallInProgress()


class Functions(OnCpu):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        device, operands = kwargs.get("device") if kwargs else None, args
        if func in _CONSTRUCTORS:
            device, operands = _device.CURRENT_DEVICE if device is None else device, ()
        # `to` decides for itself, since PyTorch also says "cpu" where it means a stand-in.
        named = None if device is None or func is Tensor.to else _place(device)
        outer, _thread.call = _thread.call, (named, operands)
        try:
            result = super().__torch_function__(func, types, args, kwargs)
        finally:
            _thread.call = outer
        if named is not None and named != _HOST and func in _CONVERTERS:
            return _converted(result, args[0] if args else None, named)
        return result


def _place(device: Any) -> int:
    index = gpu_index(device)
    return _HOST if index is None else index


_CONVERTERS: Final = (torch.tensor, torch.as_tensor, torch.asarray)


def _converted(result: Tensor, source: Any, index: int) -> Tensor:
    """These may have shared the memory of a tensor or an array, which a GPU cannot."""
    if gpu_of(result) != index:
        return _move(result, index)  # type: ignore[no-any-return]
    return result


class _Traits(NamedTuple):
    gives_alias: bool
    updates_first: bool
    is_random: bool


@functools.cache
def _traits(func: Any) -> _Traits:
    if isinstance(func, torch._ops.HigherOrderOperator):
        return _Traits(False, False, False)
    if needs_gpu(func):
        refuse(func.name())
    schema, name = func._schema, func.overloadpacket.__name__
    is_aten = func.namespace == "aten"
    return _Traits(
        func.namespace == "c10d" or any(each.alias_info for each in schema.returns),
        is_aten and name.endswith("_") and "copy_" not in name,
        torch.Tag.nondeterministic_seeded in func.tags,
    )


class Kernels(KernelMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types:
            first_gpu(args)  # It passes a mesh's device on to the local tensors.
        return super().__torch_dispatch__(func, types, args, kwargs)

    def run(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        traits = _traits(func)
        if traits.gives_alias and not (traits.updates_first or traits.is_random):
            return func(*args, **kwargs)
        index, operands = _thread.call
        if index is None:
            index = first_gpu(args)
        if index is None and not (args and isinstance(args[0], Tensor)):
            index = first_gpu((*kwargs.values(), *operands))
        index = None if index == _HOST else index
        if traits.is_random:
            result = generators.draw(func, args, kwargs, index)
        else:
            result = func(*args, **kwargs)
        if index is not None:
            mark(result, index)
        return result


def _caller() -> str:
    """The module that made the call which a function of `SPECIAL` stands for."""
    frame = frame_at(2)
    while frame.f_back and frame.f_code.co_name in _PASSING_ON:
        frame = frame.f_back
    return module_of(frame)


def _is_program(module: str) -> bool:
    return module.partition(".")[0] not in ("torch", "spmd_types")


def _move(tensor: Tensor, place: int, *args: Any, **kwargs: Any) -> Any:
    """`tensor.to(place, ...)`."""
    source = gpu_of(tensor)
    if place != (_HOST if source is None else source):
        kwargs["copy"] = True
    outer, _thread.call = _thread.call, (place, ())
    try:
        return Tensor.to(tensor, "cpu", *args, **kwargs)
    finally:
        _thread.call = outer


def _to(func: Any, tensor: Tensor, *args: Any, copy: bool = False, **kwargs: Any) -> Any:
    device = args[0] if args else kwargs.get("device")
    place = gpu_of(device) if isinstance(device, Tensor) else gpu_index(device)
    if place is None and isinstance(device, (str, torch.device)) and str(device)[:3] == "cpu":
        caller = _caller()
        # The rest of PyTorch may have that name from a stand-in, and does right without a copy.
        if not caller.startswith("torch.") or caller == "torch.nn.modules.module":
            place = _HOST
    if place is None:
        return func(tensor, *args, **kwargs, **({"copy": True} if copy else {}))
    if len(args) == (3 if isinstance(device, Tensor) else 4):
        *args, copy = args  # type: ignore[assignment]
    _, dtype, _, layout = parse_to(*map(on_cpu, args[:1]), *args[1:], **kwargs)
    return _move(tensor, place, dtype, copy=copy, memory_format=layout or torch.preserve_format)


def _cuda(func: Any, tensor: Tensor, device: Any = None, *_: Any, **kwargs: Any) -> Any:
    index = gpu_index("cuda" if device is None else device)
    layout = kwargs.get("memory_format", torch.preserve_format)
    return _move(tensor, CurrentGpu.index if index is None else index, memory_format=layout)


def _cpu(func: Any, tensor: Tensor, **kwargs: Any) -> Any:
    return _move(tensor, _HOST, **kwargs)


def _type(func: Any, tensor: Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    if dtype is None:
        name = func(tensor)
        return name if gpu_of(tensor) is None else name.replace("torch.", "torch.cuda.", 1)
    result = func(tensor, without_cuda(dtype), *args, **kwargs)
    return result if without_cuda(dtype) == dtype else _cuda(func, result)


def _type_as(func: Any, tensor: Tensor, other: Tensor) -> Any:
    index = gpu_of(other)
    return func(tensor, other) if index is None else _move(tensor, index, other.dtype)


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
    return _cuda_device(index) if _is_program(_caller()) else STAND_IN_DEVICES[index]


def _is_cuda(func: Any, tensor: Tensor) -> bool:
    return gpu_of(tensor) is not None and _is_program(_caller())


def _is_cpu(func: Any, tensor: Tensor) -> Any:
    return func(tensor) and not (gpu_of(tensor) is not None and _is_program(_caller()))


def _get_device(func: Any, tensor: Tensor) -> Any:
    index = gpu_of(tensor)
    return index if index is not None and _is_program(_caller()) else func(tensor)


def _make_device(func: Any, *args: Any, **kwargs: Any) -> Any:
    """A stand-in stays one. A bare number is a GPU, which a build without CUDA would refuse."""
    given = args[0] if args else kwargs.get("device", kwargs.get("type"))
    if type(given) is int:
        return _cuda_device(given)
    if gpu_index(given) is not None and str(given) == "cpu":
        return STAND_IN_DEVICES[gpu_index(given) or 0]
    return func(*args, **kwargs)


def _beside_tensor(func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    """For a result that no kernel of ours has seen being made."""
    result, device = func(tensor, *args, **kwargs), kwargs.get("device")
    index = gpu_of(tensor) if device is None else gpu_index(device)
    if index is not None:
        mark(result, index)
    return result


_tensor: Final[Any] = Tensor
SPECIAL: Final[dict[Any, Any]] = {
    Tensor.to: _to,
    Tensor.cuda: _cuda,
    Tensor.cpu: _cpu,
    Tensor.type: _type,
    Tensor.type_as: _type_as,
    Tensor.pin_memory: _pin,
    Tensor.is_pinned: _is_pinned,
    Tensor.get_device: _get_device,
    torch.device: _make_device,
    _tensor.device.__get__: _device_of,
    _tensor.is_cuda.__get__: _is_cuda,
    _tensor.is_cpu.__get__: _is_cpu,
    **dict.fromkeys((_tensor.grad.__get__, Tensor.__deepcopy__, Tensor.new_tensor), _beside_tensor),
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
        return true_default() if index is None else _cuda_device(index)

    tell_program(torch, "get_default_device", default_device)

    def device_type(mesh: Any) -> Any:
        is_told = mesh._device_type is STAND_IN_TYPE and _is_program(module_of(frame_at(1)))
        return "cuda" if is_told else mesh._device_type

    for_good.replace(DeviceMesh, "device_type", lambda _: property(device_type))
