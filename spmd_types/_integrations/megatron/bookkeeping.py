"""What Megatron does besides computing: generator states, scratch memory and logging."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from ..._checker.patching import wraps
from ..._core.tensor_type import Content, TensorType
from ..._runtime import memory
from ..._runtime.scope import current_scope
from ..data_parallel import Original, carry_types, run_unchecked, trust
from .lookup import find

trust(find("transformer.moe.router"), "save_to_aux_losses_tracker")
trust(find("transformer.moe.moe_utils"), "reduce_aux_losses_tracker_across_ranks")
# `distribute_saved_activations` parks a checkpoint's input in pieces, and it comes back as it was.
trust(
    find("tensor_parallel.random"),
    "split_tensor_into_1d_equal_chunks",
    "safely_set_viewless_tensor_data",
)


@wraps(find("tensor_parallel.random"), "gather_split_1d_tensor")
@wraps(find("utils:GlobalMemoryBuffer"), "get_tensor")
def _scratch(original: Original, *args: Any, **kwargs: Any) -> Any:
    tensor = run_unchecked(original, *args, **kwargs)
    if current_scope().session is not None:
        memory.stamp(tensor, TensorType.of({}, content=Content.OPAQUE))
    return tensor


@wraps(find("utils"), "_kernel_make_viewless_tensor")
def _viewless(original: Original, inp: Any, *args: Any, **kwargs: Any) -> Any:
    alias = run_unchecked(original, inp, *args, **kwargs)
    if current_scope().session is not None:
        run_unchecked(carry_types, inp, alias)
    return alias


@wraps(find("tensor_parallel.random:CudaRNGStatesTracker"), "fork")
@contextlib.contextmanager
def _fork(original: Original, *args: Any, **kwargs: Any) -> Iterator[None]:
    stack = contextlib.ExitStack()
    run_unchecked(stack.enter_context, original(*args, **kwargs))
    try:
        yield
    finally:
        run_unchecked(stack.close)
