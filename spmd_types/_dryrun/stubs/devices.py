"""Sending what a script means for CUDA to the CPU."""

from __future__ import annotations

import contextlib
import threading
from typing import Any, Final

import torch
from torch import Tensor
from torch.nn.attention import flex_attention
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.data import DataLoader

from ..._core.diagnostics.findings import UnverifiedKind
from ..._runtime.scope import unverified
from ..._torch.dispatch import KernelMode
from ..._torch.engine import wrap_run_backward
from ..._torch.patching import for_good
from ..._torch.private import (
    DisableTorchFunction,
    bindings,
    count_function_modes,
    parse_to,
    pop_dispatch_mode,
    pop_function_mode,
    push_dispatch_mode,
    push_function_mode,
)
from ..dataless import CPU, is_dataless, placeholder
from ..kernels import PLACEHOLDER_READ, NoDevices


def is_cuda(device: Any) -> bool:
    if isinstance(device, torch.device):
        return device.type == "cuda"
    return type(device) is int or (isinstance(device, str) and device.partition(":")[0] == "cuda")


def on_cpu(device: Any) -> Any:
    return ("cpu" if isinstance(device, str) else CPU) if is_cuda(device) else device


def _to(func: Any, first: Any, *args: Any, **kwargs: Any) -> Any:
    return func(first, *map(on_cpu, args[:1]), *args[1:], **kwargs)


def _parse_to(func: Any, *args: Any, **kwargs: Any) -> Any:
    return func(*map(on_cpu, args[:1]), *args[1:], **kwargs)


def _convert(func: Any, tensor: Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    if dtype is None:  # Megatron asserts on this name.
        return func(tensor).replace("torch.", "torch.cuda.", 1)
    return func(tensor, _without_cuda(dtype), *args, **kwargs)


def _without_cuda(kind: Any) -> Any:
    return kind.replace(".cuda.", ".") if isinstance(kind, str) else kind


def _stay(func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return tensor


def _read(func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    """These read memory without the dispatcher."""
    with DisableTorchFunction(), _disable_current_modes():
        if type(tensor) in (Tensor, torch.nn.Parameter) and is_dataless(tensor):
            unverified(PLACEHOLDER_READ, UnverifiedKind.PLACEHOLDER)
            filled = placeholder(tensor).expand(tensor.shape)
            if func.__name__ == "__repr__":
                return func(filled, *args, **kwargs)
            return func(filled.clone().requires_grad_(tensor.requires_grad), *args, **kwargs)
    with _disable_current_modes() if type(tensor) is Tensor else contextlib.nullcontext():
        return func(tensor, *args, **kwargs)


def _attend(func: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Any:
    """Flex attention has no backward on the CPU. Plain attention has the same shapes."""
    output = scaled_dot_product_attention(query, key, value, enable_gqa=True)
    statistics = output.sum(-1, dtype=torch.float32)
    return output, statistics, statistics.detach()


_SPECIAL: Final[dict[Any, Any]] = {
    Tensor.to: _to,
    parse_to: _parse_to,
    Tensor.type: _convert,
    torch.ops.higher_order.flex_attention: _attend,
    **dict.fromkeys((Tensor.cuda, Tensor.pin_memory), _stay),
    **dict.fromkeys((Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__repr__), _read),
}


class _OnCpu(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not kwargs:
            return _SPECIAL[func](func, *args) if func in _SPECIAL else func(*args)
        if "device" in kwargs and func is not torch.device:
            kwargs = {**kwargs, "device": on_cpu(kwargs["device"])}
        if kwargs.get("pin_memory"):
            kwargs = {**kwargs, "pin_memory": False}
        return _SPECIAL[func](func, *args, **kwargs) if func in _SPECIAL else func(*args, **kwargs)


_ON_CPU: Final = _OnCpu()


def _run_backward(original: Any, *args: Any, **kwargs: Any) -> Any:
    """`backward` is called with the modes popped, but hooks and recomputation need ours."""

    def restack(modes: list[Any]) -> None:
        for _ in range(count_function_modes()):
            pop_function_mode()
        for mode in modes:
            push_function_mode(mode)

    before = _get_current_function_mode_stack()
    restack(before if _ON_CPU in before else [_ON_CPU, *before])
    try:
        return original(*args, **kwargs)
    finally:
        restack(before)


def install(kernels: NoDevices) -> None:
    """Put the modes on this thread and on every later one, for good."""

    def push_modes() -> None:
        push_function_mode(_ON_CPU)
        push_dispatch_mode(kernels)

    @for_good.wrap(threading.Thread, "_bootstrap_inner")
    def run_thread(original: Any, thread: threading.Thread) -> None:
        push_modes()
        try:
            original(thread)
        finally:
            pop_dispatch_mode(None)
            pop_function_mode()

    @for_good.wrap(DataLoader, "_get_iterator")
    def load_here(original: Any, loader: Any) -> Any:
        asked = {name: getattr(loader, name) for name in _WITHOUT_WORKERS}
        vars(loader).update(_WITHOUT_WORKERS)
        try:
            return original(loader)
        finally:
            vars(loader).update(asked)

    @for_good.wrap(DataLoader, "check_worker_number_rationality")
    def say_nothing(original: Any, loader: Any) -> None:
        pass

    _map_device_arguments()
    KernelMode.installed = 1
    wrap_run_backward(for_good, _run_backward)
    push_modes()


_WITHOUT_WORKERS: Final = {
    "num_workers": 0,
    "pin_memory": False,
    "timeout": 0,
    "persistent_workers": False,
}


def _map_device_arguments() -> None:
    """Those that no mode sees."""

    @for_good.wrap(DeviceContext, "__init__")
    def default_device(original: Any, self: Any, device: Any) -> None:
        original(self, on_cpu(device))

    @for_good.wrap(torch.autocast, "__init__")
    def autocast(
        original: Any, self: Any, device_type: str, dtype: Any = None, *rest: Any, **named: Any
    ) -> None:
        if is_cuda(device_type) and dtype is None:
            dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled() else torch.half
        if dtype is torch.float32:  # CUDA takes it, and then casts nothing down.
            dtype, rest, named = None, (), {"enabled": False}
        original(self, on_cpu(device_type), dtype, *rest, **named)

    def ask_of_cpu(original: Any, device_type: str = "cuda") -> Any:
        return original(on_cpu(device_type))

    for name in ("is_autocast_enabled", "get_autocast_dtype"):
        for_good.wrap(torch, name)(ask_of_cpu)
    for_good.wrap(torch, "get_autocast_gpu_dtype")(lambda _: torch.get_autocast_dtype("cpu"))

    @for_good.wrap(torch.amp.GradScaler, "__init__")
    def scaler(original: Any, self: Any, device: str = "cuda", *rest: Any, **named: Any) -> None:
        original(self, on_cpu(device), *rest, **named)

    @for_good.wrap(torch.nn.parallel.DistributedDataParallel, "__init__")
    def ddp(original: Any, self: Any, module: Any, *rest: Any, **named: Any) -> None:
        named = {k: v for k, v in named.items() if k not in ("device_ids", "output_device")}
        original(self, module, None, None, *rest[2:], **named)

    for_good.wrap(Tensor, "record_stream")(lambda *_: None)
    for name in ("_validate_device", "_warn_once"):
        for_good.wrap(flex_attention, name)(lambda *_, **__: None)

    # The kernels that a script picks with `sdpa_kernel` may not exist for the CPU.
    for_good.wrap(bindings, "_set_sdp_use_math")(lambda original, _: original(True))

    for storage in (torch.UntypedStorage, torch.TypedStorage):
        for_good.wrap(storage, "cuda")(_stay)

    @for_good.wrap(torch.serialization, "default_restore_location")
    def restore(original: Any, storage: Any, location: str) -> Any:
        return original(storage, on_cpu(location))

    @for_good.wrap(torch, "set_default_tensor_type")
    def default_type(original: Any, kind: Any) -> None:
        original(_without_cuda(kind))

    generator = torch.Generator

    class AnyGenerator(type):
        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, generator)

        def __call__(cls, device: Any = "cpu") -> Any:
            return generator(on_cpu(device))

    for_good.replace(
        torch, "Generator", lambda _: AnyGenerator("Generator", (), {"__module__": "torch"})
    )
