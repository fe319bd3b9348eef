"""Numbers that have left their tensors, and what the script then does with them."""

from __future__ import annotations

import functools
from collections import defaultdict
from types import CodeType

from ..._checker.numbers.flow import Flow
from ..._core.diagnostics.locations import user_frame
from ..._torch.frames import own_code_location, stack
from ..trace import Dependence, NumberRead, Span, Use
from .writer import TraceWriter

_COMPREHENSIONS = ("<genexpr>", "<listcomp>")


class Numbers:
    def __init__(self, writer: TraceWriter) -> None:
        self._writer = writer
        self._reads: dict[CodeType, dict[int, NumberRead]] = defaultdict(dict)

    def note_read(self, span: Span) -> NumberRead:
        frame, read = user_frame(), NumberRead(span, own_code_location())
        self._writer.add(read)
        line = frame.f_lineno if frame else 0
        while frame and frame.f_code.co_name in _COMPREHENSIONS:
            frame = frame.f_back
        if frame is not None:
            self._reads[frame.f_code][line] = read
        return read

    def note_use(self, use: Use, number: float | None = None) -> bool:
        """Whether a read is behind the call's `number` or, with none, behind its being made."""
        innermost, found = user_frame(), []
        for frame in stack() if self._reads else ():
            for line, read in self._reads.get(frame.f_code, {}).items():
                flow = _flow(frame.f_code, line, frame.f_lineno)
                values = (frame.f_locals.get(name) for name in flow.names)
                is_given = (frame is innermost and flow.argument) or any(
                    type(each) is float and each == number != 1 for each in values
                )
                if flow.condition if number is None else is_given:
                    found.append(read)
        if found:
            self._writer.add(Dependence(use, found, own_code_location()))
        return bool(found)

    def note_rates(self) -> None:
        """Before a step."""
        for frame in stack() if self._reads else ():
            for line, read in self._reads.get(frame.f_code, {}).items():
                if _flow(frame.f_code, line, frame.f_lineno).rate:
                    self._writer.add(Dependence(Use.RATE, [read], read.site))


@functools.lru_cache(maxsize=1024)
def _flow(code: CodeType, read_at: int, line: int) -> Flow[bool]:
    return Flow(code, {read_at: True}, line)
