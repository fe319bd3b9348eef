"""Making the masks of `flex_attention`, from a mod that may capture typed tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.nn.attention import flex_attention

from ..._checker.autograd.function_rules import as_local, rule_for
from ..._core.axis_types import V
from ..._runtime import memory
from ..._runtime.scope import current_scope, enter
from ..._torch.patching import while_checking

# What `table[position]` becomes in a mod.
rule_for("torch._dynamo._trace_wrapped_higher_order_op.ModIndex")(as_local)


@while_checking.wrap(flex_attention, "create_mask")
def _create_mask(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Positions count from 0 on each rank. `flex_attention` sees that the mod fits its inputs."""
    scope = current_scope()
    if scope.memo is None or scope.local:
        return original(*args, **kwargs)
    with enter(scope.replace(local=True)):
        mask = original(*args, **kwargs)
    typ = memory.type_of(mask)
    if typ is not None and V in typ.axes.values():
        memory.stamp(mask, typ.replace(spec=None, open=True))
    return mask
