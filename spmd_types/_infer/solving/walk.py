"""Going through the traces of a pipeline's stages together, each once its input has been sent."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

from ..._core.distributed_calls import Kind
from ..trace import Collective, Event, Trace, spans_in


class Walker:
    """A subclass has a method for each kind of event that it wants, listed in `HANDLERS`."""

    HANDLERS: ClassVar[Mapping[type, str]]

    def __init__(self, trace: Trace) -> None:
        self.trace, self.rank = trace, trace.rank
        self.position = 0

    def sent(self, call: Collective) -> Any:
        """What goes with the tensor to another stage."""
        raise NotImplementedError

    def receive(self, call: Collective, sent: Any) -> None:
        """`sent` is None if the sender's trace ends too soon."""
        raise NotImplementedError


def walk_together(walkers: Sequence[Walker]) -> None:
    ranks = {each.rank for each in walkers}
    channels: dict[tuple[int, int], deque[Any]] = defaultdict(deque)
    is_stuck = False

    def walk(walker: Walker) -> Iterator[int]:
        """It yields its position while it waits."""
        nonlocal is_stuck
        handlers: dict[type, Callable[[Any], None]] = {
            kind: getattr(walker, name) for kind, name in walker.HANDLERS.items()
        }
        for position, event in enumerate(walker.trace.events):
            walker.position = position
            if len(ranks) == 1 or type(event) is not Collective:
                if handler := handlers.get(type(event)):
                    handler(event)
                continue
            sender, receivers = _ends(event, ranks)
            if walker.rank in receivers and sender is not None:
                channel = channels[sender, walker.rank]
                while not (channel or is_stuck):
                    yield walker.position
                is_stuck = is_stuck and bool(channel)
                walker.receive(event, channel.popleft() if channel else None)
                continue
            if sender == walker.rank:
                for receiver in receivers:
                    channels[sender, receiver].append(walker.sent(event))
            elif handler := handlers.get(type(event)):
                handler(event)

    running = {walk(each): -1 for each in walkers}
    while running:
        before = running
        running = {each: at for each in before if (at := next(each, None)) is not None}
        is_stuck = running == before


def _ends(event: Collective, ranks: set[int]) -> tuple[int | None, Sequence[int]]:
    """The sender and the receivers, if it goes from one of these ranks to others of them."""
    if not ranks.issuperset(event.group):
        return None, ()
    if event.kind in (Kind.SEND, Kind.RECV):
        return event.group[0], event.group[1:]
    if event.kind is Kind.BROADCAST:
        return event.root, [each for each in event.group if each != event.root]
    return None, ()


def with_late_receives(events: Sequence[Event]) -> list[Event]:
    """Each recv is moved to the first use of its result, since an `irecv` waits for nothing."""
    ordered: list[Event] = []
    waiting: list[Collective] = []
    for event in events:
        if type(event) is Collective and event.kind is Kind.RECV:
            waiting.append(event)
            continue
        if not waiting:
            ordered.append(event)
            continue
        touched = {span.storage for span in spans_in(event)}
        for needed in [each for each in waiting if each.writes[0].storage in touched]:
            # Those before it from the same sender come first, to keep their order.
            for each in list(waiting[: waiting.index(needed) + 1] if needed in waiting else ()):
                if each.group == needed.group:
                    ordered.append(each)
                    waiting.remove(each)
        ordered.append(event)
    return ordered
