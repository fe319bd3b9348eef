"""Raw collectives that autograd does not see, and ones that have not finished."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, Final

from torch import Tensor

from .._core.codes import Code
from .._core.errors import diagnose, refusal
from .._core.locations import Site
from .._core.mesh_axis import MeshAxis
from .._runtime import memory
from .._runtime.naming import quoted_name
from .._runtime.scope import Scope, current_scope, fail

_MARK: Final = "spmd_types.hidden_write"

_unfinished: Final[weakref.WeakKeyDictionary[Any, list[tuple[memory.Memory, memory.Watch]]]] = (
    weakref.WeakKeyDictionary()
)


class HiddenWrite:
    """An in-place collective on a tensor that autograd tracks."""

    alive = 0
    """While there are none, backward need not look for them."""

    def __init__(self, op: str, name: str, axis: MeshAxis) -> None:
        self.op, self.name, self.axis, self.site = op, name, axis, Site.here()
        HiddenWrite.alive += 1

    def __del__(self) -> None:
        type(self).alive -= 1

    def on_read(self, operand: Tensor, results: list[Tensor]) -> None:
        for result in results:
            if operand.requires_grad and result.grad_fn is not None:
                result.grad_fn.metadata[_MARK] = self

    def refuse(self, scope: Scope) -> None:
        error = refusal(
            Code.HIDDEN_COLLECTIVE,
            f"backward flows through {self.name}, which `{self.op}` changed in place "
            "where autograd could not see it",
            notes=["the values are right, but backward lacks the matching collective"],
            help="use the differentiable form, such as x = spmd.all_reduce(x, axis, dst=I); "
            "to log a value, reduce x.detach().clone()",
            axis=self.axis,
            location=self.site and self.site.location(),
        )
        fail(scope, error)


def _watch(tensor: Tensor, on_read: Any) -> list[tuple[memory.Memory, memory.Watch]]:
    found = memory.memory_of(tensor, create=True)
    if found is None:
        return []
    watch = memory.Watch(memory.region_of(tensor), on_read)
    found.watches.append(watch)
    found.track()
    return [(found, watch)]


def note_hidden_write(tensor: Tensor, op: str, axis: MeshAxis) -> None:
    _watch(tensor, HiddenWrite(op, quoted_name(tensor, "a tensor"), axis).on_read)


def hidden_write_behind(node: Any) -> HiddenWrite | None:
    """The hidden write whose result the op of `node` read."""
    write: HiddenWrite | None = node.metadata.get(_MARK)
    return write


def note_unfinished(work: Any, tensors: Sequence[Tensor], op: str, scope: Scope) -> None:
    """Warn if `tensors` are read before `work` has been waited for."""
    site, findings = Site.here(), scope.session and scope.session.findings
    watches: list[tuple[memory.Memory, memory.Watch]] = []

    def on_read(operand: Tensor, results: list[Tensor]) -> None:
        _stop(watches)
        session = current_scope().session
        # Between two blocks, a wait would have gone unseen.
        if session is not None and session.findings is findings:
            warning = diagnose(
                Code.READ_BEFORE_WAIT,
                f"{quoted_name(operand, 'a tensor')} is used before the asynchronous `{op}` "
                "that writes it has been waited for",
                notes=[f"it was started at {site.location()}"] if site else [],
                help="call wait() on the handle that it returned, first",
            )
            session.warn(warning)

    for tensor in tensors:
        watches += _watch(tensor, on_read)
    _unfinished.setdefault(work, []).extend(watches)


def note_finished(work: Any) -> None:
    if _unfinished:
        _stop(_unfinished.pop(work, []))


def _stop(watches: list[tuple[memory.Memory, memory.Watch]]) -> None:
    for found, watch in watches:
        found.watches[:] = [other for other in found.watches if other is not watch]
    watches.clear()
