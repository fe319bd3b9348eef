"""`torch.distributed.pipelining`. A stage is checked by itself, from its declared input."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.pipelining import stage as stages
from torch.distributed.pipelining.schedules import _PipelineSchedule
from torch.distributed.pipelining.stage import PipelineStage, _PipelineStageBase

from ..._checker.mode import unchecked
from ..._checker.operands import read, stamp_results
from ..._checker.ops.check import as_ordinary_op
from ..._checker.routes import handles
from ..._checker.session import session_of
from ..._core.axis_types import V
from ..._core.diagnostics.errors import SpmdTypeError
from ..._core.tensor_type import UNKNOWN
from ..._runtime import memory
from ..._runtime.control import is_checking
from ..._runtime.mesh.axes import axis_of_group
from ..._runtime.scope import Scope, current_scope
from ..._runtime.tags import is_dtensor, own_type
from ..._torch.arguments import tensors_in
from ..._torch.frames import called_from
from ..._torch.patching import while_checking
from ..sdk import Original, assume, carry_types, claim_axes, run_unchecked, trust

# These run the stage on made-up inputs, to learn its shapes.
trust(PipelineStage, "_prepare_forward_infra", "_prepare_backward_infra")
trust(_PipelineSchedule, "_warmup_p2p")


def _group_of(stage: Any) -> Any:
    return stage.group or dist.group.WORLD


def _with_own_errors(original: Original, *args: Any, **kwargs: Any) -> Any:
    """A stage wraps whatever goes wrong in a RuntimeError."""
    try:
        return original(*args, **kwargs)
    except RuntimeError as error:
        cause = error.__cause__
        if not isinstance(cause, SpmdTypeError):
            raise
    raise cause


for _name in ("forward_one_chunk", "backward_one_chunk", "backward_weight_one_chunk"):
    while_checking.wrap(_PipelineStageBase, _name)(_with_own_errors)


@while_checking.wrap(_PipelineStageBase, "forward_maybe_with_nosync")
def _forward(original: Original, stage: Any, /, *args: Any, **kwargs: Any) -> Any:
    scope = current_scope()
    if not is_checking(scope):
        return original(stage, *args, **kwargs)
    received = [] if stage.is_first else [x for x in tensors_in(args) if not is_dtensor(x)]
    with unchecked(scope):
        for x in received:
            if own_type(x) is None:
                memory.stamp(x, UNKNOWN)
        # Each stage has its own parameters and its own data.
        axes = claim_axes(scope, axis_of_group(_group_of(stage)), ())
        state = (*stage.submod.parameters(), *stage.submod.buffers()) if axes else ()
        for tensor in (*state, *tensors_in((args, kwargs))):
            assume(tensor, axes, V, "held by a pipeline stage")
    output = original(stage, *args, **kwargs)
    types = [read(x) or UNKNOWN for x in received]
    if any(typ.is_unknown_on(axis) for typ in types for axis in scope.mesh_axes):
        session_of(scope).unverified("a pipeline stage does not declare the type of its input")
    return output


@handles(torch.tensor_split)
def _split(scope: Scope, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A microbatch is sharded as its batch is, though it is no slice of the global one."""
    typ = read(args[0]) if args else None
    if (
        typ is None
        or not typ.sharded
        or not called_from("torch.distributed.pipelining", within_module=True)
    ):
        return as_ordinary_op(scope, func, args, kwargs)
    microbatches = func(*args, **kwargs)
    stamp_results(microbatches, typ)
    return microbatches


@while_checking.wrap(_PipelineSchedule, "_merge_outputs")
def _merge(original: Original, schedule: Any, chunks: list[Any]) -> Any:
    merged = run_unchecked(original, schedule, chunks)
    if current_scope().session is not None:
        run_unchecked(carry_types, chunks[:1], merged)
    return merged


@while_checking.wrap(PipelineStage, "_warmup_backward_result")
def _vote_alone(original: Original, stage: Any, *args: Any, **kwargs: Any) -> Tensor:
    """On a fake group no other stage can agree to use the shapes that this one was given."""
    result: Tensor = original(stage, *args, **kwargs)
    if dist.get_backend(_group_of(stage)) != "fake" or stage.group_size == 1:
        return result
    if stages.InferenceMode.needs_dynamic(stage._user_meta, stage.has_backward):  # type: ignore[attr-defined]
        if getattr(current_scope().session, "ambient", False):
            return torch.zeros(1, device="cpu")  # `check` passes on what its replays send.
        raise ValueError(
            "a pipeline stage on a fake group cannot learn shapes from its neighbours; "
            "give PipelineStage `input_args` and `output_args`"
        )
    return torch.ones(1, device="cpu")
