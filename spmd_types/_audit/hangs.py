"""Why a collective is not coming together, worked out from what every rank says it is doing."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from .._core.diagnostics.codes import Code
from .._core.diagnostics.diagnostic import Diagnostic
from .._core.diagnostics.locations import Location
from .._launch.failures import format_ranks
from .._launch.polling import poll
from .matching import Mismatch, Slot
from .status import Status, describe_call
from .store import AuditStore

_MOST_ROWS = 8
_STRAGGLER_SECONDS = 3.0
_SAME_CALLS = "every rank of a group must call the same collectives, in the same order"


class Failure(NamedTuple):
    """What ends the audited block on every rank."""

    diagnostic: Diagnostic
    is_echo: bool = False
    """Whether it follows from an exception or a death on another rank."""


def mismatch(audit_store: AuditStore, found: Mismatch) -> Failure:
    slot, calls = found.slot, dict(found.calls)
    ranks = slot.channel.ranks
    statuses: dict[int, Status] = {}

    def all_are_known() -> bool:
        statuses.update(audit_store.statuses([rank for rank in ranks if rank not in calls]))
        for rank, status in statuses.items():
            if status.block == audit_store.block and slot.key in status.calls:
                calls[rank] = status.calls[slot.key]
        return len(calls) == len(ranks)

    poll(all_are_known, _STRAGGLER_SECONDS)
    statuses = audit_store.statuses(ranks)
    texts = {rank: describe_call(calls[rank]) for rank in sorted(calls)}
    rarest = min(reversed(_grouped(texts).values()), key=len)[0]
    where = calls[rarest]["location"]
    absent = _doings(audit_store, [rank for rank in ranks if rank not in calls], statuses)
    message = f"the calls {slot.channel.label} do not match"
    notes = [*_rows(texts | absent), *_strays(audit_store, slot, statuses)]
    advice = f"{_SAME_CALLS},\nwith the same shapes, dtypes and types"
    location = Location(**where) if where else slot.location
    return Failure(_diagnostic(Code.COLLECTIVES_DIFFER, message, slot, location, notes, advice))


def hindrance(audit_store: AuditStore, slot: Slot, mine: Status) -> Failure | None:
    """Why `slot` will never be complete, if that is plain by now."""
    ranks = slot.channel.ranks
    statuses = audit_store.statuses(ranks) | {audit_store.rank: mine}
    absent = [
        r
        for r in ranks
        if not _has_come(audit_store, statuses.get(r), slot.channel.name, slot.number)
    ]
    known = {rank: statuses[rank] for rank in absent if rank in statuses}
    left = [rank for rank, status in known.items() if status.has_left(audit_store.block)]
    dead = [rank for rank, status in known.items() if rank not in left and status.is_gone()]
    failed = [rank for rank in left if known[rank].has_failed]
    advice = None
    if dead:
        message = f"{format_ranks(dead)} ended without coming to {slot.text}"
    elif failed:
        message = f"{format_ranks(failed)} failed before coming to {slot.text}"
    elif left:
        message, advice = f"{format_ranks(left)} never came to {slot.text}", _SAME_CALLS
    elif cycle := _cycle(audit_store, statuses):
        return _deadlock(audit_store, slot, cycle, statuses)
    elif time.monotonic() - slot.since > audit_store.timeout:
        late = format_ranks(absent) if absent else "a rank"
        message = f"{late} did not come to {slot.text} within {audit_store.timeout:g} seconds"
        advice = "if that is only slow, allow more time: typecheck(audit=Audit(timeout=...))"
    else:
        return None
    doings = _doings(audit_store, absent, statuses)
    for rank in set(ranks) - set(absent):
        call = statuses[rank].calls.get(slot.key) or slot.shown()
        doings[rank] = f"came to {describe_call(call)}"
    notes = [*_rows(doings), *_strays(audit_store, slot, statuses)]
    found = _diagnostic(Code.RANK_MISSING, message, slot, slot.location, notes, advice)
    return Failure(found, bool(dead or failed))


def is_made_unaudited(audit_store: AuditStore, slot: Slot) -> bool:
    """Whether a rank has gone on to its unchecked steps, and will make the call there."""
    channel = slot.channel
    return any(
        each.is_away
        and each.block == audit_store.block
        and not _has_come(audit_store, each, channel.name, slot.number)
        for each in audit_store.statuses(channel.ranks).values()
    )


def store_lost(error: Exception, location: Location | None) -> Failure:
    code = Code.RANK_MISSING
    message = "the job's store does not answer, so rank 0 or its launcher has probably ended"
    notes = (str(error).partition("\n")[0],)
    return Failure(Diagnostic(code.id, code.severity, message, location, notes), is_echo=True)


def _has_come(audit_store: AuditStore, status: Status | None, channel: str, number: int) -> bool:
    in_block = status is not None and status.block == audit_store.block
    return bool(status and in_block and status.arrivals.get(channel, 0) >= number)


def _cycle(audit_store: AuditStore, statuses: dict[int, Status]) -> list[int]:
    """Ranks that each wait for the next, from this one round to itself.

    Statuses may be old, but a rank that waits for this one must be waiting still; and so must
    one that waits for that.
    """
    paths, queue = {audit_store.rank: [audit_store.rank]}, [audit_store.rank]
    for rank in queue:
        status = statuses.get(rank)
        if status is None or status.block != audit_store.block or not (call := status.waiting):
            continue
        statuses.update(
            audit_store.statuses([peer for peer in call["ranks"] if peer not in statuses])
        )
        for peer in call["ranks"]:
            if _has_come(audit_store, statuses.get(peer), call["channel"], call["number"]):
                continue
            if peer == audit_store.rank:
                return paths[rank]
            if peer not in paths:
                paths[peer] = [*paths[rank], peer]
                queue.append(peer)
    return []


def _deadlock(
    audit_store: AuditStore, slot: Slot, cycle: list[int], statuses: dict[int, Status]
) -> Failure:
    message = f"{format_ranks(cycle)} wait for each other in different collectives"
    notes = _rows(_doings(audit_store, sorted(statuses), statuses))
    where = (statuses[min(cycle)].waiting or {}).get("location")
    advice = "call them in the same order on every rank"
    location = Location(**where) if where else slot.location
    code = Code.DEADLOCK
    return Failure(Diagnostic(code.id, code.severity, message, location, tuple(notes), advice))


def _doings(
    audit_store: AuditStore, ranks: list[int], statuses: Mapping[int, Status]
) -> dict[int, str]:
    unheard = "has not entered an audited block"
    return {r: statuses[r].doing(audit_store.block) if r in statuses else unheard for r in ranks}


def _strays(audit_store: AuditStore, slot: Slot, statuses: Mapping[int, Status]) -> list[str]:
    """A skipped call goes unnoticed for as long as the following ones look like it."""
    current = [status for status in statuses.values() if status.block == audit_store.block]
    strays = [slot.channel.strayed, *(each.strayed.get(slot.channel.name) for each in current)]
    earliest: Any = min(filter(None, strays), key=lambda stray: stray[0], default=None)
    if earliest is None:
        return []
    calls = sorted((int(rank), call) for rank, call in earliest[1].items())
    places = " and ".join(f"{Location(**call['location'])} on rank {rank}" for rank, call in calls)
    return [f"they may have parted earlier: one call was made from {places}"]


def _grouped(texts: Mapping[int, str]) -> dict[str, list[int]]:
    groups: dict[str, list[int]] = {}
    for rank in sorted(texts):
        groups.setdefault(texts[rank], []).append(rank)
    return groups


def _rows(texts: Mapping[int, str]) -> list[str]:
    groups = list(_grouped(texts).items())
    rows = [f"{format_ranks(ranks)}: {text}" for text, ranks in groups[:_MOST_ROWS]]
    rest = [rank for _, ranks in groups[_MOST_ROWS:] for rank in ranks]
    return [*rows, f"{format_ranks(rest)}: not shown"] if rest else rows


def _diagnostic(
    code: Code,
    message: str,
    slot: Slot,
    location: Location | None,
    notes: list[str],
    advice: str | None,
) -> Diagnostic:
    axis = slot.channel.axis
    return Diagnostic(code.id, code.severity, message, location, tuple(notes), advice, axis)
