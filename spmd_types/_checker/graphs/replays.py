"""A capture is checked as ordinary code. A replay gives its outputs the types that they had then.

That holds if the inputs have the types that they had then too. Otherwise, and if the capture was
not seen, nothing is known of what a replay wrote.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable
from typing import Any, Final

import torch

from ..._core.axis_types import P
from ..._core.tensor_type import UNKNOWN, TensorType
from ..._runtime import memory
from ..._runtime.scope import Scope, current_scope
from ..._torch.patching import Original, while_checking
from ..._torch.private import DisableTorchFunction
from ..._torch.streams import capturing
from ..autograd.gradients import stamp_gradient
from ..memory.owners import drop_debts, note_overwritten
from ..session import session_of
from ..verdict import doubts
from .footprint import Footprint, Snapshot, type_now


class Capture:
    def __init__(self) -> None:
        self._footprint = footprint = Footprint()
        self._outputs: list[Snapshot] = []
        self._running = contextlib.ExitStack()
        # Checking may end first, and the end of the capture must still be heard.
        self._running.enter_context(while_checking.applied())
        self._running.enter_context(capturing())
        footprint.install()
        self._running.callback(footprint.remove)

    def end(self) -> None:
        """No kernel has run, so old memory is as it was, and new memory holds nothing."""
        self._running.close()
        footprint = self._footprint
        with DisableTorchFunction():
            written = {id(each): each for each in footprint.outputs()}
            self._outputs = list(map(Snapshot.of, written.values()))
            old = (*footprint.inputs, *footprint.overwritten)
            _restore(each for each in old if id(each.tensor()) in written)
            new = (x for x in written.values() if footprint.is_new(x) and not x.requires_grad)
            _restore(Snapshot(weakref.ref(each), None, None) for each in new)

    def replay(self, scope: Scope) -> None:
        footprint = self._footprint
        left = {id(each.tensor()): each.type for each in self._outputs}
        if all(self._is_as_captured(each, left) for each in footprint.inputs):
            _restore(self._outputs)
        else:
            _restore(each._replace(type=None, origin=None) for each in self._outputs)
            session_of(scope).lose_sight(scope, doubts.GRAPH_GIVEN_OTHER_TYPES)
        for each in (*footprint.parameters.values(), *(x.tensor() for x in self._outputs)):
            if each is not None and footprint.is_received(each):
                note_overwritten(each, UNKNOWN, ())

    def _is_as_captured(self, found: Snapshot, left: dict[int, TensorType | None]) -> bool:
        tensor = found.tensor()
        if tensor is None:
            return True
        then, now = found.type or UNKNOWN, type_now(tensor) or UNKNOWN
        if now.is_zero or _is_same(then, now):
            return True
        if then.is_zero:  # An accumulator, to which an earlier replay has added.
            is_own = _is_same(left.get(id(tensor)) or then, now)
            return is_own and not self._footprint.is_received(tensor)
        return not then.axes and P not in now.axes.values()


def _is_same(a: TensorType, b: TensorType) -> bool:
    return (a.axes, a.spec, a.content, a.mixed) == (b.axes, b.spec, b.content, b.mixed)


def _restore(snapshots: Iterable[Snapshot]) -> None:
    alive = [(x, typ, origin) for held, typ, origin in snapshots if (x := held()) is not None]
    # A bucket comes before its parts, which know better.
    for tensor, typ, origin in sorted(alive, key=lambda each: -each[0].nbytes):
        if type_now(tensor) is not typ:
            write = stamp_gradient if memory.holds_gradient(tensor) else memory.record_write
            write(tensor, typ or UNKNOWN, origin)
    # Aliases may differ in type, as a loss and its reinterpretation do.
    for tensor, typ, origin in alive:
        if typ is not None and type_now(tensor) is not typ:
            memory.stamp(tensor, typ, origin)


_captures: Final[weakref.WeakKeyDictionary[Any, Capture]] = weakref.WeakKeyDictionary()


@while_checking.wrap(torch.cuda.CUDAGraph, "capture_begin")
def _begin(original: Original, graph: Any, *args: Any, **kwargs: Any) -> None:
    _captures.pop(graph, None)
    if (scope := current_scope()).session is not None:
        session_of(scope).notify(scope, "before_capture")
    original(graph, *args, **kwargs)
    if scope.session is not None:
        _captures[graph] = Capture()


@while_checking.wrap(torch.cuda.CUDAGraph, "capture_end")
def _end(original: Original, graph: Any) -> None:
    try:
        if (capture := _captures.get(graph)) is not None:
            capture.end()
    finally:
        original(graph)


@while_checking.wrap(torch.cuda.CUDAGraph, "replay")
def _replay(original: Original, graph: Any) -> None:
    original(graph)
    if (scope := current_scope()).session is None:
        return
    session = session_of(scope)
    with DisableTorchFunction():
        if (capture := _captures.get(graph)) is not None:
            capture.replay(scope)
        else:
            memory.forget_writes_under(graph)
            drop_debts(scope)
            session.lose_sight(scope, doubts.UNSEEN_GRAPH)
    session.notify(scope, "after_replay")
