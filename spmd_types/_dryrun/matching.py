"""One report from the replays of a script."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from .._core.diagnostics.codes import Code
from .._core.diagnostics.diagnostic import Diagnostic
from .._core.diagnostics.errors import diagnose
from .._core.diagnostics.findings import Unverified
from .._core.diagnostics.locations import Location
from .._core.diagnostics.verdict import Standing
from .._launch.failures import format_ranks
from .._script.merge import Found, merge_ranks
from .records import CallLog, DryRunSpec, LoggedCall, Replay


@dataclass(frozen=True)
class Verdict:
    found: Found
    collectives_matched: int


def judge(spec: DryRunSpec, replays: Sequence[Replay]) -> Verdict:
    merged = merge_ranks({replay.rank: replay for replay in replays}, len(replays))
    diagnostics, unverified = list(merged.diagnostics), list(merged.summary.unverified)
    matched = 0
    for key in dict.fromkeys(key for replay in replays for key in replay.call_logs):
        log = max(
            (r.call_logs[key] for r in replays if key in r.call_logs), key=lambda x: len(x.calls)
        )
        members = [replay for replay in replays if replay.rank in log.ranks]
        if len(members) < 2:
            continue
        calls = [each.call_logs[key].calls if key in each.call_logs else [] for each in members]
        for number, together in enumerate(itertools.zip_longest(*calls), 1):
            made = list(zip(members, together, strict=True))
            if all(together) and len({call.signature for call in together}) == 1:
                matched += 1
                continue
            found = _mismatch(log, number, made)
            if found and any(call.follows_guess if call else r.missed for r, call in made):
                reason = "the ranks' collectives differ, perhaps for want of a value that was sent"
                unverified.append(Unverified(reason, found.location, 1))
            elif found:
                diagnostics.append(found)
            break
    has_errors = any(each.severity == "error" for each in diagnostics)
    parameters = merged.summary.parameters.despite(diagnostics)
    if all(each.finished for each in replays) and not (has_errors or parameters.verified):
        for found in _nothing_checked(spec, replays):
            diagnostics.append(found)
            parameters = parameters.explained_by(found.code, standing=Standing.UNKNOWN)
    if not any(each.summary.parameters.stage for each in replays):  # They stand for the others.
        parameters = dataclasses.replace(parameters, ranks=spec.world_size)
    summary = dataclasses.replace(
        merged.summary, unverified=tuple(unverified), parameters=parameters
    )
    return Verdict(Found(diagnostics, summary), matched)


def _mismatch(
    log: CallLog, number: int, made: Sequence[tuple[Replay, LoggedCall | None]]
) -> Diagnostic | None:
    """What is wrong with the ranks' `number`th calls, which are not all alike."""
    ranks_at: dict[str, list[int]] = {}
    for replay, call in made:
        ending = "no more calls" + f" up to step {replay.steps}" * replay.stopped
        if call or replay.finished:
            what = f"{call.text} at {call.location}" if call else ending
            ranks_at.setdefault(what, []).append(replay.rank)
    notes = [f"{format_ranks(ranks)}: {what}" for what, ranks in ranks_at.items()]
    calls = [call for _, call in made if call]
    if len({call.signature for call in calls}) > 1:
        code, message = Code.COLLECTIVES_DIFFER, f"call {number} {log.label} differs between ranks"
        advice = "make the same calls on every rank, in one order and with the same shapes"
    else:
        # One stage of a pipeline may be ahead of the next when both are stopped.
        absent = [
            replay.rank
            for replay, call in made
            if not call and replay.finished and not (log.is_transfer and replay.stopped)
        ]
        if not absent:
            return None
        code = Code.RANK_MISSING
        message = f"{format_ranks(absent)} would not come to {calls[0].text} {log.label}"
        advice = "the others would wait for ever; move the call out of the test on the rank"
    found = diagnose(code, message, help=advice, location=calls[0].location)
    return dataclasses.replace(found, notes=tuple(notes), axis=log.axis)


def _nothing_checked(spec: DryRunSpec, replays: Sequence[Replay]) -> list[Diagnostic]:
    if any(each.saw_wrapper or (each.saw_types and each.summary.ops_checked) for each in replays):
        return []
    if spec.world_size == 1:
        why, advice = "with one rank, no axis has a type", "give a --world-size above 1"
    elif any(each.saw_types for each in replays):
        why = "types were declared, but no operation used one on an axis of more than one rank"
        advice = "check that the script's arguments make it train, outside no_typecheck()"
    else:
        why = "the script declared no type, and ran no forward through DDP or fully_shard"
        advice = (
            "declare the types of its parameters and inputs with assert_type, or give --profile;\n"
            "`spmd-types verify --nproc N SCRIPT` measures gradients, and needs no types"
        )
    where = None if spec.is_module else Location(spec.target, 1)
    found = diagnose(Code.NOTHING_CHECKED, f"nothing was checked: {why}", help=advice)
    return [dataclasses.replace(found, location=where)]
