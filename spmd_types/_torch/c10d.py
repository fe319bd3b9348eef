"""What the ranks of a group must agree on, for each of PyTorch's communication ops."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Final, NamedTuple

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves


class Row(NamedTuple):
    kind: str
    compared: str | None
    """The argument whose tensors are alike on every rank."""
    written: str | None
    by_shape: bool = True
    """False where the op only copies memory, so that a flat buffer may meet a shaped one."""


OPS: Final = {
    "allreduce_": Row("all_reduce", "tensors", "tensors"),
    "allreduce_coalesced_": Row("all_reduce_coalesced", "tensors", "tensors"),
    "reduce_": Row("reduce", "tensors", "tensors"),
    "broadcast_": Row("broadcast", "tensors", "tensors", by_shape=False),
    "allgather_": Row("all_gather", "output_tensors", "output_tensors"),
    "_allgather_base_": Row("all_gather", "input_tensor", "output_tensor"),
    "allgather_coalesced_": Row("all_gather_coalesced", "input_list", "output_lists"),
    "allgather_into_tensor_coalesced_": Row("all_gather_coalesced", "inputs", "outputs"),
    "gather_": Row("gather", "input_tensors", "output_tensors"),
    "gather_into_tensor_": Row("gather", "input_tensor", "output_tensor"),
    "scatter_": Row("scatter", "output_tensors", "output_tensors", by_shape=False),
    "reduce_scatter_": Row("reduce_scatter", "input_tensors", "output_tensors"),
    "_reduce_scatter_base_": Row("reduce_scatter", "input_tensor", "output_tensor"),
    "reduce_scatter_tensor_coalesced_": Row("reduce_scatter_coalesced", "inputs", "outputs"),
    "alltoall_": Row("all_to_all", None, "output_tensors"),
    "alltoall_base_": Row("all_to_all", None, "output"),
    "barrier": Row("barrier", None, None),
    "send": Row("send", "tensors", None, by_shape=False),
    "recv_": Row("recv", "tensors", "tensors", by_shape=False),
    "recv_any_source_": Row("recv", "tensors", "tensors", by_shape=False),
}
_REDUCTIONS: Final = {op.value: name for name, op in dist.ReduceOp.RedOpType.__members__.items()}
_MOST_SHOWN = 3
_BALANCE_BITS = 32


class Call(NamedTuple):
    signature: str
    """Equal on the ranks of a matching call."""
    text: str
    balance: int = 0
    """Sums to zero over the ranks if each expects as much from another as that one sends."""


def describe(row: Row, arguments: Mapping[str, Any], ranks: Sequence[int], index: int) -> Call:
    """`ranks` are the group's, of which this is number `index`."""
    if row.kind == "all_to_all":
        return _exchange(arguments, len(ranks), index)
    tensors = tree_leaves(arguments[row.compared]) if row.compared else []
    sizes = [[n for n in t.shape if n != 1] if row.by_shape else t.numel() for t in tensors]
    shown = _listed([layout_of(tensor) for tensor in tensors])
    details = []
    if "reduce_op" in arguments:
        details.append(_REDUCTIONS.get(arguments["reduce_op"].op(), "another reduction"))
    if "root_rank" in arguments:
        details.append(f"root {ranks[arguments['root_rank']]}")
    kind = "transfer" if row.kind in ("send", "recv") else row.kind
    signature = f"{kind} {details} {sizes} {[tensor.dtype for tensor in tensors]}"
    return Call(signature, f"{row.kind}({', '.join(filter(None, [shown, *details]))})")


def layout_of(tensor: torch.Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def _exchange(arguments: Mapping[str, Any], size: int, index: int) -> Call:
    if "input" in arguments:
        dtype = arguments["input"].dtype
        sent = _pieces(arguments["input"], arguments["input_split_sizes"], size)
        expected = _pieces(arguments["output"], arguments["output_split_sizes"], size)
    else:
        dtype = arguments["input_tensors"][0].dtype
        sent = [tensor.numel() for tensor in arguments["input_tensors"]]
        expected = [tensor.numel() for tensor in arguments["output_tensors"]]
    # Hashes of tuples of ints are the same in every process.
    balance = sum(_mark(index, peer, count) for peer, count in enumerate(sent))
    balance -= sum(_mark(peer, index, count) for peer, count in enumerate(expected))
    name = str(dtype).removeprefix("torch.")
    text = f"all_to_all({name}, sending {sent} elements, expecting {expected})"
    return Call(f"all_to_all {name}", text, balance)


def _pieces(tensor: torch.Tensor, splits: Sequence[int], size: int) -> list[int]:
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
