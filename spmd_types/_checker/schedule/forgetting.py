"""On coming back: giving up what was known of tensors that unchecked steps may have changed."""

from __future__ import annotations

import gc
from typing import Any, Final

from torch import Tensor

from ..._core.axis_types import I, R
from ..._core.tensor_type import UNKNOWN, Content, TensorType
from ..._runtime import memory
from ..._runtime.tags import clear_tags, is_dtensor, own_type
from ..._torch.private import DisableTorchFunction
from ..autograd.gradients import gradient_of, stamp_gradient
from ..verdict.trails import Trail, local_part

_OLDER_THAN_ANY_TYPE: Final[list[object]] = []


def live_objects(*kinds: type) -> list[Any]:
    """Even those that the program has hidden with `gc.freeze()`."""
    heap = gc.get_objects()
    if gc.get_freeze_count() and not any(each is _OLDER_THAN_ANY_TYPE for each in heap):
        del heap
        gc.collect()  # Or the garbage would be frozen too.
        gc.unfreeze()
        heap = gc.get_objects()
        gc.freeze()
    return [each for each in heap if issubclass(type(each), kinds)]


def forget_all_but_parameters() -> None:
    """A collective, a kernel or a write through `.data` leaves no trace, so none is looked for."""
    found = live_objects(Tensor, memory.Memory, Trail)
    tensors = [each for each in found if issubclass(type(each), Tensor)]
    with DisableTorchFunction():
        parameters = [each for each in tensors if memory.is_parameter(each)]
        kept = {id(each) for p in parameters for each in (p, local_part(p))}
        for tensor in tensors:
            if id(tensor) not in kept and own_type(tensor) is not None:
                typ = _guess_for(tensor)
                clear_tags(tensor)
                memory.stamp(tensor, typ)
    for each in found:
        if type(each) is memory.Memory:
            each.forget_writes()
        elif type(each) is Trail:
            each.is_spent = True
    for parameter in parameters:
        if (grad := gradient_of(parameter)) is not None and not is_dtensor(grad):
            stamp_gradient(grad, UNKNOWN)


def _guess_for(tensor: Tensor) -> TensorType:
    """A constant, such as a mask, is likely to be equal still. Nothing is refused on that guess."""
    typ = memory.type_of(tensor) or UNKNOWN
    is_constant = not (memory.written_unseen(tensor) or memory.holds_gradient(tensor))
    if not is_constant or typ.content is not Content.DATA:
        return UNKNOWN
    equal = [axis for axis, kind in typ.axes.items() if kind in (R, I)]
    return TensorType.of(dict.fromkeys(equal, R), open=True, loose=equal)
