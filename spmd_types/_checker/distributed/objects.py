"""Tensors that travel inside pickled objects bring along the types that they had at the sender."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d

from ..._core.axis_types import P, V
from ..._runtime import memory
from ..._runtime.mesh.axes import axis_of_group
from ..._runtime.scope import current_scope
from ..._runtime.tags import own_type
from ..._torch.arguments import tensors_in
from ..._torch.patching import Original, while_checking


@while_checking.wrap(distributed_c10d, "_tensor_to_object")
def _unpickle(
    original: Original, tensor: Any, size: Any, group: Any, *rest: Any, **more: Any
) -> Any:
    """Whether what differed between the senders still does depends on which ones a rank uses."""
    received, session = original(tensor, size, group, *rest, **more), current_scope().session
    for each in tensors_in(received) if session is not None else ():
        if (typ := own_type(each)) is not None and session is not None:
            axis = axis_of_group(group or dist.group.WORLD)
            lost = [a for a, kind in typ.axes.items() if kind in (V, P) and a <= axis]
            if lost:
                memory.stamp(each, typ.without_axes(lost))
                session.unverified("a tensor that was sent inside an object has lost its type")
    return received
