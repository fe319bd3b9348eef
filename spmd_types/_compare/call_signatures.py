"""What the ranks of a group must agree on when they communicate, and how to word it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Final, NamedTuple

from torch import Size, Tensor, dtype

from .._core.distributed_calls import POINT_TO_POINT, DistributedCall, Kind
from .._torch.c10d import ParsedCall, layout_text

_COPY_MEMORY: Final = POINT_TO_POINT | {Kind.BROADCAST, Kind.SCATTER}
"""In these a flat buffer may meet a shaped one."""
_MOST_SHOWN: Final = 3
_BALANCE_BITS: Final = 32


class CallSignature(NamedTuple):
    key: str
    """Equal on the ranks of a matching call."""
    text: str
    balance: int = 0
    """Sums to zero over the ranks if each expects as much from another as that one sends."""


def signature_of(call: ParsedCall, ranks: Sequence[int]) -> CallSignature:
    """`ranks` are those of the call's group."""
    found = _exchange(call, len(ranks)) if call.kind is Kind.ALL_TO_ALL else _other(call, ranks)
    if call.row.moves_tensors and call.has_choice_of_backend:  # Two backends never meet.
        on = f" on {call.device_type}"
        return found._replace(key=found.key + on, text=found.text + on)
    return found


def _other(call: ParsedCall, ranks: Sequence[int]) -> CallSignature:
    layouts = [(tensor.shape, tensor.dtype) for tensor in _alike_on_all_ranks(call)]
    reduction, root = call.reduction, call.root
    details = [reduction.name.upper()] if reduction else []
    if root is not None:
        details.append(f"root {ranks[root]}")
    return _worded(call.row, tuple(layouts), *details)


@functools.lru_cache(maxsize=1024)
def _worded(
    row: DistributedCall, layouts: tuple[tuple[Size, dtype], ...], *details: str
) -> CallSignature:
    by_shape = row.kind not in _COPY_MEMORY
    sizes = [[n for n in shape if n != 1] if by_shape else shape.numel() for shape, _ in layouts]
    shown = _listed([layout_text(*each) for each in layouts])
    name = f"{row.kind}_coalesced" if row.coalesced else row.kind
    kind = "transfer" if row.kind in POINT_TO_POINT else name
    key = f"{kind} {list(details)} {sizes} {[each for _, each in layouts]}"
    return CallSignature(key, f"{name}({', '.join(filter(None, [shown, *details]))})")


def _alike_on_all_ranks(call: ParsedCall) -> list[Tensor]:
    may_be_uneven = call.kind is Kind.ALL_GATHER and call.row.listed and not call.row.coalesced
    return call.outputs if may_be_uneven or call.kind in (Kind.SCATTER, Kind.RECV) else call.inputs


def _exchange(call: ParsedCall, size: int) -> CallSignature:
    if call.row.listed:
        sent = [tensor.numel() for tensor in call.inputs]
        expected = [tensor.numel() for tensor in call.outputs]
    else:
        sent = _pieces(call.inputs[0], call.input_splits, size)
        expected = _pieces(call.outputs[0], call.output_splits, size)
    # Hashes of tuples of ints are the same in every process.
    index = call.group.rank()
    balance = sum(_mark(index, peer, count) for peer, count in enumerate(sent))
    balance -= sum(_mark(peer, index, count) for peer, count in enumerate(expected))
    name = str(call.inputs[0].dtype).removeprefix("torch.")
    text = f"all_to_all({name}, sending {sent} elements, expecting {expected})"
    return CallSignature(f"all_to_all {name}", text, balance)


def _pieces(tensor: Tensor, splits: Sequence[int], size: int) -> list[int]:
    if not splits:
        return [tensor.numel() // size] * size
    return [rows * tensor.shape[1:].numel() for rows in splits]


def _mark(sender: int, receiver: int, count: int) -> int:
    return pow(hash((sender, receiver, count)), 3, (1 << _BALANCE_BITS - 1) - 1)


def _listed(texts: list[str]) -> str:
    if len(texts) > 1 and len(set(texts)) == 1:
        return f"{len(texts)} x {texts[0]}"
    more = [f"{len(texts) - _MOST_SHOWN} more"] if len(texts) > 2 * _MOST_SHOWN else None
    return ", ".join(texts[:_MOST_SHOWN] + more if more else texts)
