"""Compiled GPU code has no stand-in. Its first use is refused by name, before it can go wrong."""

from __future__ import annotations

import functools
import inspect
import os
import types
from collections.abc import Callable
from importlib.machinery import ExtensionFileLoader
from typing import Any, Final, NoReturn

import torch
from torch import Tensor

from ...._checker.loader import after_import
from ...._torch.arguments import tensors_in
from ...._torch.patching import for_good
from ...._torch.private import DispatchKey

_ADVICE: Final = (
    "needs a real GPU, and has no stand-in on the CPU. Turn it off by the script's own options, "
    "or run on GPUs with `verify --device cuda` or `run`"
)
# An ELF file names the libraries that it needs near its start, and its sections near its end.
_BYTES_SEARCHED: Final = 4 << 20
_RUN_ON_CPU: Final = (
    DispatchKey.CPU,
    DispatchKey.CompositeExplicitAutograd,
    DispatchKey.CompositeExplicitAutogradNonFunctional,
    DispatchKey.CompositeImplicitAutograd,
)


def refuse(name: str, *args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(f"`{name}` {_ADVICE}") from None


def needs_gpu(op: Any) -> bool:
    has = op.has_kernel_for_dispatch_key
    return has(DispatchKey.CUDA) and not any(map(has, _RUN_ON_CPU))


def _is_for_cuda(path: str) -> bool:
    """Whether it is an extension of PyTorch that has CUDA's kernels, or launches them."""
    if path.startswith(os.path.join(os.path.dirname(torch.__file__), "")):
        return False
    with open(path, "rb") as file:
        data = file.read(_BYTES_SEARCHED)
        if b"libc10" not in data:
            return False
        file.seek(max(os.path.getsize(path) - _BYTES_SEARCHED, 0))
        return b"libcudart" in data or b"libc10_cuda" in data or b".nv_fatbin" in file.read()


def _guard(module: types.ModuleType, is_on_gpu: Callable[[Tensor], bool]) -> None:
    """The same extension may have functions for the CPU, as an offloaded optimizer does."""

    def call(name: str, original: Any, *args: Any, **kwargs: Any) -> Any:
        if any(map(is_on_gpu, tensors_in((args, kwargs)))):
            refuse(name)
        return original(*args, **kwargs)

    for name, value in list(vars(module).items()):
        if inspect.isbuiltin(value):
            for_good.wrap(module, name)(functools.partial(call, f"{module.__name__}.{name}"))
        elif inspect.ismodule(value) and value.__name__ == f"{module.__name__}.{name}":
            _guard(value, is_on_gpu)


def install(is_on_gpu: Callable[[Tensor], bool]) -> None:
    @for_good.wrap(ExtensionFileLoader, "create_module")
    def load(original: Any, loader: Any, spec: Any) -> Any:
        try:
            return original(loader, spec)
        except ImportError as error:
            if not (os.path.isfile(loader.path) and _is_for_cuda(loader.path)):
                raise
            raise ImportError(f"`{spec.name}` {_ADVICE} ({error})", name=spec.name) from None

    @for_good.wrap(ExtensionFileLoader, "exec_module")
    def execute(original: Any, loader: Any, module: types.ModuleType) -> None:
        original(loader, module)
        if _is_for_cuda(loader.path):
            _guard(module, is_on_gpu)

    after_import("torch.utils.cpp_extension", _name_what_cannot_be_built)


def _name_what_cannot_be_built(builder: Any) -> None:
    @for_good.wrap(builder, "_jit_compile")
    def build(original: Any, name: str, sources: Any, *args: Any, **kwargs: Any) -> Any:
        paths = [sources] if isinstance(sources, str) else sources
        if builder.CUDA_HOME is None and any(str(path).endswith(".cu") for path in paths):
            raise OSError(f"`{name}` {_ADVICE}")  # PyTorch raises an OSError too.
        return original(name, sources, *args, **kwargs)
