"""Inference as `check` uses it: what to ask of the replays, and how it changes their verdict."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final

from .._core.diagnostics.codes import Code
from .._core.diagnostics.findings import UnverifiedKind
from .._core.diagnostics.verdict import Standing, Verdict
from .._dryrun.records import Replay
from .._script.merge import Found
from .solving.axes import MOST_REPLAYS, Axes
from .solving.conclusion import Inferred, infer
from .trace import Arrival, Trace

_TRACE: Final = "inference"
_UNAWAITED: Final = Code.READ_BEFORE_WAIT.id
# Types only warn of this, and inference says what comes of it.
_SUPERSEDED: Final = (Code.NOTHING_CHECKED.id, Code.GRADIENT_CUT.id)
# Inference follows the same gradients, and knows more of a script that has no types. It does not
# look for the other errors, such as a second sum, a write to a parameter or a scaler's own skip.
_JUDGED_AGAIN: Final = tuple(
    each.id
    for each in (
        Code.PARTIAL_NONLINEAR,
        Code.PARTIAL_AFFINE,
        Code.WRITE_CHANGES_TYPE,
        Code.MIXED_MEMORY,
        Code.UNREDUCED_GRADIENT,
        Code.BAD_BACKWARD,
        Code.BAD_HOOK,
        Code.MIXED_GRADIENT,
        Code.HIDDEN_COLLECTIVE,
    )
)


def _tracer(despite_types: bool) -> Any:
    from .recording.observer import Tracer  # Only a rank loads torch.

    return Tracer(int(os.environ["RANK"]), despite_types=despite_types)


def recorder() -> Any:
    from .recording.probes import ProbingRecorder

    return ProbingRecorder()


def tracing(*, despite_types: bool) -> Mapping[str, Callable[[], Any]]:
    return {_TRACE: functools.partial(_tracer, despite_types)}


def needs_tracing(found: Found, replays: Sequence[Replay]) -> bool:
    """A script with types is not traced, which is faster, unless they leave something unknown."""
    has_types = any(t.declares_types for x in replays if (t := x.observed.get(_TRACE)))
    return has_types and _is_open(found, replays) and found.summary.parameters.unknown > 0


def _is_open(found: Found, replays: Sequence[Replay]) -> bool:
    """An error that has been found stands alone, unless inference may prove it harmless."""
    if not all(x.finished and _TRACE in x.observed for x in replays):
        return False
    traces: list[Trace] = [each.observed[_TRACE] for each in replays]
    # Inference takes DTensor's ops on trust.
    types_know_more = any(x.has_types for x in replays) or any(
        x.declares_types or x.computes_with_dtensors for x in traces
    )
    return _errors(found) <= set(() if types_know_more else _JUDGED_AGAIN)


def _errors(found: Found) -> set[str]:
    return {x.code for x in found.diagnostics if x.severity == "error"}.difference(_SUPERSEDED)


class Inference:
    def __init__(self, world_size: int, *, despite_types: bool) -> None:
        self._world_size, self._despite_types = world_size, despite_types
        self._axes: Axes | None = None
        self._inferred: Inferred | None = None

    @property
    def was_used(self) -> bool:
        return self._inferred is not None

    def samples(self, recorded: Mapping[int, Any]) -> Mapping[int, Any]:
        """What each rank's `recorder` took, made fit to be compared; or nothing."""
        from .solving.samples import solved  # It loads torch.

        return solved(recorded, self._inferred.equalities) if self._inferred else {}

    def ranks_to_replay(self, first: Replay) -> list[int]:
        trace: Trace | None = first.observed.get(_TRACE)
        if trace is None or trace.obstacle or not first.finished:
            return []
        if not any(type(each) is Arrival for each in trace.events):
            return []
        self._axes = Axes(trace, first.groups, self._world_size)
        return self._axes.ranks_to_replay()

    def added_to(self, found: Found, replays: Sequence[Replay]) -> Found:
        if not _is_open(found, replays):
            return found
        traces: dict[int, Trace] = {each.rank: each.observed[_TRACE] for each in replays}
        has_types = any(each.declares_types for each in traces.values())
        if has_types and not (found.summary.parameters.unknown or self._despite_types):
            return found
        wanted = self.ranks_to_replay(replays[0])
        obstacle = next(filter(None, (each.obstacle for each in traces.values())), None)
        if not (obstacle or self._axes):
            return found
        if not (obstacle or wanted):
            obstacle = f"its stages and axes would take more than {MOST_REPLAYS} replays"
        elif not (obstacle or traces.keys() >= set(wanted)):
            obstacle = f"--ranks leaves out some of {', '.join(map(str, sorted(wanted)))}"
        if obstacle or self._axes is None:
            return _with_note(found, f"no types were inferred: {obstacle}")
        try:
            inferred = infer({rank: traces[rank] for rank in wanted}, self._axes)
        except (LookupError, AssertionError, ValueError) as error:
            # A backward that raised and was caught leaves a trace that does not add up.
            return _with_note(found, f"no types were inferred: {error!r} in the trace")
        if not inferred.parameters or (_errors(found) and not inferred.is_sound):
            return found
        self._inferred = inferred
        if has_types:
            return _for_the_unknown(found, inferred)
        return _instead(found, inferred, self._world_size)


def _instead(found: Found, inferred: Inferred, world_size: int) -> Found:
    """What types said of a script that has none rests on what its wrappers were taken to give."""
    others = [x for x in found.diagnostics if x.code not in (*_SUPERSEDED, *_JUDGED_AGAIN)]
    verdict = Verdict(tuple(inferred.parameters), world_size)
    if any(each.code == _UNAWAITED for each in others):  # The trace has its result at once.
        verdict = verdict.explained_by(_UNAWAITED, standing=Standing.VERIFIED)
    gaps = tuple(x for x in found.summary.unverified if x.kind is not UnverifiedKind.OTHER)
    summary = dataclasses.replace(found.summary, parameters=verdict, unverified=gaps)
    return Found([*others, *inferred.diagnostics], summary)


def _for_the_unknown(found: Found, inferred: Inferred) -> Found:
    """Declared types win."""
    settled = {x.name: x for x in inferred.parameters if x.standing is not Standing.UNKNOWN}
    verdict = found.summary.parameters
    parameters = tuple(
        settled.get(x.name, x) if x.standing is Standing.UNKNOWN and not x.code else x
        for x in verdict.parameters
    )
    codes = {each.code for each in parameters if each.standing is Standing.WRONG}
    news = [each for each in inferred.diagnostics if each.code in codes]
    verdict = dataclasses.replace(verdict, parameters=parameters)
    return Found(
        [*found.diagnostics, *news], dataclasses.replace(found.summary, parameters=verdict)
    )


def _with_note(found: Found, note: str) -> Found:
    diagnostics = [
        dataclasses.replace(x, notes=(*x.notes, note)) if x.code == Code.NOTHING_CHECKED.id else x
        for x in found.diagnostics
    ]
    verdict = found.summary.parameters
    parameters = tuple(
        dataclasses.replace(x, doubt=x.doubt._replace(reason=f"{x.doubt.reason}; {note}"))
        if x.doubt
        else x
        for x in verdict.parameters
    )
    verdict = dataclasses.replace(verdict, parameters=parameters)
    return Found(diagnostics, dataclasses.replace(found.summary, parameters=verdict))
