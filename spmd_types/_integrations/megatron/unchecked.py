"""What Megatron does besides computing: generator states, scratch memory and logging."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, Final

from ..._core.tensor_type import Content, TensorType
from ..._torch.frames import frame_at, module_of
from .. import sdk
from ..sdk import Original
from .meshes import current_axes
from .package import megatron
from .parameters import declare_batch

_FINALIZE: Final = "megatron.core.distributed.finalize_model_grads"

megatron.trust("transformer.moe.router", "save_to_aux_losses_tracker")
megatron.trust("transformer.moe.moe_utils", "reduce_aux_losses_tracker_across_ranks")
# `distribute_saved_activations` parks a checkpoint's input in pieces, and it comes back as it was.
megatron.trust(
    "tensor_parallel.random",
    "split_tensor_into_1d_equal_chunks",
    "safely_set_viewless_tensor_data",
)


@megatron.patch("tensor_parallel.random", "gather_split_1d_tensor")
@megatron.patch("utils:GlobalMemoryBuffer", "get_tensor")
def _scratch(original: Original, *args: Any, **kwargs: Any) -> Any:
    tensor = sdk.run_unchecked(original, *args, **kwargs)
    if sdk.current_scope().session is not None:
        sdk.stamp(tensor, TensorType.of({}, content=Content.OPAQUE))
    return tensor


@megatron.patch("utils", "_kernel_make_viewless_tensor")
def _viewless(original: Original, inp: Any, *args: Any, **kwargs: Any) -> Any:
    alias = sdk.run_unchecked(original, inp, *args, **kwargs)
    if sdk.current_scope().session is not None:
        sdk.run_unchecked(sdk.carry_types, inp, alias)
    return alias


@megatron.patch("tensor_parallel.random:CudaRNGStatesTracker", "fork")
@contextlib.contextmanager
def _fork(original: Original, *args: Any, **kwargs: Any) -> Iterator[None]:
    stack = contextlib.ExitStack()
    sdk.run_unchecked(stack.enter_context, original(*args, **kwargs))
    try:
        yield
    finally:
        sdk.run_unchecked(stack.close)


@sdk.pytorch.patch("distributed", "broadcast")
def _broadcast(original: Original, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    """The last pipeline stage tells the others its count of tokens. Stages are on no mesh."""
    scope, caller = sdk.current_scope(), module_of(frame_at(2))
    if scope.mesh is None or caller != _FINALIZE or kwargs["group"].size() == 1:
        return original(tensor, *args, **kwargs)
    result = sdk.run_unchecked(original, tensor, *args, **kwargs)
    if sdk.is_checking(scope) and (axes := current_axes()):
        sdk.clear_tags(tensor)
        sdk.run_unchecked(declare_batch, tensor, axes, scope.mesh)
    return result
