"""What Megatron does besides computing: generator states, scratch memory and logging."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, Final

import torch.distributed as dist

from ..._core.tensor_type import Content, TensorType
from ..._runtime import memory
from ..._runtime.control import is_checking
from ..._runtime.scope import current_scope
from ..._runtime.tags import clear_tags
from ..._torch.frames import frame_at
from ..._torch.patching import while_checking
from ..sdk import Original, carry_types, run_unchecked, trust
from .lookup import find
from .meshes import current_axes
from .parameters import declare_batch

_finalize: Final = find("distributed.finalize_model_grads")

trust(find("transformer.moe.router"), "save_to_aux_losses_tracker")
trust(find("transformer.moe.moe_utils"), "reduce_aux_losses_tracker_across_ranks")
# `distribute_saved_activations` parks a checkpoint's input in pieces, and it comes back as it was.
trust(
    find("tensor_parallel.random"),
    "split_tensor_into_1d_equal_chunks",
    "safely_set_viewless_tensor_data",
)


@while_checking.wrap(find("tensor_parallel.random"), "gather_split_1d_tensor")
@while_checking.wrap(find("utils:GlobalMemoryBuffer"), "get_tensor")
def _scratch(original: Original, *args: Any, **kwargs: Any) -> Any:
    tensor = run_unchecked(original, *args, **kwargs)
    if current_scope().session is not None:
        memory.stamp(tensor, TensorType.of({}, content=Content.OPAQUE))
    return tensor


@while_checking.wrap(find("utils"), "_kernel_make_viewless_tensor")
def _viewless(original: Original, inp: Any, *args: Any, **kwargs: Any) -> Any:
    alias = run_unchecked(original, inp, *args, **kwargs)
    if current_scope().session is not None:
        run_unchecked(carry_types, inp, alias)
    return alias


@while_checking.wrap(find("tensor_parallel.random:CudaRNGStatesTracker"), "fork")
@contextlib.contextmanager
def _fork(original: Original, *args: Any, **kwargs: Any) -> Iterator[None]:
    stack = contextlib.ExitStack()
    run_unchecked(stack.enter_context, original(*args, **kwargs))
    try:
        yield
    finally:
        run_unchecked(stack.close)


@while_checking.wrap(dist, "broadcast")
def _broadcast(original: Original, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    """The last pipeline stage tells the others its count of tokens. Stages are on no mesh."""
    scope, caller = current_scope(), frame_at(2).f_globals
    if scope.mesh is None or caller is not vars(_finalize) or kwargs["group"].size() == 1:
        return original(tensor, *args, **kwargs)
    result = run_unchecked(original, tensor, *args, **kwargs)
    if is_checking(scope) and (axes := current_axes()):
        clear_tags(tensor)
        run_unchecked(declare_batch, tensor, axes, scope.mesh)
    return result
