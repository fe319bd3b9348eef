"""Tensors whose parts have different types, as gradient buckets do."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..._core.diagnostics.codes import Code
from ..._core.diagnostics.errors import Conflict
from ..._core.regions import Region
from ..._core.tensor_type import UNKNOWN, TensorType
from ..._runtime import memory
from ..._runtime.scope import Scope
from ..._runtime.tags import TYPE, own_type
from ..._torch.functorch import is_wrapper
from ..errors import refuse
from ..operands import settled


class Segment(NamedTuple):
    """A run of elements over which each of some contiguous tensors has one type."""

    start: int
    stop: int
    types: tuple[TensorType | None, ...]

    def region_in(self, tensor: Tensor) -> Region:
        offset = int(tensor.storage_offset()) + self.start
        return Region.of(offset, (self.stop - self.start,), (1,), tensor.element_size())


def whole_type(
    scope: Scope, op: str, value: Any, ignoring: Sequence[Tensor] = ()
) -> TensorType | None:
    """The type of `value` read as a whole, which is an error if only some of it is P."""
    parts = memory.parts_of(value) if memory.tracked else None
    if parts is None:
        return own_type(value)
    typ, clashes = memory.join([settled(value, part.type) for part in parts])
    if not clashes:
        return typ
    if not any(value is tensor for tensor in ignoring):
        conflict = Conflict(
            Code.MIXED_MEMORY,
            "`{op}` reads {0}, of which only a part is a pending sum (P) on `{axis}`",
            clashes[0],
            [0],
            why="its parts were written or reduced separately, through views",
            help="reduce the rest over `{axis}` first, or read the parts one by one",
        )
        refuse(scope, conflict, op, [value])
    return typ.without_axes(clashes)


def cut_into_pieces(values: Sequence[Any], like: Tensor) -> list[Segment]:
    """The pieces of an elementwise op, or none if its operands are uniform or do not line up."""
    if not memory.tracked or is_wrapper(like):
        return []
    layouts = [_runs(value) for value in values]
    divided = [value for value, runs in zip(values, layouts, strict=True) if runs is not None]
    if not divided or not all(
        v.shape == like.shape and v.is_contiguous() for v in (like, *divided)
    ):
        return []
    if [] in layouts:
        return []
    cuts = sorted({like.numel(), *(start for runs in layouts for start, _ in runs or ())})
    columns = []
    for value, runs in zip(values, layouts, strict=True):
        runs = runs or [(0, memory.type_of(value))]
        starts = [start for start, _ in runs]
        kinds = {typ: settled(value, typ) for _, typ in runs}
        columns.append([kinds[runs[bisect.bisect_right(starts, cut) - 1][1]] for cut in cuts[:-1]])
    rows = zip(itertools.pairwise(cuts), zip(*columns, strict=True), strict=True)
    return [Segment(start, stop, types) for (start, stop), types in rows]


def _runs(value: Any) -> list[tuple[int, TensorType | None]] | None:
    """Where each type starts, in elements. None if there is one type; empty if they interleave."""
    parts = memory.parts_of(value)
    if parts is None or len({part.type for part in parts}) == 1:
        return None
    if not all(part.exact for part in parts):
        return []
    size, origin = value.element_size(), parts[0].lo
    return [((part.lo - origin) // size, part.type) for part in parts]


def record_pieces(target: Tensor, pieces: Sequence[tuple[Segment, TensorType | None]]) -> None:
    """Note the types that the pieces of `target` have now; None is no change."""
    if own_type(target) is None:
        setattr(target, TYPE, UNKNOWN)
    for piece, typ in pieces:
        if typ is not None:
            memory.log_region(target, piece.region_in(target), typ.replace(spec=None))
    memory.note_version(target)
