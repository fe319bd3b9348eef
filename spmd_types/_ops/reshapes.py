"""Where a sharding goes when dims are merged and split. Sizes are those of the local piece."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence

import torch

from .._core.diagnostics.errors import DTensorPropagationError
from .._core.rules.sharding import DimMap, Merged, Whole
from .labels import chosen, relate, without
from .op import BoundCall

_BEHIND = Whole(
    "it is merged behind another dim, so the pieces would interleave in the full-size result",
    help="move the sharded dim to the front of those that are merged, or gather it first",
    error_class=DTensorPropagationError,
)
_REGROUPED = Whole(
    "it is neither kept, split nor merged, so no dim of the result is clearly the sharded one",
    help="merge it first with flatten, and then split the result",
    error_class=DTensorPropagationError,
)
DROPPED = Whole(
    "its piece has size 1 and is dropped, but the full-size dim is longer",
    help="keep that dim; or, to merge it with the next, use flatten or write -1 for their size",
    error_class=DTensorPropagationError,
)
# Stands for a size of 0, which would make every later product equal.
_LARGE_PRIME = 2**61 - 1


def reshape(call: BoundCall) -> DimMap | None:
    """A sharding moves to the new dim that has as many elements before it as the old one had."""
    old, size = call["input"].shape, call.get("size", ())
    if isinstance(call.get("dtype", size and size[0]), torch.dtype):
        return _bit_cast(call)
    new = call.outputs[0].shape
    marked = list(size).index(-1) if -1 in size else None
    labels: list[Hashable] = [_BEHIND] * len(old)
    sources: list[list[int]] = [[] for _ in new]
    targets = _by_elements_before(new)
    for before, dims in _by_elements_before(old).items():
        if before not in targets:
            continue
        for dim, target in zip(dims, _match(dims, targets[before], new, marked), strict=True):
            sources[target].append(dim)
            few, many = sorted((old[dim], new[target]))
            labels[dim] = _REGROUPED if few and many % few else dim
    for target, dims in enumerate(sources):
        if target != marked and len(dims) > 1 and new[target] == old[dims[-1]]:
            for dim in dims[1:] if new[target] == 1 else dims[:-1]:
                labels[dim] = DROPPED
    return relate(call, {"input": labels}, [Merged(tuple(dims)) for dims in sources])


def _by_elements_before(shape: Sequence[int]) -> dict[int, list[int]]:
    """Each list holds a run of dims of size 1, and then the next dim if there is one."""
    runs = defaultdict(list)
    before = 1
    for dim, size in enumerate(shape):
        runs[before].append(dim)
        before *= int(size) or _LARGE_PRIME
    return runs


def _match(old: list[int], new: list[int], shape: Sequence[int], marked: int | None) -> list[int]:
    """The new dim for each old dim of a run. Any would be right, so -1 settles which is meant."""
    mark = new.index(marked) if marked in new else None
    spare = len(old) - len(new)
    if spare >= 0:
        at = len(new) - 1 if mark is None else mark
        return new[:at] + [new[at]] * spare + new[at:]
    last = len(old) - 1
    if mark is None or mark < last:
        mark = last if shape[new[-1]] == 1 else -1
    return [*new[:last], new[mark]]


def _bit_cast(call: BoundCall) -> DimMap | None:
    dims = range(call["input"].ndim)
    return relate(call, {"input": dims}, dims)


def flatten(call: BoundCall) -> DimMap | None:
    shape = call["input"].shape
    if not shape:
        return relate(call, {}, [None])
    start, end = chosen((call.get("start_dim", 0), call.get("end_dim", -1)), len(shape))
    outer = next((dim for dim in range(start, end) if shape[dim] != 1), end)
    labels = without(len(shape), list(range(outer + 1, end + 1)), _BEHIND)
    merged = Merged(tuple(range(start, outer + 1)))
    return relate(call, {"input": labels}, [*labels[:start], merged, *labels[end + 1 :]])


def unflatten(call: BoundCall) -> DimMap | None:
    dims, sizes = range(call["input"].ndim), list(call["sizes"])
    dim = dims[call["dim"]]
    first = next((at for at, size in enumerate(sizes) if size != 1), 0)
    outer = first if sizes[first] == -1 else 0
    split = [dim if at == outer else None for at in range(len(sizes))]
    return relate(call, {"input": dims}, [*dims[:dim], *split, *dims[dim + 1 :]])
