"""Where a run has taken numbers that differ between ranks out of their tensors."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator, Sequence
from types import CodeType, FrameType
from typing import Any, Final, NamedTuple

from ..._core.axis_types import P, V
from ..._core.diagnostics.locations import Site, is_library, user_frame
from ..._core.mesh_axis import MeshAxis
from ..._core.tensor_type import TensorType
from ..._torch.frames import called_from, stack
from .flow import Flow

SCALER: Final = "torch.amp.grad_scaler"
_COMPREHENSIONS: Final = ("<genexpr>", "<listcomp>")


class Read(NamedTuple):
    axes: tuple[MeshAxis, ...]
    """Those on which the number differs."""
    site: tuple[CodeType, int]
    code: CodeType
    """That of the function, where the site is in one of its comprehensions."""
    line: int

    def __str__(self) -> str:
        return str(Site(*self.site).location())


def unequal_axes(types: Sequence[TensorType | None]) -> tuple[MeshAxis, ...]:
    known = [typ.certain() for typ in types if typ is not None and not typ.is_zero]
    return tuple(axis for typ in known for axis in typ.axes if typ.known(axis) in (V, P))


class Reads:
    """Noting one is cheap. The source is looked at only when an update may depend on it."""

    def __init__(self) -> None:
        self._by_code: dict[CodeType, dict[object, tuple[int, Read, bool]]] = {}
        """Each read with its line in that code, and whether it is a function's that was called."""
        self.of_scaler: tuple[MeshAxis, ...] = ()
        """The axes on which GradScaler's last verdict on overflow differs."""
        self.has_exported = False
        """Whether a gradient that differs between ranks has gone to NumPy."""

    def note(self, types: Sequence[TensorType | None]) -> None:
        axes, frame = unequal_axes(types), user_frame()
        if frame is None or not (axes or self._by_code or self.of_scaler):
            return
        if called_from(SCALER):
            self.of_scaler = axes or self.of_scaler
            return
        site, line = (frame.f_code, frame.f_lasti), frame.f_lineno
        while frame.f_code.co_name in _COMPREHENSIONS and frame.f_back is not None:
            frame = frame.f_back
        read = Read(axes, site, frame.f_code, line)
        self._enter(frame, line, read, is_callees=False)
        if (caller := frame.f_back) is not None and not is_library(caller):
            self._enter(caller, caller.f_lineno, read, is_callees=True)

    def _enter(self, frame: FrameType, line: int, read: Read, is_callees: bool) -> None:
        key = (line, read.site)
        if read.axes:
            self._by_code.setdefault(frame.f_code, {})[key] = line, read, is_callees
        else:
            self._by_code.get(frame.f_code, {}).pop(key, None)

    def _flows(self) -> Iterator[tuple[FrameType, Flow[Read]]]:
        """For each running function that has read such a number, innermost first."""
        for frame in stack() if self._by_code else ():
            if reads := self._by_code.get(frame.f_code):
                yield frame, _flow(frame.f_code, tuple(reads.values()), frame.f_lineno)

    def behind_number(self, number: Any) -> Read | None:
        """One on which this argument of the current call depends."""
        innermost = user_frame()
        for frame, flow in self._flows():
            if frame is innermost and flow.argument:
                return flow.argument
            for name, read in flow.names.items() if type(number) is float else ():
                if frame.f_locals.get(name) is number:
                    return read
        return None

    def behind_call(self) -> Read | None:
        """One that has decided whether the current call is made."""
        return next((flow.condition for _, flow in self._flows() if flow.condition), None)


@functools.lru_cache(maxsize=1024)
def _flow(code: CodeType, reads: tuple[tuple[int, Read, bool], ...], line: int) -> Flow[Read]:
    kept = {at: read for at, read, is_callees in reads if not is_callees or _is_returned(read)}
    return Flow(code, kept, line, [each.code.co_name for each in kept.values()])


def _is_returned(read: Read) -> bool:
    return Flow(read.code, {read.line: read}, sys.maxsize).returned is not None
