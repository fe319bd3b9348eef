"""Activation checkpointing: recomputation runs in the scope of the forward that it repeats."""

from __future__ import annotations

from typing import Any, Final

from torch import Tensor
from torch.nn import Parameter

from ..._core.diagnostics.codes import Code
from ..._core.diagnostics.errors import Conflict
from ..._torch.arguments import tensors_in
from .. import sdk
from ..sdk import Original

_FRAME: Final = "utils.checkpoint:_CheckpointFrame"


@sdk.pytorch.rule_for("utils.checkpoint", "CheckpointFunction")
def as_replayed(call: sdk.FunctionCall) -> Any:
    """For a Function that runs a block without autograd, and again with it in its backward."""
    call.run_forward(sdk.Phase.REPLAYED, local=call.scope.local)
    for output in tensors_in(call.result):
        if isinstance(output, Parameter) and sdk.run_unchecked(lambda x=output: x.grad_fn):
            sdk.refuse(call.scope, _returns_parameter(), call.cls.__name__, [output])
    call.sign(phase=sdk.Phase.PROGRAM)
    return call.result


def _returns_parameter() -> Conflict:
    return Conflict(
        Code.BAD_DECLARATION,
        "the block that `{op}` recomputes returns the parameter {0} itself",
        culprits=[0],
        why="autograd now takes it for a result of that block, so backward would recurse for ever",
        help="add the parameter inside the block, or return a view or a copy of it",
    )


# How torch 2.11 saves a block's inputs.
sdk.pytorch.rule_for("utils.checkpoint", "_NoopSaveInputs")(sdk.by_following)


@sdk.pytorch.patch(_FRAME, "__init__")
def _remember_scope(original: Original, frame: Any, recompute: Original, *args: Any) -> None:
    forward = sdk.current_scope().replace(call=None, backward=None)

    def recompute_in_scope(*inputs: Any) -> Any:
        now = sdk.current_scope()
        scope = forward.replace(session=now.session, backward=now.backward)
        if now.backward is None or forward.paused:
            with sdk.enter(scope.replace(paused=now.session is not None)):
                return recompute(*inputs)
        # It was checked the first time. Now it is only followed, so that what it saves has types.
        with sdk.live_mode():
            return sdk.FunctionCall(None, scope, recompute, inputs, {}).run_forward(
                local=scope.local
            )

    original(frame, recompute if forward.session is None else recompute_in_scope, *args)


@sdk.pytorch.patch(_FRAME, "save_inputs", optional=True)
def _note_inputs(original: Original, frame: Any, *inputs: Any) -> None:
    original(frame, *inputs)
    frame._spmd_types = [sdk.type_of(x) if isinstance(x, Tensor) else None for x in inputs]


@sdk.pytorch.patch(_FRAME, "get_inputs", optional=True)
def _restore_inputs(original: Original, frame: Any) -> Any:
    """An input that a hook has packed, or an outer block recomputed, comes back untyped."""
    inputs = original(frame)
    for x, typ in zip(inputs, getattr(frame, "_spmd_types", ()), strict=False):
        if typ is not None and sdk.own_type(x) is None:
            sdk.stamp(x, typ)
    return inputs
