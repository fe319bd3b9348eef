"""An owner's update: a rank may write its own share of a replicated parameter, as under ZeRO.

A gather or a broadcast must make the parameter whole before it is next used, and before the block
ends. Until then the write is a debt.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
from typing import Any, Final

import torch
from torch import Tensor

from ..._core.axis_types import P, V
from ..._core.diagnostics.errors import Conflict, refusal
from ..._core.diagnostics.locations import Site, user_location
from ..._core.mesh_axis import MeshAxis, axis_label
from ..._core.regions import Region, Write, WriteLog
from ..._core.tensor_type import EMPTY, UNKNOWN, TensorType
from ..._runtime import memory
from ..._runtime.naming import quoted_name
from ..._runtime.scope import Phase, Scope, current_scope, fail
from ..._runtime.tags import Origin, origin_of, own_type
from ..._torch.functorch import unwrapped
from ..._torch.private import DisableTorchFunction
from ..traffic import traffic_of
from ..verdict import doubts
from ..verdict.trails import Trail, trails_under
from ..verdict.updates import NO_AXES, account, account_unknown

_clock: Final = itertools.count(1)
_OWED, _PAID = UNKNOWN, EMPTY


class Debt:
    """What this rank has written into one storage, and the other ranks of `axis` have not."""

    def __init__(self, scope: Scope, target: Tensor, found: memory.Memory, conflict: Conflict):
        assert scope.session is not None and conflict.axis is not None
        self.memory, self.axis, self.findings = found, conflict.axis, scope.session.findings
        self.target, self._conflict, self._site = target, conflict, Site.here()
        self._log = WriteLog()
        self.trails: dict[Trail, None] = {}
        """Those of the parameters written, which may be gone when the block ends."""
        self._all = Region.of(0, (target.untyped_storage().nbytes(),), (1,), 1)
        found.watches.append(memory.Watch(self._all, self.on_read))
        found.track()
        _debts[found, self.axis] = self

    def record(self, region: Region, is_owed: bool) -> None:
        self._log.record(Write(region, _OWED if is_owed else _PAID, next(_clock)))
        if not self._owes(self._all):
            _once_paid.add(self.memory)
            self.forget()

    def _owes(self, region: Region) -> bool:
        return any(write and write.type is _OWED for *_, write in self._log.read(region, 0))

    def forget(self) -> None:
        _debts.pop((self.memory, self.axis), None)
        self.memory.watches[:] = [w for w in self.memory.watches if w.on_read != self.on_read]

    def on_read(self, operand: Tensor, results: list[Tensor]) -> None:
        """It may be copied to be sent, but not trained with."""
        made = [each for each in results if not memory.same_storage(each, operand)]
        if not (made and self._owes(memory.region_of(operand))):
            return
        is_trained = torch.is_grad_enabled() and any(each.requires_grad for each in made)
        if is_trained or any(memory.is_parameter(x) or memory.parameter_types(x) for x in made):
            self.refuse(current_scope(), f"it is used at {user_location()}")
            return
        for each in made:
            typ = memory.type_of(each)
            if typ is not None and not _is_gathered(each):
                memory.record_write(each, typ.with_axes({self.axis: V}))

    def refuse(self, scope: Scope, when: str) -> None:
        self.forget()
        axis = axis_label(self.axis)
        with DisableTorchFunction():
            whole = self.target if self.target._base is None else self.target._base
        named = next((f"`{trail.name}`" for trail in self.trails if trail.name), "a parameter")
        name = quoted_name(whole, named)
        error = refusal(
            self._conflict.code,
            f"a rank of `{axis}` writes its own values into {name}, and no other rank gets them",
            notes=[f"{when}, while its copies differ"],
            help=f"if this is the rank's own share, all-gather or broadcast it over `{axis}` after "
            f"the update;\notherwise, reduce what is written over `{axis}` first",
            axis=self.axis,
            location=self._site and self._site.location(),
        )
        for trail in self.trails:
            account(scope, self.target, NO_AXES, NO_AXES, code=self._conflict.code.id, trail=trail)
        fail(scope, error)


_debts: Final[dict[tuple[memory.Memory, MeshAxis], Debt]] = {}
_once_paid: Final[weakref.WeakSet[memory.Memory]] = weakref.WeakSet()


def _is_gathered(result: Tensor) -> bool:
    """A functional collective reads its input too, and its result has its type from that."""
    origin = origin_of(result)
    return origin is not None and origin.axis is not None


def is_own_share(scope: Scope, target: Tensor, axis: MeshAxis) -> bool:
    """Whether gradients have owners on `axis`, or `target` is one rank's part of a parameter."""
    if (
        scope.session is None
        or scope.phase is Phase.FORWARD
        or memory.memory_of(target, create=True) is None
    ):
        return False
    if torch.is_grad_enabled() and target.requires_grad and not memory.is_parameter(target):
        return False
    if traffic_of(scope).has_owners(axis):
        return True
    plain = unwrapped(target)
    return plain.untyped_storage().nbytes() == plain.nbytes * axis.size()


def note_share_written(
    scope: Scope, target: Tensor, region: Region | None, conflict: Conflict
) -> None:
    found, axis = memory.memory_of(target, create=True), conflict.axis
    assert found is not None and axis is not None
    debt = _debts.get((found, axis)) or Debt(scope, target, found, conflict)
    debt.record(region or memory.region_of(target), is_owed=True)
    debt.trails.update(dict.fromkeys(trails_under(target)))
    is_part = target._base is not None and target.numel() < target._base.numel()
    if is_part and region is None and not memory.is_parameter(target) and (typ := own_type(target)):
        memory.stamp(target, typ.with_axes({axis: V}), Origin("updated by its owner"))


def note_overwritten(
    target: Tensor,
    value: TensorType,
    sources: Sequence[Any],
    region: Region | None = None,
    shared_over: MeshAxis | None = None,
) -> None:
    """Values of type `value` replace those of `target`. Its own pay only by being shared."""
    found = memory.memory_of(target) if _debts else None
    owners = [getattr(watch.on_read, "__self__", None) for watch in found.watches] if found else []
    for debt in (each for each in owners if isinstance(each, Debt)):
        is_own = any(isinstance(x, Tensor) and memory.same_storage(x, target) for x in sources)
        is_shared = shared_over is not None and debt.axis <= shared_over
        if value.axes.get(debt.axis) not in (V, P) and (is_shared or not is_own):
            debt.record(region or memory.region_of(target), is_owed=False)


def _of_block(scope: Scope) -> list[Debt]:
    assert scope.session is not None
    return [debt for debt in _debts.values() if debt.findings is scope.session.findings]


def has_debts(scope: Scope) -> bool:
    return bool(_of_block(scope))


def settle_debts(scope: Scope) -> None:
    """A block has run to its end."""
    for debt in _of_block(scope):
        debt.refuse(scope, "checking ends")


def drop_debts(scope: Scope) -> None:
    """A block was cut short, so the gather may have been next."""
    for debt in _of_block(scope):
        debt.forget()
        for trail in () if debt.memory in _once_paid else debt.trails:
            account_unknown(scope, debt.target, doubts.UNGATHERED, trail)
