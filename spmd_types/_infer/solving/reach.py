"""Whether an update of a master copy, or one on another rank, reaches the model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from ..._core.distributed_calls import Kind
from ..trace import Arrival, Collective, Op, Span, Step, Trace, WeightRead
from .memory import Memory


def left_behind(trace: Trace, updated_at: Mapping[int, int]) -> Iterator[int]:
    """The weights that a later pass reads with no optimizer's write behind them.

    `updated_at` has the position of each weight's first update.
    """
    updated: Memory[bool] = Memory()
    waiting, steps_running, has_written = dict(updated_at), 0, False

    def write(spans: Sequence[Span], is_updated: bool) -> None:
        for span in spans:
            if is_updated or span.is_dense:
                updated.write(span, is_updated or None)

    for position, event in enumerate(trace.events):
        if type(event) is Step:
            steps_running += -1 if event.is_end else 1
        elif type(event) is Op and (steps_running or has_written):
            has_written = True  # If a kernel that we do not see makes the step, nothing is said.
            write(event.writes, bool(steps_running or updated.read(event.reads)))
        elif type(event) is Collective and has_written:
            is_others = event.kind is Kind.RECV or event.root not in (None, trace.rank)
            write(event.writes, is_others or bool(updated.read(event.reads)))
        elif type(event) is WeightRead and updated.segments(event.span):
            waiting.pop(event.weight, None)
        elif type(event) is Arrival and waiting.get(event.weight, position) < position:
            del waiting[event.weight]
            yield from [event.weight] * has_written
