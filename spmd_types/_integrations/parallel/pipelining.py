"""`torch.distributed.pipelining`. A stage is checked by itself, from its declared input."""

from __future__ import annotations

from typing import Any, Final

import torch
import torch.distributed as dist
from torch import Tensor

from ..._core.axis_types import V
from ..._core.diagnostics.errors import SpmdTypeError
from ..._core.tensor_type import UNKNOWN
from ..._torch.arguments import tensors_in
from ..._torch.frames import called_from
from .. import sdk
from ..sdk import Original, Scope

_STAGES: Final = "distributed.pipelining.stage"
_STAGE: Final = f"{_STAGES}:PipelineStage"
_STAGE_BASE: Final = f"{_STAGES}:_PipelineStageBase"
_SCHEDULE: Final = "distributed.pipelining.schedules:_PipelineSchedule"

# These run the stage on made-up inputs, to learn its shapes.
sdk.pytorch.trust(_STAGE, "_prepare_forward_infra", "_prepare_backward_infra")
sdk.pytorch.trust(_SCHEDULE, "_warmup_p2p", optional=True)


def _group_of(stage: Any) -> Any:
    return stage.group or dist.group.WORLD


@sdk.pytorch.patch(
    _STAGE_BASE, "forward_one_chunk", "backward_one_chunk", "backward_weight_one_chunk"
)
def _with_own_errors(original: Original, *args: Any, **kwargs: Any) -> Any:
    """A stage wraps whatever goes wrong in a RuntimeError."""
    try:
        return original(*args, **kwargs)
    except RuntimeError as error:
        cause = error.__cause__
        if not isinstance(cause, SpmdTypeError):
            raise
    raise cause


@sdk.pytorch.patch(_STAGE_BASE, "forward_maybe_with_nosync")
def _forward(original: Original, stage: Any, /, *args: Any, **kwargs: Any) -> Any:
    scope = sdk.current_scope()
    if not sdk.is_checking(scope):
        return original(stage, *args, **kwargs)
    received = [] if stage.is_first else [x for x in tensors_in(args) if not sdk.is_dtensor(x)]
    with sdk.unchecked(scope):
        for x in received:
            if sdk.own_type(x) is None:
                sdk.stamp(x, UNKNOWN)
        # Each stage has its own parameters and its own data.
        sdk.note_stages(scope, _group_of(stage))
        axes = sdk.claim_axes(scope, sdk.axis_of_group(_group_of(stage)), ())
        state = (*stage.submod.parameters(), *stage.submod.buffers()) if axes else ()
        for tensor in (*state, *tensors_in((args, kwargs))):
            sdk.assume(tensor, axes, V, "held by a pipeline stage")
    output = original(stage, *args, **kwargs)
    types = [sdk.read(x) or UNKNOWN for x in received]
    if any(typ.is_unknown_on(axis) for typ in types for axis in scope.mesh_axes):
        sdk.unverified("a pipeline stage does not declare the type of its input")
    return output


@sdk.pytorch.handles(":tensor_split")
def _split(scope: Scope, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A microbatch is sharded as its batch is, though it is no slice of the global one."""
    typ = sdk.read(args[0]) if args else None
    if (
        typ is None
        or not typ.sharded
        or not called_from("torch.distributed.pipelining", within_module=True)
    ):
        return sdk.as_ordinary_op(scope, func, args, kwargs)
    microbatches = func(*args, **kwargs)
    sdk.carry_types([args[0]] * len(microbatches), microbatches)
    return microbatches


@sdk.pytorch.patch(_SCHEDULE, "_merge_outputs")
def _merge(original: Original, schedule: Any, chunks: list[Any]) -> Any:
    merged = sdk.run_unchecked(original, schedule, chunks)
    if sdk.current_scope().session is not None:
        sdk.run_unchecked(sdk.carry_types, chunks[:1], merged)
    return merged


@sdk.pytorch.patch(_STAGE, "_warmup_backward_result", optional=True)
def _vote_alone(original: Original, stage: Any, *args: Any, **kwargs: Any) -> Tensor:
    """On a fake group no other stage can agree to use the shapes that this one was given."""
    result: Tensor = original(stage, *args, **kwargs)
    if dist.get_backend(_group_of(stage)) != "fake" or stage.group_size == 1:
        return result
    modes = sdk.pytorch.find(f"{_STAGES}:InferenceMode")
    if modes is None or modes.needs_dynamic(stage._user_meta, stage.has_backward):
        if sdk.in_command(sdk.current_scope()):
            return torch.zeros(1, device="cpu")  # `check` passes on what its replays send.
        raise ValueError(
            "a pipeline stage on a fake group cannot learn shapes from its neighbours; "
            "give PipelineStage `input_args` and `output_args`"
        )
    return torch.ones(1, device="cpu")
