"""Following which tensors would be on a GPU: moves copy and mark them, and ops spread the marks."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final, TypeAlias

import torch
from torch import Tensor
from torch.distributed.fsdp._fully_shard import _fsdp_init, _fully_shard
from torch.utils import _device

from ..._torch.dispatch import KernelMode
from ..._torch.frames import frame_at, module_of
from ..._torch.patching import for_good
from ..._torch.private import FAKE_MODE, DisableTorchFunction, get_dispatch_mode, parse_to
from . import generators
from .answers import nothing
from .devices import (
    STAND_IN_DEVICES,
    STAND_IN_TYPE,
    CurrentGpu,
    OnCpu,
    as_device,
    gpu_index,
    on_cpu,
    without_cuda,
)
from .marks import MARK, first_gpu, gpu_of, mark

Kernel: TypeAlias = Callable[[Any, Sequence[Any], dict[str, Any]], Any]

_HOST: Final = -1
_PASSING_ON: Final = ("__torch_function__", "handle_torch_function")
_CONSTRUCTORS: Final = _device._device_constructors()
_CONVERTERS: Final = (torch.tensor, torch.as_tensor, torch.asarray)
cuda_device: Final = functools.cache(functools.partial(torch.device, "cuda"))


class _CallInProgress(threading.local):
    """What the kernels of a call cannot tell from their own arguments."""

    call: tuple[int | None, Sequence[Any]] = (None, ())
    """The device that it names, if any, and its operands."""


_thread: Final = _CallInProgress()


class Functions(OnCpu):
    """`on_device_named` hears of each device that is given to a call."""

    def __init__(
        self,
        special: Mapping[Any, Callable[..., Any]],
        on_device_named: Callable[[Any], None] = nothing,
    ) -> None:
        super().__init__({**_MOVES, Tensor.to: self._to, torch.device: self._device, **special})
        self._unusual = frozenset({*self._special, *_CONSTRUCTORS})
        self._on_device_named = on_device_named

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not kwargs and func not in self._unusual:  # Most calls, so they take the short way.
            outer, _thread.call = _thread.call, (None, args)
            try:
                return func(*args)
            finally:
                _thread.call = outer
        device, operands, named = kwargs.get("device") if kwargs else None, args, None
        if func in _CONSTRUCTORS:
            device, operands = _device.CURRENT_DEVICE if device is None else device, ()
        # `to` decides for itself, since PyTorch also says "cpu" where it means a stand-in.
        if device is not None and func is not Tensor.to:
            self._on_device_named(device)
            named = _HOST if (index := gpu_index(device)) is None else index
        outer, _thread.call = _thread.call, (named, operands)
        try:
            result = super().__torch_function__(func, types, args, kwargs)
        finally:
            _thread.call = outer
        if named is not None and named != _HOST and func in _CONVERTERS:
            # These may have shared the memory of a tensor or an array, which a GPU cannot.
            return result if gpu_of(result) == named else _move(result, named)
        return result

    def _to(self, func: Any, tensor: Tensor, *args: Any, copy: bool = False, **kwargs: Any) -> Any:
        device = args[0] if args else kwargs.get("device")
        self._on_device_named(device)
        place = gpu_of(device) if isinstance(device, Tensor) else gpu_index(device)
        if place is None and isinstance(device, (str, torch.device)) and str(device)[:3] == "cpu":
            module = caller()
            # The rest of PyTorch may have that name from a stand-in, and does right without a copy.
            if not module.startswith("torch.") or module == "torch.nn.modules.module":
                place = _HOST
        if place is None:
            return func(tensor, *args, **kwargs, **({"copy": True} if copy else {}))
        if len(args) == (3 if isinstance(device, Tensor) else 4):
            *args, copy = args  # type: ignore[assignment]
        _, dtype, _, layout = parse_to(*map(on_cpu, args[:1]), *args[1:], **kwargs)
        return _move(tensor, place, dtype, copy=copy, memory_format=layout or torch.preserve_format)

    def _device(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        """A stand-in stays one. A bare number is a GPU, which a build without CUDA would refuse."""
        given = args[0] if args else kwargs.get("device", kwargs.get("type"))
        self._on_device_named(given)
        if type(given) is int:
            return cuda_device(given)
        if gpu_index(given) is not None and str(given) == "cpu":
            return STAND_IN_DEVICES[gpu_index(given) or 0]
        return func(*args, **kwargs)


class Kernels(KernelMode):
    """Runs what `choose` gives for an op, with its device's generator, and marks the results."""

    def __init__(self) -> None:
        super().__init__()
        self._kernels: dict[int, tuple[Any, Kernel]] = {}
        """With each op, by its identity, since its hash is slow."""

    def choose(self, func: Any) -> Kernel:
        raise NotImplementedError

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types or get_dispatch_mode(FAKE_MODE) is not None:
            first_gpu(args if types else ())  # It passes a mesh's device on to the local tensors.
            return super().__torch_dispatch__(func, types, args, kwargs)
        with DisableTorchFunction():  # As the base would, in two calls fewer.
            known = self._kernels.get(id(func))
            return (known[1] if known else self.run)(func, args, kwargs or {})

    def run(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if id(func) not in self._kernels:
            self._kernels[id(func)] = func, _placing(func, self.choose(func))
        return self._kernels[id(func)][1](func, args, kwargs)


def natively(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return func(*args, **kwargs)


def _placing(op: Any, kernel: Kernel) -> Kernel:
    is_random = updates_first = False
    if not isinstance(op, torch._ops.HigherOrderOperator):
        name, is_random = op.overloadpacket.__name__, torch.Tag.nondeterministic_seeded in op.tags
        gives_alias = op.namespace == "c10d" or any(x.alias_info for x in op._schema.returns)
        updates_first = op.namespace == "aten" and name.endswith("_") and "copy_" not in name
        if gives_alias and not (updates_first or is_random):
            return kernel

    def run(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        index, operands = _thread.call
        if index is None:
            try:  # Nearly every op is settled here, much faster than by `first_gpu`.
                index = args[0].untyped_storage().__dict__[MARK]
            except (AttributeError, LookupError, RuntimeError):
                index = first_gpu(args)
                if index is None and not (args and isinstance(args[0], Tensor)):
                    index = first_gpu((*kwargs.values(), *operands))
            else:
                if updates_first and not is_random:
                    return kernel(func, args, kwargs)
        elif index == _HOST:
            index = None
        if is_random:
            result = generators.draw(lambda: kernel(func, args, kwargs), args, kwargs, index)
        else:
            result = kernel(func, args, kwargs)
        if index is None:
            return result
        CurrentGpu.is_used = True
        try:
            result.untyped_storage().__dict__.setdefault(MARK, index)
        except (AttributeError, RuntimeError):
            mark(result, index)
        return result

    return run


def caller() -> str:
    """The module that made the call which a special function stands for."""
    frame = frame_at(2)
    while frame.f_back and frame.f_code.co_name in _PASSING_ON:
        frame = frame.f_back
    return module_of(frame)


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


def beside_tensor(func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    """For a result that no kernel of ours has seen being made."""
    result, device = func(tensor, *args, **kwargs), kwargs.get("device")
    index = gpu_of(tensor) if device is None else gpu_index(device)
    if index is not None:
        mark(result, index)
    return result


_MOVES: Final[dict[Any, Any]] = {
    Tensor.cuda: _cuda,
    Tensor.cpu: _cpu,
    Tensor.type: _type,
    Tensor.type_as: _type_as,
    **dict.fromkeys((Tensor.__deepcopy__, Tensor.new_tensor), beside_tensor),
}


def install() -> None:
    @for_good.wrap(_fsdp_init, "_get_device_from_mesh", also=[_fully_shard])
    def device_of(original: Any, mesh: Any) -> Any:
        return as_device("cuda") if mesh.device_type is STAND_IN_TYPE else original(mesh)
