"""Operations on types alone, with which an autograd Function's `spmd_typecheck` is written."""

from ._runtime.annotations import NdimWithSpmdType
from ._runtime.function_hooks import bind_forward_args, hook_kwargs, hook_shape, run_typecheck
from ._runtime.typing_rules import (
    all_gather,
    all_reduce,
    all_to_all,
    convert,
    einsum,
    ignore,
    output,
    reduce_scatter,
    reinterpret,
)

__all__ = [
    "NdimWithSpmdType",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "bind_forward_args",
    "convert",
    "einsum",
    "hook_kwargs",
    "hook_shape",
    "ignore",
    "output",
    "reduce_scatter",
    "reinterpret",
    "run_typecheck",
]
