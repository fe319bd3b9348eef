"""What each operation does to the data, with no regard for autograd or types."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from . import transport
from .call import ResolvedCall
from .simulated import by_rank, on_every_rank


def execute(x: torch.Tensor, call: ResolvedCall) -> torch.Tensor:
    """The result of `call`, which is `x` itself if there is nothing to do."""
    given = x.dtype
    op_dtype, out_dtype = call.dtypes(given)
    if op_dtype != given:
        x = x.to(op_dtype)
    if not call.is_relabelling():
        x = _KERNELS[call.op](on_every_rank(x), call)
    if call.average:
        x = x.div_(call.size) if call.inplace else x / call.size
    return x if out_dtype == op_dtype else x.to(out_dtype)


def _defers(x: torch.Tensor, call: ResolvedCall) -> bool:
    return call.options.async_op and not call.stacked and transport.can_defer(x)


def _all_reduce(x: torch.Tensor, call: ResolvedCall) -> torch.Tensor:
    if call.inplace:
        return transport.all_reduce_in_place(x, call.group)
    return transport.all_reduce(x, call.group, _defers(x, call))


def _all_gather(x: torch.Tensor, call: ResolvedCall) -> torch.Tensor:
    if call.concat_sizes is not None:
        return _uneven_all_gather(x, call, call.concat_sizes)
    if call.stacked:
        x = x.unsqueeze(call.concat_dim)
    rows = transport.all_gather(x, call.group, call.size, _defers(x, call))
    return _from_rows(rows, call.concat_dim, call.size)


def _reduce_scatter(x: torch.Tensor, call: ResolvedCall) -> torch.Tensor:
    if call.split_sizes is not None:
        return _uneven_reduce_scatter(x, call, call.split_sizes)
    rows = _to_rows(x, call.split_dim, call.size)
    piece = transport.reduce_scatter(rows, call.group, call.size, _defers(x, call))
    return piece.squeeze(call.split_dim) if call.stacked else piece


def _all_to_all(x: torch.Tensor, call: ResolvedCall) -> torch.Tensor:
    if call.split_sizes is not None and call.concat_sizes is not None:
        return transport.all_to_all(x, call.group, call.split_sizes, call.concat_sizes)
    rows = x.movedim(call.split_dim, 0) if call.stacked else _to_rows(x, call.split_dim, call.size)
    even = [rows.shape[0] // call.size] * call.size
    rows = transport.all_to_all(rows, call.group, even, even)
    if call.stacked:
        return rows.movedim(0, call.concat_dim).contiguous()
    return _from_rows(rows, call.concat_dim, call.size)


def _to_rows(x: torch.Tensor, dim: int, count: int) -> torch.Tensor:
    """Cut `dim` into `count` pieces and concatenate them along dim 0."""
    if dim == 0:
        return x
    pieces = torch.unflatten(x, dim, (count, x.shape[dim] // count))
    return pieces.movedim(dim, 0).flatten(0, 1)


def _from_rows(rows: torch.Tensor, dim: int, count: int) -> torch.Tensor:
    """The reverse of `_to_rows`."""
    if dim == 0:
        return rows
    pieces = torch.unflatten(rows, 0, (count, rows.shape[0] // count))
    return pieces.movedim(0, dim).contiguous().flatten(dim, dim + 1)


# Only NCCL gathers and scatters pieces of different sizes, so they travel padded to the longest.
def _uneven_all_gather(x: torch.Tensor, call: ResolvedCall, sizes: Sequence[int]) -> torch.Tensor:
    dim, longest = call.concat_dim, max(sizes)

    def padded(piece: torch.Tensor, rank: int) -> torch.Tensor:
        if piece.shape[dim] != sizes[rank]:
            raise ValueError(
                f"all_gather: `split_sizes` gives rank {rank} a size of {sizes[rank]}, "
                f"but dim {dim} of its `x` has size {piece.shape[dim]}"
            )
        return _among_zeros(piece, dim, 0, longest)

    rows = transport.all_gather(by_rank(padded, x, call.group), call.group, call.size, False)
    pieces = torch.unflatten(rows, 0, (call.size, rows.shape[0] // call.size))
    return torch.cat([pieces[rank].narrow(dim, 0, size) for rank, size in enumerate(sizes)], dim)


def _uneven_reduce_scatter(
    x: torch.Tensor, call: ResolvedCall, sizes: Sequence[int]
) -> torch.Tensor:
    dim, longest = call.split_dim, max(sizes)
    rows = torch.cat([_among_zeros(piece, dim, 0, longest) for piece in x.split(list(sizes), dim)])
    padded = transport.reduce_scatter(rows, call.group, call.size, False)
    return by_rank(
        lambda piece, rank: _fresh(piece.narrow(dim, 0, sizes[rank])), padded, call.group
    )


def _convert(x: torch.Tensor, call: ResolvedCall) -> torch.Tensor:
    if call.takes_piece():
        return by_rank(lambda whole, rank: _own_piece(whole, call, rank), x, call.group)
    if call.src in "VS":
        return by_rank(lambda piece, rank: _own_place(piece, call, rank), x, call.group)
    return by_rank(lambda x, rank: x.clone() if rank == 0 else torch.zeros_like(x), x, call.group)


def _own_piece(whole: torch.Tensor, call: ResolvedCall, rank: int) -> torch.Tensor:
    dim, sizes = call.split_dim, call.split_sizes
    if call.stacked:
        return _fresh(whole.select(dim, rank))
    if sizes is not None:
        return _fresh(whole.narrow(dim, sum(sizes[:rank]), sizes[rank]))
    length = whole.shape[dim] // call.size
    return _fresh(whole.narrow(dim, rank * length, length))


def _own_place(piece: torch.Tensor, call: ResolvedCall, rank: int) -> torch.Tensor:
    dim = call.concat_dim
    if call.stacked:
        piece = piece.unsqueeze(dim)
    return _among_zeros(piece, dim, rank * piece.shape[dim], call.size * piece.shape[dim])


def _among_zeros(piece: torch.Tensor, dim: int, start: int, length: int) -> torch.Tensor:
    whole = piece.new_zeros((*piece.shape[:dim], length, *piece.shape[dim + 1 :]))
    whole.narrow(dim, start, piece.shape[dim]).copy_(piece)
    return whole


def _fresh(view: torch.Tensor) -> torch.Tensor:
    return view.clone(memory_format=torch.contiguous_format)


_KERNELS = {
    "all_reduce": _all_reduce,
    "all_gather": _all_gather,
    "reduce_scatter": _reduce_scatter,
    "all_to_all": _all_to_all,
    "convert": _convert,
}
