"""What the audit makes of the checker's events."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .._checker.events import Collective, ModuleCall, Observer
from .._checker.session import session_of
from .._core.axis_types import I, R
from .._core.distributed_calls import SYMMETRIC
from .._core.mesh_axis import MeshAxis
from .._core.rules.moves import Move
from .._core.tensor_type import Content, TensorType
from .._runtime.memory import type_of
from .._runtime.mesh.axes import axis_of_group
from .._runtime.scope import current_scope
from .auditor import Auditor, come_back_together
from .intercept import Intent
from .settings import Audit

# In the others, some ranks pass a buffer that holds nothing yet.

_one_at_a_time = threading.Lock()


class AuditObserver(Observer):
    """Inside another audited block it does nothing, since that one sees everything."""

    follows_later_steps = True

    def __init__(self, settings: Audit) -> None:
        self._settings, self._earlier = settings, (0, 0)
        self._auditor: Auditor | None = None
        self._block = contextlib.ExitStack()

    def result(self) -> tuple[int, int]:
        """How many collectives were matched, and how many values compared."""
        calls, values = self._auditor.counts() if self._auditor else (0, 0)
        return self._earlier[0] + calls, self._earlier[1] + values

    result_so_far = result

    def wants(self, event: str) -> bool:
        return self._settings.thorough if event == "on_op" else super().wants(event)

    def on_enter(self) -> None:
        if _one_at_a_time.acquire(blocking=False):
            with contextlib.ExitStack() as block:
                block.callback(_one_at_a_time.release)
                if (steps_before := self._meet_others()) is not None:
                    self._auditor = Auditor(self._settings, steps_before)
                    block.enter_context(self._auditor.running())
                    self._block = block.pop_all()

    on_return = on_enter

    def _meet_others(self) -> int | None:
        """How many steps came before this stretch, or None if it cannot be audited."""
        session = session_of(current_scope())
        if (schedule := session.schedule) is None or not schedule.has_returned:
            return 0
        if schedule.are_ranks_in_step and not come_back_together(schedule.done, self._settings):
            schedule.are_ranks_in_step = False
            reason = "the audit has ended, since the ranks did not come to step {} together"
            session.findings._add_unverified(reason.format(schedule.done + 1), None)
        return schedule.done if schedule.are_ranks_in_step else None

    def on_leave(self) -> None:
        if self._auditor:
            self._auditor.step_aside()

    def after_leaving(self) -> None:
        try:
            self._block.close()
        finally:
            self._earlier, self._auditor = self.result(), None

    def on_exit(self, error: BaseException | None) -> None:
        if error is None:
            self._block.close()
        else:
            self._block.__exit__(type(error), error, error.__traceback__)

    def on_declare(self, tensor: Tensor, before: TensorType | None) -> None:
        if self._auditor and (values := self._auditor.values()):
            values.declared(tensor, before)

    def on_op(self, name: str, operands: Sequence[Any], outputs: Sequence[Tensor]) -> None:
        if self._auditor and (values := self._auditor.values()):
            for output in outputs:
                values.computed(output, name, operands)

    def before_module(self, call: ModuleCall) -> None:
        if self._auditor and (values := self._auditor.values()):
            values.module_called(call.module)

    def before_move(self, move: Move, x: Tensor) -> None:
        if self._auditor and (values := self._auditor.values()):
            values.used(x, f"the input of `{move.op}`")
            change = f"{move.src!r} to {move.dst!r}{', averaging' * move.average}"
            dims = f"{move.removed_dim} {move.inserted_dim}"
            types = {"change": f"{change} {dims}", **_types_beside(x, move.axis)}
            self._auditor.traffic.thread.intent = Intent(types, f"of {_shown(x)} from {change}")

    def after_move(self, move: Move, x: Tensor, result: Tensor) -> None:
        if self._auditor:
            self._auditor.traffic.thread.intent = None

    def before_collective(self, collective: Collective) -> None:
        is_typed = collective.checked and collective.kind in SYMMETRIC and collective.inputs
        if is_typed and self._auditor and (values := self._auditor.values()):
            # Along its own axis a raw collective relies on no type, and makes its result equal.
            axis, x = axis_of_group(collective.group), collective.inputs[0]
            for each in collective.inputs:
                values.used(each, f"the input of `{collective.kind}`", excluding=axis)
            if types := _types_beside(x, axis):
                self._auditor.traffic.thread.intent = Intent(types, f"of {_shown(x)}")

    def after_collective(self, collective: Collective, result: Any) -> None:
        if self._auditor and collective.checked:
            self._auditor.traffic.thread.intent = None

    def before_backward(self, roots: Sequence[Any]) -> None:
        if self._auditor and (values := self._auditor.values()):
            values.backward_starts(roots)

    def after_replay(self) -> None:
        if self._auditor:
            self._auditor.graph_replayed()


def _types_beside(x: Tensor, axis: MeshAxis) -> dict[str, str]:
    """What is certain of `x` on the other axes. Zeros and literals stand in for any type."""
    typ = type_of(x)
    if typ is None or typ.content is not Content.DATA:
        return {}
    return {
        str(other._factors): repr(R if kind is I else kind)
        for other, kind in typ.certain().axes.items()
        if other.isorthogonal(axis) and other not in typ.literal
    }


def _shown(x: Tensor) -> str:
    typ = type_of(x)
    return repr(typ) if typ else "an untyped tensor"


def observer_for(audit: object) -> AuditObserver:
    if audit is not True and not isinstance(audit, Audit):
        raise TypeError(f"`audit` must be True, False or an Audit(...), got {audit!r}")
    return AuditObserver(audit if isinstance(audit, Audit) else Audit())
