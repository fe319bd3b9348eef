"""The adjoint of each kind of collective: from what reaches its outputs to its inputs' share."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Final, TypeAlias

import torch
from torch import Tensor

from ..._core.distributed_calls import Kind
from ..tape import CollectiveEntry

_Calls: TypeAlias = Sequence[CollectiveEntry]
_Adjoint: TypeAlias = Callable[[_Calls, Sequence[Tensor]], Sequence[Tensor]]


def _total(parts: Sequence[Tensor]) -> Tensor:
    return functools.reduce(torch.add if parts[0].is_floating_point() else torch.maximum, parts)


def _cut(calls: _Calls, whole: Tensor) -> Sequence[Tensor]:
    return torch.split(whole, [sum(each.region.numel for each in call.inputs) for call in calls])


def _exchanged(calls: _Calls, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    if calls[0].dims is not None:
        (joined, cut), size = calls[0].dims, len(calls)
        shaped = (out.view(call.outputs[0].shape) for call, out in zip(calls, outputs, strict=True))
        parts = [each.chunk(size, joined) for each in shaped]
        return [torch.cat([each[at] for each in parts], cut).flatten() for at in range(size)]
    parts = [out.split([call.sent[at] for call in calls]) for at, out in enumerate(outputs)]
    return [torch.cat([each[at] for each in parts]) for at in range(len(calls))]


def _at_root(calls: _Calls, whole: Tensor) -> Sequence[Tensor]:
    return [whole if at == calls[0].root else whole[:0] for at in range(len(calls))]


ADJOINTS: Final[Mapping[Kind, _Adjoint]] = {
    Kind.ALL_REDUCE: lambda calls, outputs: [_total(outputs)] * len(calls),
    Kind.REDUCE: lambda calls, outputs: [torch.cat(list(outputs))] * len(calls),
    Kind.REDUCE_SCATTER: lambda calls, outputs: [torch.cat(list(outputs))] * len(calls),
    Kind.BROADCAST: lambda calls, outputs: _at_root(calls, _total(outputs)),
    Kind.ALL_GATHER: lambda calls, outputs: _cut(calls, _total(outputs)),
    Kind.GATHER: lambda calls, outputs: _cut(calls, torch.cat(list(outputs))),
    Kind.SCATTER: lambda calls, outputs: _at_root(calls, torch.cat(list(outputs))),
    Kind.ALL_TO_ALL: _exchanged,
    Kind.SEND: lambda calls, outputs: outputs[::-1],
}
"""Each takes one flat tensor for each rank, and gives one. A rank with nothing has an empty one."""


def inputs_share(calls: _Calls, arrived: Sequence[Sequence[Tensor | None]]) -> list[list[Tensor]]:
    """For each rank and each of its inputs. `arrived` has something for some rank's output."""
    dtype = next(each for parts in arrived for each in parts if each is not None).dtype
    outputs = []
    for call, parts in zip(calls, arrived, strict=True):
        flat = [
            torch.zeros(region.numel, dtype=dtype) if part is None else part.flatten()
            for region, part in zip(call.outputs, parts, strict=True)
        ]
        outputs.append(
            flat[0] if len(flat) == 1 else torch.cat([*flat, torch.empty(0, dtype=dtype)])
        )
    shares = ADJOINTS[calls[0].kind](calls, outputs)
    if dtype.is_floating_point:
        shares = [share * weight for share, weight in zip(shares, _weights(calls), strict=True)]
    return [
        list(share.split([each.region.numel for each in call.inputs])) if len(share) else []
        for call, share in zip(calls, shares, strict=True)
    ]


def is_differentiable(call: CollectiveEntry) -> bool:
    return call.reduction in (None, "sum", "max", "min")


def _weights(calls: _Calls) -> Sequence[float | Tensor]:
    """How much each rank's input counts in the result."""
    if not is_differentiable(calls[0]):
        return [torch.nan] * len(calls)
    if calls[0].reduction not in ("max", "min"):
        return [call.factor for call in calls]
    values = {call: call.value.load().flatten() for call in calls if call.value}
    if not values:
        return [0.0] * len(calls)
    stacked = torch.stack(list(values.values()))
    best = stacked.amax(0) if calls[0].reduction == "max" else stacked.amin(0)
    ties = (stacked == best).sum(0)
    return [(values[call] == best) / ties if call in values else 0.0 for call in calls]
