"""A GPU that computes nothing: tensors stay where they are, and random state is not kept."""

from __future__ import annotations

import contextlib
from typing import Any, Final

import torch
from torch import Tensor
from torch.nn.functional import batch_norm, scaled_dot_product_attention
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.data import DataLoader

from ..._core.diagnostics.findings import UnverifiedKind
from ..._runtime.scope import unverified
from ..._script.cards import Card
from ..._script.stubs import cuda, devices, fsdp1
from ..._script.stubs.answers import always, nothing
from ..._script.stubs.devices import on_cpu, without_cuda
from ..._script.stubs.kernels import cuda_attention, extensions, flash_attn_package, graphs, triton
from ..._torch.patching import for_good
from ..._torch.private import DisableTorchFunction, Generator
from ..dataless import forget_values, is_dataless, placeholder
from ..kernels import NoDevices
from ..loops import note_placeholder

_SEEDING: Final = "manual_seed manual_seed_all seed seed_all set_rng_state set_rng_state_all"
_WITHOUT_WORKERS: Final = {
    "num_workers": 0,
    "pin_memory": False,
    "timeout": 0,
    "persistent_workers": False,
}


def _to(func: Any, first: Any, *args: Any, **kwargs: Any) -> Any:
    return func(first, *map(on_cpu, args[:1]), *args[1:], **kwargs)


def _convert(func: Any, tensor: Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    if dtype is None:  # Megatron asserts on this name.
        return func(tensor).replace("torch.", "torch.cuda.", 1)
    return func(tensor, without_cuda(dtype), *args, **kwargs)


def _stay(func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return tensor


def _read(func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    """These read memory without the dispatcher."""
    with DisableTorchFunction(), _disable_current_modes():
        if type(tensor) in (Tensor, torch.nn.Parameter) and is_dataless(tensor):
            note_placeholder()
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
    Tensor.type: _convert,
    torch.ops.higher_order.flex_attention: _attend,
    **dict.fromkeys((Tensor.cuda, Tensor.pin_memory), _stay),
    **dict.fromkeys((Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__repr__), _read),
}


def _random_state(*args: Any, **kwargs: Any) -> Tensor:
    return torch.get_rng_state()


def install(kernels: NoDevices, card: Card, gpus: int) -> None:
    cuda.install(
        card,
        gpus,
        {
            **dict.fromkeys(_SEEDING.split(), nothing),
            "get_rng_state": _random_state,
            "get_rng_state_all": always([torch.get_rng_state()] * gpus),
        },
    )
    devices.make_cuda_generators_with(lambda index: Generator())
    _load_without_workers()
    _leave_storages()
    _normalise_alone()
    for part in (fsdp1, cuda_attention, flash_attn_package, graphs):
        part.install()
    triton.install(skip_writing=None if kernels.real else forget_values)
    extensions.install(is_on_gpu=always(True))
    attention = cuda_attention.SPECIAL | (cuda_attention.WITH_VALUES if kernels.real else {})
    devices.install(devices.OnCpu({**_SPECIAL, **attention}), kernels)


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
        return original(storage, str(on_cpu(location)))


def _normalise_alone() -> None:
    @for_good.wrap(torch.nn.SyncBatchNorm, "forward")
    def normalise(original: Any, norm: Any, input: Tensor) -> Any:
        if not norm.training:
            return original(norm, input)
        unverified("SyncBatchNorm does not exchange its statistics here", UnverifiedKind.STAND_IN)
        return batch_norm(input, None, None, norm.weight, norm.bias, training=True, eps=norm.eps)
