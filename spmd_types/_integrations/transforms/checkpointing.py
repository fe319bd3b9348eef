"""Activation checkpointing: recomputation runs in the scope of the forward that it repeats."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils import checkpoint

from ..._checker.autograd.function_call import FunctionCall
from ..._checker.autograd.function_rules import by_following, rule_for
from ..._checker.mode import live_mode
from ..._runtime import memory
from ..._runtime.scope import Phase, current_scope, enter
from ..._runtime.tags import own_type
from ..._torch.patching import while_checking

_Original = Callable[..., Any]


@rule_for("torch.utils.checkpoint.CheckpointFunction")
def as_replayed(call: FunctionCall) -> Any:
    """For a Function that runs a block without autograd, and again with it in its backward."""
    call.run_forward(Phase.REPLAYED, local=call.scope.local)
    call.sign(phase=Phase.PROGRAM)
    return call.result


# How torch 2.11 saves a block's inputs.
rule_for("torch.utils.checkpoint._NoopSaveInputs")(by_following)


@while_checking.wrap(checkpoint._CheckpointFrame, "__init__")
def _remember_scope(original: _Original, frame: Any, recompute: _Original, *args: Any) -> None:
    forward = current_scope().replace(call=None, backward=None)

    def recompute_in_scope(*inputs: Any) -> Any:
        now = current_scope()
        scope = forward.replace(session=now.session, backward=now.backward)
        if now.backward is None or forward.paused:
            with enter(scope.replace(paused=now.session is not None)):
                return recompute(*inputs)
        # It was checked the first time. Now it is only followed, so that what it saves has types.
        with live_mode():
            return FunctionCall(None, scope, recompute, inputs, {}).run_forward(local=scope.local)

    original(frame, recompute if forward.session is None else recompute_in_scope, *args)


@while_checking.wrap(checkpoint._CheckpointFrame, "save_inputs")
def _note_inputs(original: _Original, frame: Any, *inputs: Any) -> None:
    original(frame, *inputs)
    frame._spmd_types = [memory.type_of(x) if isinstance(x, Tensor) else None for x in inputs]


@while_checking.wrap(checkpoint._CheckpointFrame, "get_inputs")
def _restore_inputs(original: _Original, frame: Any) -> Any:
    """An input that a hook has packed, or an outer block recomputed, comes back untyped."""
    inputs = original(frame)
    for x, typ in zip(inputs, getattr(frame, "_spmd_types", ()), strict=False):
        if typ is not None and own_type(x) is None:
            memory.stamp(x, typ)
    return inputs
