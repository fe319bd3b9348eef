"""Triton's kernels, interpreted or skipped. They write through pointers, so we tell of it."""

from __future__ import annotations

import functools
import importlib
import inspect
import os
import types
from collections.abc import Callable
from typing import Any, Final

import torch
from torch import Tensor

from ...._checker.loader import after_import
from ...._core.diagnostics.findings import UnverifiedKind
from ...._core.tensor_type import UNKNOWN
from ...._runtime import memory
from ...._runtime.scope import current_scope, unverified
from ...._torch.patching import for_good
from ...._torch.private import DisableDispatch, DisableTorchFunction
from ..answers import always, nothing, tell_all
from ..devices import CurrentGpu
from .stores import written_parameters

_LIBRARY: Final = torch.library.Library("spmd_types_stand_in", "DEF")
_LIBRARY.define("triton_kernel(Tensor(a!) self, Tensor[] read) -> ()")
_LIBRARY.impl("triton_kernel", nothing, "CompositeExplicitAutograd")
_LIBRARY.impl("triton_kernel", torch.library.fallthrough_kernel, "Autograd")

WILL_WRITE: Final = torch.ops.spmd_types_stand_in.triton_kernel.default
"""It does nothing. Dispatch modes see it for each tensor that a kernel is about to write to."""


def install(skip_writing: Callable[[Tensor], None] | None) -> None:
    """With `skip_writing`, no kernel runs, and it is given each tensor that one would write to."""
    os.environ["TRITON_INTERPRET"] = "1"

    def launch(original: Any, kernel: Any, *args: Any, warmup: bool, **kwargs: Any) -> None:
        written = [] if warmup else _announce(kernel.fn, args, kwargs)
        with DisableTorchFunction(), DisableDispatch(), torch.no_grad():
            if skip_writing is None:
                original(kernel, *args, warmup=warmup, **kwargs)
            else:
                for tensor in written:
                    skip_writing(tensor)

    after_import(
        "triton.runtime.interpreter",
        lambda module: for_good.wrap(module.InterpretedFunction, "run")(launch),
    )
    after_import("triton", _do_without_a_compiler)


def _announce(kernel: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    named = {**dict(zip(inspect.signature(kernel).parameters, args, strict=False)), **kwargs}
    written = _tensors(tuple(named.get(name) for name in sorted(written_parameters(kernel))))
    read, is_checking = _tensors(tuple(named.values())), current_scope().memo is not None
    with DisableTorchFunction():
        for tensor in written:
            WILL_WRITE(tensor, read)
            if is_checking and not memory.is_parameter(tensor):
                memory.record_write(tensor, UNKNOWN)
    if is_checking:
        unverified(
            f"what the Triton kernel `{kernel.__name__}` writes has no known type",
            UnverifiedKind.STAND_IN,
        )
    return written


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, tuple):
        return [tensor for each in value for tensor in _tensors(each)]
    tensor = getattr(value, "base", value)  # A descriptor, or a tensor read as another dtype.
    return [tensor] if isinstance(tensor, Tensor) else []


@functools.cache
def _interpreted(function: Callable[..., Any]) -> Any:
    return importlib.import_module("triton.runtime.interpreter").InterpretedFunction(function)


def _do_without_a_compiler(triton: Any) -> None:
    # Triton's own functions may have been defined before it was told to interpret.
    @for_good.wrap(triton.JITFunction, "run")
    def run(original: Any, kernel: Any, *args: Any, **kwargs: Any) -> Any:
        return _interpreted(kernel.fn).run(*args, **kwargs)

    @for_good.wrap(triton.JITFunction, "__call__")
    def call(original: Any, kernel: Any, *args: Any, **kwargs: Any) -> Any:
        return _interpreted(kernel.fn)(*args, **kwargs)

    tell_all(triton.runtime.Autotuner, "_bench", always([1.0] * 3))  # So the first config wins.
    card = CurrentGpu.card
    properties = {"multiprocessor_count": card.processors, "warpSize": 32}
    properties |= {"max_shared_mem": 96 << 10, "max_num_regs": 1 << 16}
    target = triton.backends.compiler.GPUTarget("cuda", 10 * card.major + card.minor, 32)
    driver = types.SimpleNamespace(
        get_current_target=always(target),
        get_current_device=lambda: CurrentGpu.index,
        get_current_stream=always(0),
        get_active_torch_device=lambda: torch.device("cuda", CurrentGpu.index),
        utils=types.SimpleNamespace(get_device_properties=always(properties)),
    )
    triton.runtime.driver.set_active(driver)
