"""Operations on types alone, with which an autograd Function's `spmd_typecheck` is written."""

from ._runtime.annotations.tensors import NdimWithSpmdType
from ._runtime.functions.rules import (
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
from ._runtime.functions.typecheck_method import (
    bind_forward_args,
    hook_kwargs,
    hook_shape,
    run_typecheck,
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
