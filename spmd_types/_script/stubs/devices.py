"""Sending what a script means for CUDA to the CPU."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from typing import Any, Final

import torch
from torch import Tensor
from torch.nn.attention import flex_attention
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from ..._torch.dispatch import KernelMode
from ..._torch.engine import wrap_run_backward
from ..._torch.patching import for_good
from ..._torch.private import (
    bindings,
    count_function_modes,
    parse_to,
    pop_dispatch_mode,
    pop_function_mode,
    push_dispatch_mode,
    push_function_mode,
)
from ..cards import CARDS, DEFAULT_CARD

# PyTorch is given these in place of CUDA's. They equal the CPU's, and we know them by identity.
STAND_IN_TYPE: Final = "".join(["c", "p", "u"])
STAND_IN_DEVICES: Final = tuple(torch.device("cpu") for _ in range(128))
_INDEX_BY_ID: Final = {id(device): index for index, device in enumerate(STAND_IN_DEVICES)}


class CurrentGpu:
    card = CARDS[DEFAULT_CARD]
    index = 0
    is_chosen = False
    """Whether the script has called `set_device`."""
    is_used = False
    """Whether any tensor has been put on a GPU."""


def gpu_index(device: Any) -> int | None:
    """Which GPU is meant by a CUDA device, in any spelling, or by its stand-in."""
    if type(device) is int:
        return device
    if isinstance(device, torch.device):
        if device.type != "cuda":
            return _INDEX_BY_ID.get(id(device))
        return CurrentGpu.index if device.index is None else device.index
    if isinstance(device, str):
        kind, _, index = device.partition(":")
        if kind == "cuda" or device is STAND_IN_TYPE:
            return int(index) if index else CurrentGpu.index
    return None


def on_cpu(device: Any) -> Any:
    index = gpu_index(device)
    if index is None:
        return device
    return STAND_IN_TYPE if device == "cuda" or device is STAND_IN_TYPE else STAND_IN_DEVICES[index]


def as_device(device: Any) -> Any:
    """As `on_cpu`, but a GPU gives a `torch.device` however it is spelt."""
    index = gpu_index(device)
    return device if index is None else STAND_IN_DEVICES[index]


def without_cuda(kind: Any) -> Any:
    """For the name of a tensor type, such as `torch.cuda.FloatTensor`."""
    return kind.replace(".cuda.", ".") if isinstance(kind, str) else kind


def _parse_to(func: Any, *args: Any, **kwargs: Any) -> Any:
    if not args or gpu_index(args[0]) is None:
        return func(*args, **kwargs)
    return STAND_IN_DEVICES[gpu_index(args[0]) or 0], *func("cpu", *args[1:], **kwargs)[1:]


class OnCpu(TorchFunctionMode):
    """It maps `device=`. Each of `special` stands for a function, and is given it first."""

    def __init__(self, special: Mapping[Any, Callable[..., Any]]) -> None:
        super().__init__()
        self._special = {parse_to: _parse_to, **special}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        special = self._special.get(func)
        if not kwargs:
            return special(func, *args) if special else func(*args)
        if "device" in kwargs and func is not torch.device:
            kwargs = {**kwargs, "device": on_cpu(kwargs["device"])}
        if kwargs.get("pin_memory"):
            kwargs = {**kwargs, "pin_memory": False}
        return special(func, *args, **kwargs) if special else func(*args, **kwargs)


def install(functions: OnCpu, kernels: KernelMode) -> None:
    """Put the modes on this thread and on every later one, for good."""

    def push_modes() -> None:
        push_function_mode(functions)
        push_dispatch_mode(kernels)

    @for_good.wrap(threading.Thread, "_bootstrap_inner")
    def run_thread(original: Any, thread: threading.Thread) -> None:
        push_modes()
        try:
            original(thread)
        finally:
            pop_dispatch_mode(None)
            pop_function_mode()

    def run_backward(original: Any, *args: Any, **kwargs: Any) -> Any:
        """`backward` is called with the modes popped, but hooks and recomputation need ours."""
        before = _get_current_function_mode_stack()
        _restack(before if functions in before else [functions, *before])
        try:
            return original(*args, **kwargs)
        finally:
            _restack(before)

    torch.compiler.set_stance("force_eager")
    _map_device_arguments()
    KernelMode.installed += 1
    wrap_run_backward(for_good, run_backward)
    push_modes()


def _restack(modes: list[Any]) -> None:
    for _ in range(count_function_modes()):
        pop_function_mode()
    for mode in modes:
        push_function_mode(mode)


def _map_device_arguments() -> None:
    """Those that no mode sees."""

    @for_good.wrap(DeviceContext, "__init__")
    def default_device(original: Any, self: Any, device: Any) -> None:
        original(self, on_cpu(device))

    @for_good.wrap(torch.autocast, "__init__")
    def autocast(
        original: Any, self: Any, device_type: str, dtype: Any = None, *rest: Any, **named: Any
    ) -> None:
        if gpu_index(device_type) is not None and dtype is None:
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

    @for_good.wrap(torch, "set_default_tensor_type")
    def default_type(original: Any, kind: Any) -> None:
        original(without_cuda(kind))


def make_cuda_generators_with(make: Callable[[int], torch.Generator]) -> None:
    """`torch.Generator(device)` gives `make(index)` for a GPU."""
    generator = torch.Generator

    class AnyGenerator(type):
        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, generator)

        def __call__(cls, device: Any = "cpu") -> Any:
            index = gpu_index(device)
            return generator(device) if index is None else make(index)

    for_good.replace(
        torch, "Generator", lambda _: AnyGenerator("Generator", (), {"__module__": "torch"})
    )
