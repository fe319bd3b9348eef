"""A GPU that computes nothing: only the dry run knows which tensors are on it."""

from __future__ import annotations

import contextlib
from typing import Any, Final, cast

import torch
from torch import Tensor
from torch.nn.functional import batch_norm, scaled_dot_product_attention
from torch.utils.data import DataLoader

from ..._core.diagnostics.findings import UnverifiedKind
from ..._runtime.scope import unverified
from ..._script.cards import Card
from ..._script.stubs import cuda, devices, fsdp1, generators, moves
from ..._script.stubs.answers import always
from ..._script.stubs.devices import STAND_IN_DEVICES, gpu_index, on_cpu
from ..._script.stubs.kernels import cuda_attention, extensions, flash_attn_package, graphs, triton
from ..._script.stubs.marks import MARK, gpu_of
from ..._torch.patching import for_good
from ..._torch.private import DisableDispatch, DisableTorchFunction
from .. import untold
from ..dataless import forget_values, is_dataless, placeholder
from ..kernels import NoDevices
from ..loops import note_placeholder

_WITHOUT_WORKERS: Final = {
    "num_workers": 0,
    "pin_memory": False,
    "timeout": 0,
    "persistent_workers": False,
}


def _device_of(func: Any, tensor: Tensor) -> Any:
    index = gpu_of(tensor)
    return func(tensor) if index is None else STAND_IN_DEVICES[index]


def _stay(func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return tensor


def _read(func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    """These read memory without the dispatcher."""
    with DisableTorchFunction():
        if type(tensor) in (Tensor, torch.nn.Parameter) and is_dataless(tensor):
            note_placeholder()
            with DisableDispatch():
                filled = placeholder(tensor).expand(tensor.shape)
                if func.__name__ == "__repr__":
                    return func(filled, *args, **kwargs)
                return func(filled.clone().requires_grad_(tensor.requires_grad), *args, **kwargs)
    with DisableDispatch() if type(tensor) is Tensor else contextlib.nullcontext():
        return func(tensor, *args, **kwargs)


def _attend(func: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Any:
    """Flex attention has no backward on the CPU. Plain attention has the same shapes."""
    output = scaled_dot_product_attention(query, key, value, enable_gqa=True)
    statistics = output.sum(-1, dtype=torch.float32)
    return output, statistics, statistics.detach()


_SPECIAL: Final[dict[Any, Any]] = {
    cast(Any, Tensor).device.__get__: _device_of,
    torch.ops.higher_order.flex_attention: _attend,
    Tensor.pin_memory: _stay,
    **dict.fromkeys((Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__repr__), _read),
}


def install(kernels: NoDevices, card: Card, gpus: int) -> None:
    cuda.install(card, gpus, generators.ANSWERS)
    _load_without_workers()
    _leave_storages()
    _normalise_alone()
    for part in (generators, moves, untold, fsdp1, cuda_attention, flash_attn_package, graphs):
        part.install()
    triton.install(skip_writing=None if kernels.real else forget_values)
    extensions.install(is_on_gpu=always(True))
    attention = cuda_attention.SPECIAL | (cuda_attention.WITH_VALUES if kernels.real else {})
    devices.install(moves.Functions({**_SPECIAL, **attention}, untold.hear_device), kernels)


def _load_without_workers() -> None:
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


def _leave_storages() -> None:
    for storage in (torch.UntypedStorage, torch.TypedStorage):
        for_good.wrap(storage, "cuda")(_stay)

    @for_good.wrap(torch.serialization, "default_restore_location")
    def restore(original: Any, storage: Any, location: str) -> Any:
        restored = original(storage, str(on_cpu(location)))
        if (index := gpu_index(location)) is not None:
            vars(restored.untyped())[MARK] = index
        return restored


def _normalise_alone() -> None:
    @for_good.wrap(torch.nn.SyncBatchNorm, "forward")
    def normalise(original: Any, norm: Any, input: Tensor) -> Any:
        if not norm.training:
            return original(norm, input)
        unverified("SyncBatchNorm does not exchange its statistics here", UnverifiedKind.STAND_IN)
        return batch_norm(input, None, None, norm.weight, norm.bias, training=True, eps=norm.eps)
