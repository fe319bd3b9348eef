"""Operations that read or write a tensor at positions given by another."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from .._core.rules.sharding import DimMap, Labels, Whole
from .labels import (
    WHOLE,
    Labeller,
    aligned,
    along,
    broadcast_shape,
    chosen,
    padded,
    relate,
    unsharded,
    without,
)
from .op import BoundCall, rows
from .shapes import POSITION

_TABLE_ROWS = Whole(
    "the indices count rows of the whole table, of which each rank has only some",
    help="look up the rows that this rank has under spmd.local(), zero the others, "
    "and declare the result P",
)
_MASKS = (torch.bool, torch.uint8)


class _Selection(NamedTuple):
    """The labels in `source[index]`."""

    source: Labels
    indices: Labeller
    result: Labels
    picked: Labels
    """The dims of the result that come from index tensors."""


def _items(index: Any) -> list[Any]:
    nested = (torch.Tensor, list, tuple, slice, type(None), type(...))
    as_tuple = isinstance(index, list) and any(isinstance(item, nested) for item in index)
    return list(index) if isinstance(index, tuple) or as_tuple else [index]


def _as_index(item: Any) -> Any:
    """Lists and arrays index as the tensors made from them do."""
    if isinstance(item, (list, tuple, range, bool)) or getattr(item, "shape", None):
        return item if isinstance(item, torch.Tensor) else torch.as_tensor(item, device="meta")
    return item


def _is_mask(item: Any) -> bool:
    return isinstance(item, torch.Tensor) and item.dtype in _MASKS


def _dims_taken(item: Any) -> int:
    return 0 if item is None or item is ... else item.ndim if _is_mask(item) else 1


def _takes_all(item: slice) -> bool:
    bounds = (item.start, item.stop, item.step)
    if any(isinstance(bound, torch.Tensor) for bound in bounds):
        return False
    return item.start in (None, 0) and item.stop is None and item.step in (None, 1)


def _select(ndim: int, items: Sequence[Any]) -> _Selection:
    items = [_as_index(item) for item in items]
    if not any(item is ... for item in items):
        items.append(...)
    spare = ndim - sum(map(_dims_taken, items))
    source: list[Hashable] = []
    result: list[Hashable] = []
    places = set()
    shapes: list[Sequence[int]] = []
    for item in items:
        if item is None:
            result.append(None)
        elif item is ...:
            dims = range(len(source), len(source) + spare)
            source, result, spare = [*source, *dims], [*result, *dims], 0
        elif isinstance(item, slice):
            source.append(len(source) if _takes_all(item) else POSITION)
            result.append(source[-1])
        else:
            source += [POSITION] * _dims_taken(item)
            if _is_mask(item) or getattr(item, "shape", None):
                places.add(len(result))
                # How many elements a mask picks is not known, but it may well be more than one.
                shapes.append([-1] if _is_mask(item) else item.shape)
    full = broadcast_shape(shapes)
    picked: list[Hashable] = [("index", dim) for dim in range(len(full))]
    if any(map(_is_mask, items)):
        picked[-1] = POSITION
    # Index tensors that stand together are replaced where they stand; others go to the front.
    at = places.pop() if len(places) == 1 else 0

    def index(tensor: torch.Tensor) -> Labels:
        return [POSITION] * tensor.ndim if _is_mask(tensor) else aligned(tensor.shape, full, picked)

    return _Selection(source, index, [*result[:at], *picked, *result[at:]], picked)


def _index_of(call: BoundCall) -> list[Any]:
    if "indices" in call.arguments:
        return [slice(None) if item is None else item for item in call["indices"]]
    return _items(call["index"])


def _selection(call: BoundCall) -> _Selection:
    return _select(call["input"].ndim, _index_of(call))


def _getitem(call: BoundCall) -> DimMap | None:
    source, index, result, _ = _selection(call)
    return relate(call, {"input": source, "index": index, "indices": index}, result)


def by_position(call: BoundCall, is_positions: Callable[[Any], bool]) -> DimMap | None:
    """The rule for `x[arange(len(x)), y]`, in which the first index ties a dim to the result's."""
    dims = (_setitem if "values" in call.arguments else _getitem)(call)
    items, x = _index_of(call), call["input"]
    if dims is None or any(map(_is_mask, items)):
        return None
    source, index, _, _ = _selection(call)
    spare = x.ndim - sum(map(_dims_taken, items))
    labels, dim = list(source), 0
    for item in items:
        if is_positions(item):
            given = _as_index(item)
            long = [at for at, size in enumerate(given.shape) if size != 1] or [given.ndim - 1]
            if len(long) == 1 and given.numel() == x.shape[dim] and callable(index):
                label = index(given)[long[0]]
                labels[dim] = getattr(label, "label", label)
        dim += spare if item is ... else _dims_taken(item)
    outputs = [labels] if "values" in call.arguments else dims.outputs
    return dims._replace(inputs=[labels, *dims.inputs[1:]], outputs=outputs)


def _setitem(call: BoundCall) -> DimMap | None:
    source, index, result, picked = _selection(call)
    sizes = [call["input"].shape[dim] if isinstance(dim, int) else 1 for dim in result]
    taken = [item for item in _index_of(call) if _dims_taken(item) and not isinstance(item, slice)]
    if len(taken) == 1 and _is_mask(taken[0]) and taken[0].ndim:
        values = getattr(call["values"], "shape", ())
        behind = len(result) - result.index(picked[0])
        slices = [item for item in _index_of(call) if isinstance(item, slice)]
        if all(map(_takes_all, slices)) and (len(values) < behind or values[-behind] == 1):
            # As in masked_fill, every position that the mask picks is given the same value.
            index = [dim for dim, label in enumerate(source) if label is POSITION]
            source = range(len(source))
    inputs: dict[str, Labeller] = {"input": source, "index": index, "indices": index}
    inputs["values"] = lambda tensor: aligned(tensor.shape, sizes, result)
    summed = [dim for dim in picked if call["accumulate"] and dim is not POSITION]
    return relate(call, inputs, source, summed=summed, addends="input")


def _index_select(call: BoundCall) -> DimMap | None:
    labels = without(call["input"].ndim, call["dim"], POSITION)
    index = ["index"] * call["index"].ndim
    output = ["index" if dim is POSITION else dim for dim in labels]
    return relate(call, {"input": labels, "index": index}, output)


def _index_update(call: BoundCall) -> DimMap | None:
    """Sharded updates can be added into a whole tensor, but not written over it."""
    labels = without(call["input"].ndim, call["dim"], POSITION)
    index = "index" if call.op.name == "index_add" else WHOLE
    source = [index if dim is POSITION else dim for dim in labels]
    inputs: dict[str, Labels] = {
        "input": labels,
        "index": [index] * call["index"].ndim,
        "source": source,
    }
    return relate(call, inputs, labels, summed=["index"], addends="input")


def _paired(call: BoundCall, names: str, along_dim: Hashable) -> tuple[Labels, Labels]:
    """The labels of `input`, and of the tensors in `names`, which `index` is one of."""
    shapes = [tensor.shape for tensor in call.tensors(["input", *names.split()])]
    ndim = len(shapes[0])
    if any(len(shape) != ndim for shape in shapes):
        return [WHOLE] * ndim, [WHOLE] * call["index"].ndim
    (dim,) = chosen(call["dim"], ndim) or [0]
    labels = [
        at if at != dim and len({shape[at] for shape in shapes}) == 1 else POSITION
        for at in range(ndim)
    ]
    if ndim and len({shape[dim] for shape in shapes[1:]}) > 1:
        along_dim = POSITION
    return labels, [along_dim if at == dim else label for at, label in enumerate(labels)]


def _gather(call: BoundCall) -> DimMap | None:
    source, index = _paired(call, "index", "index")
    return relate(call, {"input": source, "index": index}, index)


def _scatter(call: BoundCall) -> DimMap | None:
    adds = call.op.name == "scatter_add" or _reduces_by(call) == "sum"
    target, index = _paired(call, "index src", "index" if adds else POSITION)
    inputs = {"input": target, "index": index, "src": index}
    return relate(call, inputs, target, summed=["index"], addends="input")


def _reduces_by(call: BoundCall) -> str | None:
    """Only a reduction that includes what is there already can be split between ranks."""
    name: str | None = call["reduce"]
    if not call.get("include_self", True):
        return None
    return "sum" if name == "add" else name


def _take_along_dim(call: BoundCall) -> DimMap | None:
    if call["dim"] is None:
        return relate(call, {"indices": padded([0] if call["indices"].ndim else [])}, [0])
    full = call.outputs[0].shape
    source = without(len(full), call["dim"], POSITION)
    dims = range(len(full))
    inputs = {
        "input": aligned(call["input"].shape, full, source),
        "indices": aligned(call["indices"].shape, full, dims),
    }
    return relate(call, inputs, dims)


def _take(call: BoundCall) -> DimMap | None:
    dims = range(call["index"].ndim)
    return relate(call, {"index": dims}, dims)


def _embedding(call: BoundCall) -> DimMap | None:
    dims = range(call["input"].ndim)
    columns = "column" if call["max_norm"] is None else WHOLE
    table = [_TABLE_ROWS, columns]
    return relate(
        call,
        {"input": dims, "weight": table},
        lambda tensor: table if tensor is call["weight"] else [*dims, columns],
    )


def _embedding_bag(call: BoundCall) -> DimMap | None:
    bags = ["bag", WHOLE] if call["input"].ndim == 2 else [WHOLE]
    table = [_TABLE_ROWS, "column" if call["max_norm"] is None else WHOLE]
    inputs = {"input": bags, "per_sample_weights": bags, "weight": table}
    return relate(call, inputs, lambda t: table if t is call["weight"] else [bags[0], table[1]])


def _one_hot(call: BoundCall) -> DimMap | None:
    if call.get("num_classes", -1) < 0:
        why = "each rank would take the number of classes from its own piece"
        return unsharded(Whole(why, help="pass num_classes"))(call)
    dims = range(call["input"].ndim)
    return relate(call, {"input": dims}, [*dims, None])


def _scatter_is_linear(call: BoundCall) -> str:
    if call["reduce"] in ("multiply", "prod"):
        return "input" if call.get("include_self", True) else ""
    return "input src source" if call["reduce"] in (None, "add", "sum", "mean") else ""


def _table_is_linear(call: BoundCall) -> str:
    if call["max_norm"] is not None or call["mode"] == "max":
        return ""
    return "weight | per_sample_weights" if call["per_sample_weights"] is not None else "weight"


def _renormalised(call: BoundCall) -> str:
    return "" if call["max_norm"] is None else "weight"


_SOURCE = {"tensor": "source"}
_VALUE = {"value": "src"}

ROWS = [
    *rows("getitem", "input index", "input", dims=_getitem, view=True),
    *rows("index _unsafe_index", "input indices", "input", dims=_getitem),
    *rows("setitem", "input index values", "input values", dims=_setitem),
    *rows("index_put", "input indices values accumulate", "input values", dims=_setitem),
    *rows("index_select", "input dim index", "input", dims=_index_select),
    *rows(
        "index_add index_copy",
        "input dim index source",
        "input source",
        dims=_index_update,
        aliases=_SOURCE,
    ),
    *rows("index_fill", "input dim index value", "input value", dims=along(why=POSITION)),
    *rows("index_reduce", "input dim index source reduce", _scatter_is_linear, dims=_index_update),
    *rows("gather", "input dim index", "input", dims=_gather),
    *rows(
        "scatter scatter_add scatter_reduce",
        "input dim index src reduce",
        _scatter_is_linear,
        dims=_scatter,
        aliases=_VALUE,
    ),
    *rows("take_along_dim", "input indices dim", "input", dims=_take_along_dim),
    *rows("take", "input index", "input", dims=_take),
    *rows("put", "input index source accumulate", "input source", dims=unsharded(POSITION)),
    *rows("masked_scatter", "input mask source", "input source", dims=unsharded(POSITION)),
    *rows("_unsafe_masked_index", "input mask indices fill", "input fill"),
    *rows("_unsafe_masked_index_put_accumulate", "input mask indices values", "input values"),
    *rows(
        "F.embedding",
        "input weight padding_idx max_norm",
        _table_is_linear,
        dims=_embedding,
        writes=_renormalised,
    ),
    *rows("embedding", "weight input", "weight", dims=_embedding, aliases={"indices": "input"}),
    *rows(
        "F.embedding_bag",
        "input weight offsets max_norm",
        _table_is_linear,
        dims=_embedding_bag,
        writes=_renormalised,
    ),
    *rows("one_hot", "input num_classes", dims=_one_hot),
]
