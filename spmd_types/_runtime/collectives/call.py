"""One collective or conversion, with its arguments resolved, and the one that is its backward."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Final, NamedTuple

import torch

from ..._core.rules.transitions import REDUCTIONS, TRANSITIONS

_DUAL: Final = {"R": "P", "P": "R", "I": "I", "V": "V", "S": "S"}


class CollectiveOptions(NamedTuple):
    """The options that every operation takes."""

    op_dtype: torch.dtype | None = None
    out_dtype: torch.dtype | None = None
    async_op: bool = False
    backward_options: Mapping[str, Any] | None = None


class ResolvedCall(NamedTuple):
    """Types are the letters of the table of transitions, and dims are non-negative."""

    group: Any
    op: str
    src: str
    dst: str
    size: int
    options: CollectiveOptions
    split_dim: int = 0
    """The dim of the input that is divided among the ranks, if one is."""
    concat_dim: int = 0
    """The dim of the output along which the ranks' pieces lie, if they do."""
    stacked: bool = False
    """Whether pieces are unbound and stacked, rather than split and concatenated."""
    split_sizes: Sequence[int] | None = None
    concat_sizes: Sequence[int] | None = None
    average: bool = False
    inplace: bool = False

    def backward(self, input_dtype: torch.dtype, input_is_leaf: bool) -> ResolvedCall:
        """The transpose of this linear map."""
        given = self.options.backward_options or {}
        options = CollectiveOptions(
            given.get("op_dtype"),
            given.get("out_dtype") or input_dtype,
            given.get("async_op", False) and not input_is_leaf,
            given.get("backward_options"),
        )
        return ResolvedCall(
            self.group,
            TRANSITIONS[self.op, self.src, self.dst].backward,
            _DUAL[self.dst],
            _DUAL[self.src],
            self.size,
            options,
            self.concat_dim,
            self.split_dim,
            self.stacked,
            self.concat_sizes,
            self.split_sizes,
            self.average,
        )

    def takes_piece(self) -> bool:
        return self.op == "convert" and self.src in "RI" and self.dst in "VS"

    def is_relabelling(self) -> bool:
        """Whether the local data stays as it is."""
        return self.op == "reinterpret" or (self.src in "RI" and self.dst in "RI")

    def dtypes(self, given: torch.dtype) -> tuple[torch.dtype, torch.dtype]:
        """The dtype that the operation runs in and the one that it returns."""
        op_dtype, out_dtype = self.options.op_dtype, self.options.out_dtype
        if op_dtype is not None:
            return op_dtype, out_dtype or op_dtype
        if out_dtype is None:
            return given, given
        # Cast early where that saves work and cannot change the result.
        casts_late = self.op in REDUCTIONS or self.takes_piece()
        return given if casts_late or given.itemsize <= out_dtype.itemsize else out_dtype, out_dtype
