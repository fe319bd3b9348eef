"""A call of `torch.distributed`, as entries of the tape."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch.distributed as dist
from torch import Tensor

from ..._core.distributed_calls import Kind
from ..._torch.c10d import ParsedCall
from ..._torch.frames import own_code_location
from ..tape import CollectiveEntry, Source
from .writer import TapeWriter, is_real_valued


def separate_calls(call: ParsedCall, returned: Sequence[Tensor]) -> Iterator[ParsedCall]:
    """Each collective that the call makes on real numbers, with its outputs filled in."""
    outputs = list(returned) if call.returns_output and not call.transfers else call.outputs
    calls = call.transfers or [call._replace(outputs=outputs)]
    if call.itemwise and not call.transfers:
        pairs = zip(call.inputs, outputs, strict=True)
        calls = [call._replace(inputs=[x], outputs=[y]) for x, y in pairs]
    return (each for each in calls if any(map(is_real_valued, (*each.inputs, *each.outputs))))


def entry_for(writer: TapeWriter, call: ParsedCall, inputs: Sequence[Source]) -> CollectiveEntry:
    ranks, me = tuple(dist.get_process_group_ranks(call.group)), call.group.rank()
    channel: tuple[object, ...] = (call.group.group_name, ranks)
    if call.kind in (Kind.SEND, Kind.RECV):
        if call.peer is None:
            raise TypeError("a recv from any rank cannot be paired with its send")
        ends = ranks[me], ranks[call.peer]
        ranks = ends if call.kind is Kind.SEND else ends[::-1]
        channel = (*channel, ranks, call.tag)
    has_output = call.kind not in (Kind.REDUCE, Kind.GATHER) or call.root == me
    outputs = [writer.region(each) for each in call.outputs if has_output]
    entry = CollectiveEntry(call.kind, channel, ranks, inputs, outputs, own_code_location())
    entry.root, entry.dims = call.root, call.dims
    if call.reduction is not None:
        entry.reduction, factor = call.reduction
        if entry.reduction == "premul_sum" and factor is not None:
            entry.reduction, entry.factor = "sum", float(factor)
        elif entry.reduction == "avg":
            entry.reduction, entry.factor = "sum", 1 / len(ranks)
    if call.kind is Kind.ALL_TO_ALL:
        entry.sent = _elements_sent(call, inputs, len(ranks))
    return entry


def _elements_sent(call: ParsedCall, inputs: Sequence[Source], size: int) -> list[int]:
    if call.row.listed:
        return [each.region.numel for each in inputs]
    rows = call.input_splits or [1] * size
    return [inputs[0].region.numel // max(sum(rows), 1) * count for count in rows]
