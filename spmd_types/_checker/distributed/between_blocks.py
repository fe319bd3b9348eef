"""A collective bumps no version counter, so those between two blocks are watched for gradients."""

from __future__ import annotations

import contextlib
from typing import Any, Final

import torch.distributed as dist

from ..._core.axis_types import P
from ..._core.tensor_type import UNKNOWN, Content
from ..._runtime import memory
from ..._torch.arguments import tensors_in
from ..._torch.patching import Original, Patches, Undo, while_checking
from ..autograd.gradients import unreduced

_while_pending: Final = Patches()
_applied: Final = contextlib.ExitStack()


@_while_pending.wrap(dist.ProcessGroup, "allreduce", "allreduce_coalesced", "reduce")
def _reduce(original: Original, *args: Any, **kwargs: Any) -> Any:
    for tensor in filter(memory.holds_gradient, tensors_in((args, kwargs))):
        typ = memory.type_of(tensor) or UNKNOWN
        memory.record_write(tensor, typ.replace(content=Content.OPAQUE))
    return original(*args, **kwargs)


def _watch() -> None:
    """Only a block that leaves a gradient unsummed leaves this patch behind."""
    types = [memory.type_of(grad) or UNKNOWN for grad in unreduced.values()]
    if any(P in typ.axes.values() and typ.content is Content.DATA for typ in types):
        _applied.enter_context(_while_pending.applied())


@while_checking.add
def _stand_aside() -> Undo:
    """It is added before the checker's patches of the same methods, and so is undone after."""
    _applied.close()
    return _watch
