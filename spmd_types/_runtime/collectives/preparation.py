"""From a call's arguments to the steps that carry it out. No tensor or group is needed."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from ..._core.axis_types import PerMeshAxisSpmdType, Shard, V
from ..._core.rules.transitions import REDUCTIONS, find_transition, is_identity, redistribution
from . import arguments
from .call import CollectiveOptions, ResolvedCall

MoveParts: TypeAlias = tuple[str, PerMeshAxisSpmdType, PerMeshAxisSpmdType, int | None, int | None]
"""A `Move` without its axis."""


class GivenDims(NamedTuple):
    """The dims and sizes that the caller gave. A `ResolvedCall` has their normal forms."""

    split_dim: int | None = None
    concat_dim: int | None = None
    split_sizes: Sequence[int] | None = None
    concat_sizes: Sequence[int] | None = None


class Prepared(NamedTuple):
    calls: tuple[ResolvedCall, ...]
    """The autograd steps, with None for their group. An identity has no steps."""
    move: MoveParts
    needs_backward_dtype: bool = False
    """Whether backward sums over ranks, in a dtype that the caller has not chosen."""


def prepare(
    op: str,
    shape: Sequence[int],
    size: int,
    src: PerMeshAxisSpmdType,
    dst: PerMeshAxisSpmdType,
    options: CollectiveOptions,
    layout: GivenDims,
    expert_mode: bool,
    reduction: str,
    inplace: bool,
) -> Prepared:
    options = arguments.resolve_options(op, options)
    src = arguments.resolve_type(op, "src", src, len(shape))
    dst = arguments.resolve_type(op, "dst", dst, len(shape))
    if op == "redistribute":
        op = redistribution(src, dst)
    if is_identity(op, src, dst):
        return Prepared((), (op, src, dst, None, None))

    row = find_transition(op, src, dst, expert_mode=expert_mode)
    if reduction not in ("sum", "avg"):
        raise ValueError(f'{op}: `op` must be "sum" or "avg", got {reduction!r}')
    if inplace and (options.op_dtype is not None or options.out_dtype is not None):
        raise ValueError(f"{op}: inplace=True cannot be combined with op_dtype or out_dtype")
    average = reduction == "avg"
    call = ResolvedCall(None, op, row.src, row.dst, size, options, average=average, inplace=inplace)
    removed = inserted = None
    if op == "all_to_all":
        call = _exchanging(call, shape, src, dst, layout)
        if call.stacked:
            removed, inserted = call.split_dim, call.concat_dim
    elif op != "reinterpret" and row.dst in "VS":
        call = _splitting(call, shape, dst, layout)
        removed = call.split_dim if call.stacked else None
    elif op != "reinterpret" and row.src in "VS":
        call = _concatenating(call, shape, src, layout)
        inserted = call.concat_dim if call.stacked else None

    move = (op, src, dst, removed, inserted)
    if op == "reinterpret" and row.src == "I" and row.dst != "R":
        return Prepared(_through_replicate(call), move)
    chosen = "op_dtype" in (options.backward_options or ())
    return Prepared((call,), move, row.backward in REDUCTIONS and not chosen)


def prepare_cached(
    op: str,
    shape: Sequence[int],
    size: int,
    src: Any,
    dst: Any,
    options: CollectiveOptions,
    *rest: Any,
) -> Prepared:
    """`prepare`. A program makes the same few calls over and over."""
    backward: Any = options.backward_options
    if type(backward) is dict:
        backward = tuple(backward.items())
    elif backward is not None:
        return prepare(op, shape, size, src, dst, options, *rest)
    try:
        return _remembered(op, shape, size, src, dst, options[:3], backward, rest)
    except TypeError:  # A list or a symbolic size cannot be a key. A real mistake is found again.
        pass
    return prepare(op, shape, size, src, dst, options, *rest)


@functools.lru_cache(maxsize=4096)
def _remembered(
    op: str, shape: Any, size: int, src: Any, dst: Any, forward: Any, backward: Any, rest: Any
) -> Prepared:
    options = CollectiveOptions._make((*forward, None if backward is None else dict(backward)))
    return prepare(op, shape, size, src, dst, options, *rest)


def _splitting(
    call: ResolvedCall, shape: Sequence[int], dst: PerMeshAxisSpmdType, given: GivenDims
) -> ResolvedCall:
    op, sizes = call.op, given.split_sizes
    dim = arguments.choose_dim(op, "scatter_dim", given.split_dim, dst, len(shape))
    if sizes is None:
        error = AssertionError if op in REDUCTIONS or dst is V else ValueError
        arguments.require_even(op, shape, dim, call.size, dst is V, error)
    elif dst is V:
        raise ValueError(f"{op}: `split_sizes` needs dst=S(d); V gives each rank one index")
    else:
        sizes = arguments.resolve_sizes(op, "split_sizes", sizes, call.size, shape[dim])
    return call._replace(split_dim=dim, stacked=dst is V, split_sizes=sizes)


def _concatenating(
    call: ResolvedCall, shape: Sequence[int], src: PerMeshAxisSpmdType, given: GivenDims
) -> ResolvedCall:
    op, sizes = call.op, given.concat_sizes
    dim = arguments.choose_dim(op, "gather_dim", given.concat_dim, src, len(shape) + int(src is V))
    if sizes is not None:
        if src is V:
            raise ValueError(f"{op}: `split_sizes` needs src=S(d); V stacks pieces of one shape")
        sizes = arguments.resolve_sizes(op, "split_sizes", sizes, call.size)
    return call._replace(concat_dim=dim, stacked=src is V, concat_sizes=sizes)


def _exchanging(
    call: ResolvedCall,
    shape: Sequence[int],
    src: PerMeshAxisSpmdType,
    dst: PerMeshAxisSpmdType,
    given: GivenDims,
) -> ResolvedCall:
    op, size = call.op, call.size
    # Between two shards, the one to come is cut and the one that goes is joined. A lone one is
    # the dim that is cut if it is `src`, and the dim that is joined if it is `dst`.
    cut, joined = (dst, src) if isinstance(src, Shard) and isinstance(dst, Shard) else (src, dst)
    split_dim = arguments.choose_dim(op, "split_dim", given.split_dim, cut, len(shape))
    concat_dim = arguments.choose_dim(op, "concat_dim", given.concat_dim, joined, len(shape))
    sent, received = given.split_sizes, given.concat_sizes
    if sent is None and received is None:
        stacked = src is V and dst is V
        arguments.require_even(op, shape, split_dim, size, stacked, ValueError)
        return call._replace(split_dim=split_dim, concat_dim=concat_dim, stacked=stacked)
    if split_dim != 0 or concat_dim != 0:
        raise ValueError(f"{op}: `input_split_sizes` and `output_split_sizes` work on dim 0 only")
    if sent is None or received is None:
        arguments.require_even(op, shape, 0, size, False, ValueError)
        even = [shape[0] // size] * size
        sent, received = even if sent is None else sent, even if received is None else received
    return call._replace(
        split_sizes=arguments.resolve_sizes(op, "input_split_sizes", sent or (), size, shape[0]),
        concat_sizes=arguments.resolve_sizes(op, "output_split_sizes", received or (), size),
    )


def _through_replicate(call: ResolvedCall) -> tuple[ResolvedCall, ResolvedCall]:
    """`reinterpret` from I to V or P, as a step from I to R and one from R."""
    op_dtype, out_dtype, async_op, backward = call.options
    backward = backward or {}
    if backward.get("backward_options") is not None:
        raise NotImplementedError(
            f"reinterpret from I to {call.dst} takes no nested `backward_options`"
        )
    from_replicate = CollectiveOptions(
        None, out_dtype, False, {"op_dtype": backward.get("op_dtype")}
    )
    return (
        call._replace(dst="R", options=CollectiveOptions(op_dtype, None, async_op, backward)),
        call._replace(src="R", options=from_replicate),
    )
