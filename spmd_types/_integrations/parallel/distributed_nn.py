"""`torch.distributed.nn`: each forward is one raw collective, and each backward is trusted."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from ..._core.axis_types import I
from ..._core.rules.raw import gradient_not_summed
from .. import sdk

_FUNCTIONS = (
    "Broadcast Gather Scatter Reduce Reduce_Scatter AllGather AllGatherBase AlltoAll "
    "AlltoAllSingle AllReduce"
)


@sdk.pytorch.rule_for("distributed.nn.functional", *(f"_{name}" for name in _FUNCTIONS.split()))
def _as_raw_collective(call: sdk.FunctionCall) -> Any:
    group = next((a for a in call.args if isinstance(a, dist.ProcessGroup)), dist.group.WORLD)
    axis = sdk.axis_of_group(group)
    for tensor, typ in zip(call.inputs, call.input_types, strict=True):
        invariant = [
            a for a in (typ.axes if typ else ()) if typ and typ.known(a) is I and a <= axis
        ]
        if invariant and tensor.requires_grad and torch.is_grad_enabled():
            sdk.refuse(call.scope, gradient_not_summed(invariant[0]), call.cls.__name__, [tensor])
    return call.run_forward(sdk.Phase.REPLAYED)
