"""Making the masks of `flex_attention`, from a mod that may capture typed tensors."""

from __future__ import annotations

from typing import Any

from ..._core.axis_types import V
from .. import sdk
from ..sdk import Original

# What `table[position]` becomes in a mod.
sdk.pytorch.rule_for("_dynamo._trace_wrapped_higher_order_op", "ModIndex")(sdk.as_local)


@sdk.pytorch.patch("nn.attention.flex_attention", "create_mask")
def _create_mask(original: Original, *args: Any, **kwargs: Any) -> Any:
    """Positions count from 0 on each rank. `flex_attention` sees that the mod fits its inputs."""
    scope = sdk.current_scope()
    if scope.memo is None or scope.local:
        return original(*args, **kwargs)
    with sdk.enter(scope.replace(local=True)):
        mask = original(*args, **kwargs)
    typ = sdk.type_of(mask)
    if typ is not None and V in typ.axes.values():
        sdk.stamp(mask, typ.replace(spec=None, open=True))
    return mask
