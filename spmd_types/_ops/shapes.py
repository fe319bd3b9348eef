"""Operations that rearrange, repeat, join and cut tensors. All are linear."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from .._core.rules.sharding import DimMap, Labels, Whole
from .labels import (
    WHOLE,
    Rule,
    aligned,
    along,
    batched,
    chosen,
    elementwise,
    padded,
    relate,
    unsharded,
    without,
)
from .op import BoundCall, Op, rows
from .reshapes import DROPPED, flatten, reshape, unflatten

POSITION = Whole("a position in a rank's piece is not that position in the full-size dim")
_JOINED = Whole("the pieces would interleave in the full-size result")


def _permutation(order: Callable[[BoundCall, list[int]], Sequence[Hashable]]) -> Rule:
    """`order` takes the input's dims, and returns them as the result has them."""

    def rule(call: BoundCall) -> DimMap | None:
        dims = range(call["input"].ndim)
        return relate(call, {"input": dims}, order(call, list(dims)) if dims else padded(()))

    return rule


def _swap(call: BoundCall, dims: list[int]) -> list[int]:
    first, second = call.get("dim0", -2), call.get("dim1", -1)
    dims[first], dims[second] = dims[second], dims[first]
    return dims


def _move(call: BoundCall, dims: list[int]) -> list[int]:
    sources, targets = (chosen(call[name], len(dims)) for name in ("source", "destination"))
    order = [dim for dim in dims if dim not in sources]
    for target, source in sorted(zip(targets, sources, strict=True)):
        order.insert(target, source)
    return order


def _with_new_dim(ndim: int, at: int) -> list[Hashable]:
    at %= ndim + 1
    return [*range(at), None, *range(at, ndim)]


def _unsqueeze(call: BoundCall) -> DimMap | None:
    ndim = call["input"].ndim
    return relate(call, {"input": range(ndim)}, _with_new_dim(ndim, call["dim"]))


def _squeeze(call: BoundCall) -> DimMap | None:
    shape = call["input"].shape
    dropped = [dim for dim in chosen(call["dim"], len(shape)) if shape[dim] == 1]
    labels = without(len(shape), dropped, DROPPED)
    return relate(call, {"input": labels}, [dim for dim in labels if dim is not DROPPED])


def _select(call: BoundCall) -> DimMap | None:
    labels = without(call["input"].ndim, call.get("dim", 0), POSITION)
    return relate(call, {"input": labels}, [dim for dim in labels if dim is not POSITION])


def _expand(call: BoundCall) -> DimMap | None:
    full = call.outputs[0].shape
    dims = range(len(full))
    return relate(call, {"input": aligned(call["input"].shape, full, dims)}, dims)


def _repeat(call: BoundCall) -> DimMap | None:
    ndim, dims = call["input"].ndim, range(call.outputs[0].ndim)
    counts = [1] * len(dims) + list(call.get("repeats", ()))
    labels = [dims[dim] if counts[dim] == 1 else _JOINED for dim in range(-ndim, 0)]
    return relate(call, {"input": labels}, dims)


def _repeat_interleave(call: BoundCall) -> DimMap | None:
    dims, repeats = range(call["input"].ndim), call["repeats"]
    if repeats is None:
        return unsharded(POSITION)(call)
    dim = chosen(call.get("dim", 0), len(dims))
    if isinstance(repeats, torch.Tensor) and repeats.numel() > 1:
        # The ranks' results would have lengths that depend on the counts.
        labels = without(len(dims), None if call["dim"] is None else dim)
    else:
        labels = list(dims) if call["dim"] is not None else without(len(dims), list(dims[1:]))
    return relate(call, {"input": labels}, labels if call["dim"] is not None else [0])


def _at_least(ndim: int, labels: Labels) -> Labels:
    """The labels of a tensor that `atleast_1d`, `2d` or `3d` brings up to `ndim` dims."""
    if ndim == 3 and len(labels) in (1, 2):
        return [None] * (2 - len(labels)) + [*labels, None]
    return [None] * (ndim - len(labels)) + list(labels)


def _joining(default: int, ndim: int = 0) -> Rule:
    """Concatenate along `dim`, once each tensor has at least `ndim` dims."""

    def rule(call: BoundCall) -> DimMap | None:
        rank = call.outputs[0].ndim
        labels = without(rank, call.get("dim", default) if rank > 1 else 0, _JOINED)

        def part(tensor: torch.Tensor) -> Labels:
            if call.op.name == "column_stack" or (not ndim and tensor.ndim < rank):
                return labels[: tensor.ndim] if tensor.numel() else [WHOLE] * tensor.ndim
            spread = _at_least(ndim, range(tensor.ndim))
            kept = [labels[at] for at, dim in enumerate(spread) if dim is not None]
            # With a local batch of 1, `cls_token.expand(batch, -1, -1)` has no stride of 0.
            return aligned(tensor.shape, tensor.shape, kept)

        return relate(call, {"tensors": part}, labels)

    return rule


def _stack(call: BoundCall) -> DimMap | None:
    shape = call["tensors"][0].shape
    labels = aligned(shape, shape, range(len(shape)))
    return relate(call, {"tensors": labels}, _with_new_dim(len(shape), call.get("dim", 0)))


def _slice(call: BoundCall) -> DimMap | None:
    to_the_end = call.get("end", sys.maxsize) >= sys.maxsize
    takes_all = to_the_end and call.get("start", 0) == 0 and call.get("step", 1) == 1
    return elementwise(call) if takes_all else along(0, why=POSITION)(call)


def _meshgrid(call: BoundCall) -> DimMap | None:
    order = list(range(len(call.operands)))
    if call["indexing"] == "xy":
        order[:2] = order[1::-1]
    inputs = [[at] * operand.value.ndim for at, operand in enumerate(call.operands)]
    return DimMap(inputs, [order] * len(call.outputs))


def _hsplit(call: BoundCall) -> DimMap | None:
    return along(min(call["input"].ndim - 1, 1), why=POSITION)(call)


def _roll(call: BoundCall) -> DimMap | None:
    return unsharded(POSITION)(call) if call["dims"] in ((), []) else along(None, "dims")(call)


def _rot90(call: BoundCall) -> DimMap | None:
    """A quarter turn flips one of its two dims, and swaps them."""
    ndim, turns = call["input"].ndim, call.get("k", 1) % 4
    first, second = chosen(call.get("dims", (0, 1)), ndim)
    labels = without(ndim, [[], [second], [first, second], [first]][turns], POSITION)
    output = list(labels)
    if turns % 2:
        output[first], output[second] = output[second], output[first]
    return relate(call, {"input": labels}, output)


def _unfold(call: BoundCall) -> DimMap | None:
    labels = without(call["input"].ndim, call["dimension"], POSITION)
    return relate(call, {"input": labels}, [*labels, None])


def _diagonal(call: BoundCall) -> DimMap | None:
    first = -2 if call.op.name == "linalg_diagonal" else 0
    dims = (call.get("dim1", first), call.get("dim2", first + 1))
    labels = without(call["input"].ndim, dims, POSITION)
    diagonal = [*(dim for dim in labels if dim is not POSITION), None]
    output = diagonal if call["src"] is None else labels
    return relate(call, {"input": labels, "src": diagonal}, output)


def _diag_embed(call: BoundCall) -> DimMap | None:
    ndim = call["input"].ndim
    new = chosen((call.get("dim1", -2), call.get("dim2", -1)), ndim + 1)
    batch = iter(range(ndim))
    output = [None if dim in new else next(batch) for dim in range(ndim + 1)]
    return relate(call, {"input": without(ndim, -1, POSITION)}, output)


def _select_scatter(call: BoundCall) -> DimMap | None:
    labels = without(call["input"].ndim, call["dim"], POSITION)
    return relate(call, {"input": labels, "src": [d for d in labels if d is not POSITION]}, labels)


def _pad(call: BoundCall) -> DimMap | None:
    widths = call["pad"]
    grown = [-1 - at // 2 for at, width in enumerate(widths) if width]
    labels = without(call["input"].ndim, grown, Whole("each rank would pad its own piece"))
    return relate(call, {"input": labels}, labels)


def _sum_to_size(call: BoundCall) -> DimMap | None:
    shape, size = call["input"].shape, call.outputs[0].shape
    extra = len(shape) - len(size)
    summed = [dim for dim in range(len(shape)) if dim < extra or size[dim - extra] != shape[dim]]
    # A size of 1 that the piece has too may be meant as a sum, or as the piece's size.
    unclear = [dim for dim in range(extra, len(shape)) if shape[dim] == 1]
    output = without(len(shape), summed)[extra:]
    return relate(call, {"input": without(len(shape), unclear)}, output, summed=summed)


def _pixel_shuffle(call: BoundCall) -> DimMap | None:
    """Each of the last three dims is the outer part of the one that replaces it."""
    dims = range(call["input"].ndim)
    return relate(call, {"input": dims}, dims)


def _each_at_least(call: BoundCall) -> DimMap | None:
    if len(call["tensors"]) > 1:
        return unsharded()(call)
    dims = range(call["tensors"][0].ndim)
    return relate(call, {"tensors": dims}, _at_least(call.outputs[0].ndim, dims))


def _views(names: str, params: str, dims: Rule, **fields: Any) -> list[Op]:
    """Rows for views, and for the `_copy` forms of those that have one."""
    copies = " ".join(f"{n}_copy" for n in names.split() if hasattr(torch.ops.aten, f"{n}_copy"))
    return [
        *rows(names, params, "input", dims=dims, view=True, **fields),
        *rows(copies, params, "input", dims=dims, **fields),
    ]


def _view_is_linear(call: BoundCall) -> str:
    """`view(dtype)` reads the same bits as another type."""
    size = call.get("size", ())
    dtype = call.get("dtype", size and size[0])
    return "" if isinstance(dtype, torch.dtype) and dtype != call["input"].dtype else "input"


_SIZE = {"shape": "size"}
_SWAP = {"axis0": "dim0", "axis1": "dim1"}
_TENSOR = {"tensor": "input"}

ROWS = [
    *rows("view", "input *size", _view_is_linear, dims=reshape, view=True, aliases=_SIZE),
    *rows("view_copy", "input *size", _view_is_linear, dims=reshape),
    *_views("reshape _unsafe_view", "input *size", reshape, aliases=_SIZE),
    *_views("view_as reshape_as", "input other", reshape, like="other"),
    *_views("flatten ravel", "input start_dim end_dim", flatten),
    *_views("unflatten", "input dim sizes", unflatten),
    *_views("squeeze", "input *dim", _squeeze),
    *_views("unsqueeze", "input dim", _unsqueeze),
    *_views("transpose swapaxes swapdims", "input dim0 dim1", _permutation(_swap), aliases=_SWAP),
    *_views("mT mH adjoint", "input", _permutation(_swap)),
    *_views("t T H", "input", _permutation(lambda call, dims: dims[::-1])),
    *_views("permute", "input *dims", _permutation(lambda c, dims: [dims[d] for d in c["dims"]])),
    *_views("movedim moveaxis", "input source destination", _permutation(_move)),
    *_views("expand broadcast_to", "input *size", _expand),
    *_views("expand_as", "input other", _expand, like="other"),
    *_views("view_as_real", "input", batched(input=0)),
    *_views("view_as_complex", "input", batched(input=1)),
    *_views("as_strided resize", "input size", unsharded(POSITION)),
    *_views("resize_as", "input other", unsharded(POSITION), like="other the_template"),
    # Parts of a tensor.
    *_views("select unbind", "input dim index", _select),
    *_views("narrow", "input dim", along(0, why=POSITION)),
    *_views("slice", "input dim start end step", _slice),
    *_views(
        "split split_with_sizes chunk tensor_split unsafe_split unsafe_chunk",
        "input sections dim",
        along(0, why=POSITION),
        aliases=_TENSOR,
    ),
    *_views("vsplit", "input sections", along(0, why=POSITION)),
    *_views("hsplit", "input sections", _hsplit),
    *_views("dsplit", "input sections", along(2, why=POSITION)),
    *_views("unfold", "input dimension size step", _unfold),
    *_views("diagonal", "input offset dim1 dim2", _diagonal),
    *_views("linalg_diagonal", "input", _diagonal),
    *rows("diagonal_scatter", "input src offset dim1 dim2", "input src", dims=_diagonal),
    *rows("select_scatter", "input src dim index", "input src", dims=_select_scatter),
    *rows("slice_scatter", "input src dim", "input src", dims=along(0, others="src", why=POSITION)),
    *rows("as_strided_scatter", "input src", "input src", dims=unsharded(POSITION)),
    *rows("fill_diagonal", "input fill_value", "input fill_value", dims=unsharded(POSITION)),
    *rows("tril triu", "input diagonal", "input", dims=batched(input=2)),
    *rows("diag diagflat", "input", "input", dims=unsharded(POSITION)),
    *rows("diag_embed", "input offset dim1 dim2", "input", dims=_diag_embed),
    # Reordering and repeating.
    *rows("flip", "input *dims", "input", dims=along(None, "dims", why=POSITION)),
    *rows("flipud reversed", "input", "input", dims=along(0, why=POSITION)),
    *rows("fliplr channel_shuffle native_channel_shuffle", "input", "input", dims=along(1)),
    *rows("roll", "input shifts dims", "input", dims=_roll),
    *rows("rot90", "input k dims", "input", dims=_rot90),
    *rows("repeat tile", "input *repeats", "input", dims=_repeat, aliases={"dims": "repeats"}),
    *rows(
        "repeat_interleave",
        "input repeats dim",
        lambda call: "" if call["repeats"] is None else "input",
        dims=_repeat_interleave,
    ),
    *rows("sum_to_size", "input *size", "input", dims=_sum_to_size),
    *rows("pad", "input pad mode value", "input value", dims=_pad),
    *rows("constant_pad_nd", "input pad value", "input value", dims=_pad),
    *rows("pixel_shuffle pixel_unshuffle", "input", "input", dims=_pixel_shuffle),
    *rows("combinations", "input", "input", dims=unsharded()),
    # Joining.
    *rows("cat concat concatenate", "tensors dim", "tensors", dims=_joining(0)),
    *rows("stack", "tensors dim", "tensors", dims=_stack),
    *rows("hstack", "tensors", "tensors", dims=_joining(1, 1)),
    *rows("vstack row_stack", "tensors", "tensors", dims=_joining(0, 2)),
    *rows("dstack", "tensors", "tensors", dims=_joining(2, 3)),
    *rows("column_stack", "tensors", "tensors", dims=_joining(1)),
    *rows("block_diag cartesian_prod", "*tensors", "tensors", dims=unsharded(_JOINED)),
    *rows("flatten_dense_tensors _chunk_cat", "tensors", "tensors", dims=unsharded(_JOINED)),
    *rows("pad_sequence", "tensors batch_first padding_value", "tensors padding_value"),
    *_views("unflatten_dense_tensors", "input tensors", unsharded(POSITION), like="tensors"),
    *rows(
        "atleast_1d atleast_2d atleast_3d", "*tensors", "tensors", dims=_each_at_least, view=True
    ),
    *rows("broadcast_tensors", "*tensors", "tensors", dims=elementwise, view=True),
    *rows("meshgrid", "*tensors", "tensors", dims=_meshgrid, view=True),
]
