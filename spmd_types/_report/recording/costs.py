"""How much work an op is: its FLOPs, and the bytes that it reads and writes."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any, Final, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from ..._torch.arguments import tensors_in
from ..records import Precision

_FREE: Final = frozenset(
    {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "set_", "resize_", "record_stream"}
)
_LOOKUPS: Final = frozenset({"embedding", "gather", "index", "index_select", "nll_loss2d_forward"})
_BOOKKEEPING: Final = ("profiler", "prim", "c10d", "_c10d_functional")
_ATTENTION: Final = "_scaled_dot_product_flash_attention_for_cpu"


class Traits(NamedTuple):
    name: str
    is_free: bool
    """Whether it runs no kernel, as views and `empty` do not."""
    reads: bool
    written: tuple[tuple[int, str], ...]


@functools.cache
def traits_of(func: Any) -> Traits:
    if not isinstance(func, torch._ops.OpOverload):
        return Traits(func.name(), False, True, ())
    name, is_aten = func.overloadpacket.__name__, func.namespace == "aten"
    is_free = func.is_view or torch.Tag.inplace_view in func.tags or func.namespace in _BOOKKEEPING
    is_free = is_free or (is_aten and (name in _FREE or "empty" in name.split("_")))
    only_fills = name.endswith("_like") or name.startswith("new_") or name in ("zero_", "fill_")
    written = tuple(
        (at, argument.name)
        for at, argument in enumerate(func._schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
    )
    return Traits(name, is_free, not (is_aten and only_fills), written)


def written_by(traits: Traits, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    return tensors_in(
        [args[at] if at < len(args) else kwargs.get(name) for at, name in traits.written]
    )


def size_of(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() * tensor.itemsize for tensor in tensors)


def bytes_moved(traits: Traits, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> int:
    if traits.name in _LOOKUPS:
        return 2 * size_of(outputs)
    read = inputs[traits.name == "copy_" :] if traits.reads else ()
    return size_of(outputs) + sum(map(_distinct_bytes, read))


def _distinct_bytes(tensor: Tensor) -> int:
    """An expanded tensor is read once."""
    if tensor.layout is not torch.strided or tensor.is_nested:
        return 0
    return min(tensor.numel() * tensor.itemsize, tensor.untyped_storage().nbytes())


def flops_of(func: Any, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> int:
    """Of matrix products, convolutions and attention. Other ops are bound by memory."""
    if name.startswith(_ATTENTION):
        return _attention_flops(func, args, kwargs)
    formula = flop_registry.get(getattr(func, "overloadpacket", None))
    try:
        return int(formula(*args, **kwargs, out_val=result)) if formula else 0
    except (AssertionError, RuntimeError, TypeError, ValueError):  # Shapes that it does not know.
        return 0


def precision_of(name: str, inputs: Sequence[Tensor]) -> Precision:
    """As a GPU would multiply them. A bias or a scale may be wider than the matrices."""
    numbers = [each for each in inputs if each.is_floating_point() or each.dtype is torch.int8]
    size = min((each.itemsize for each in numbers), default=8)
    if size != 4:
        return {1: Precision.FP8, 2: Precision.HALF}.get(size, Precision.FULL)
    backends: Any = torch.backends
    settings = backends.cudnn.conv if "conv" in name else backends.cuda.matmul
    return Precision.TF32 if settings.fp32_precision == "tf32" else Precision.FULL


def _attention_flops(func: Any, args: Any, kwargs: dict[str, Any]) -> int:
    """PyTorch has no formula for the CPU's kernel, which `check` runs in place of CUDA's."""
    given = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
    products = 5 if "grad_out" in given else 2
    flops: int = 2 * products * given["query"].numel() * given["key"].shape[-2]
    return flops // 2 if given.get("is_causal") else flops
