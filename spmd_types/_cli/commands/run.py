"""Run a script on real ranks, checked and audited."""

from __future__ import annotations

import argparse
import dataclasses
import functools
from collections.abc import Sequence
from typing import Final

from ..._core.diagnostics.codes import Code
from ..._core.diagnostics.diagnostic import Diagnostic
from ..._core.diagnostics.locations import Location
from ..._core.diagnostics.verdict import Verdict
from ..._script.merge import all_finished, merge_ranks, without_those_left_waiting
from ..._script.records import Results, ScriptSpec
from .. import real_ranks
from ..finish import add_report_arguments
from ..report_options import Report
from ..scripts import add_script_arguments
from ..usage import UsageError
from . import profile

_COPIES: Final = "copies"
_COUNTS: Final = {
    "--check-steps": "check only the first N steps (default: all, or 1 with --check-every)",
    "--check-every": "come back to check every Nth step",
    "--steps": "stop the script after N steps",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    real_ranks.add_arguments(parser)
    meaning = "the wait for a rank (default: 300)"
    parser.add_argument("--timeout", type=float, metavar="SECONDS", help=meaning)
    for flag, meaning in _COUNTS.items():
        parser.add_argument(flag, type=int, metavar="N", help=meaning)
    either = parser.add_mutually_exclusive_group().add_argument
    either("--record", metavar="FILE", help="infer types, and add them to this profile")
    either("--profile", metavar="FILE", help="apply the types that --record found")
    Report.add_arguments(parser, estimates=False)
    add_report_arguments(parser)
    add_script_arguments(parser)


def main(options: argparse.Namespace) -> int:
    counts = options.check_steps, options.check_every, options.steps
    for flag, count in zip(_COUNTS, counts, strict=True):
        if count is not None and count < 1:
            raise UsageError(f"{flag} must be at least 1")
    spec = dataclasses.replace(
        real_ranks.script_spec(options),
        check_steps=options.check_steps,
        check_every=options.check_every,
        last_step=options.steps,
    )
    audit = real_ranks.audit_settings(options)
    recording, report = profile.Recording(options.record, audit.tolerance), Report(options)
    observers = {**profile.applying(options.profile), **recording.observers, **report.observers}
    from ..._audit.copies import CopyWatcher  # It loads torch, which `--help` does without.

    observers[_COPIES] = functools.partial(CopyWatcher, audit)

    def conclude(ran: ScriptSpec, results: Results) -> int:
        results = without_those_left_waiting(results)
        found = recording.conclude(ran, results)
        verdict, found = _judge(ran, results, audit.tolerance, found)
        if options.record:  # It is run for want of types, so their lack is no news.
            unexplained = (dataclasses.replace(each, doubt=None) for each in verdict.parameters)
            verdict = dataclasses.replace(verdict, parameters=tuple(unexplained))
        status = real_ranks.finish_ranks(
            ran, results, options, report, also_found=found, verdict=verdict
        )
        recording.save(has_passed=not status)
        return status

    spec = dataclasses.replace(spec, observers=observers)
    return real_ranks.launch(spec, audit, options.nproc, conclude)


def _judge(
    spec: ScriptSpec, results: Results, tolerance: float, recorded: Sequence[Diagnostic]
) -> tuple[Verdict, list[Diagnostic]]:
    """The verdict, and the findings that no one rank could make."""
    from ..._audit import parting

    diagnostics, summary = merge_ranks(results, spec.world_size)
    verdict, found = summary.parameters, list(recorded)
    errors = [each for each in (*diagnostics, *recorded) if each.severity == "error"]
    # Ranks that were cut short have stopped at different points.
    if all_finished(results, spec.world_size):
        courses = {r: x.observed[_COPIES] for r, x in results.items() if _COPIES in x.observed}
        parted = parting.find_parted(courses, tolerance)
        has_left = any(each.steps_before is not None for each in courses.values())
        if has_left or any(each.stopped for each in results.values()):
            verdict, parted = parting.sparing_local_steps(verdict, parted, courses, tolerance)
        verdict, news = parting.with_parted(verdict, parted, errors)
        found += parting.findings_for(news, tolerance)
        if not (verdict.trained or errors):
            found.append(_no_update(spec))
    return verdict.despite((*diagnostics, *recorded)), found


def _no_update(spec: ScriptSpec) -> Diagnostic:
    code = Code.UNKNOWN_PARAMETERS
    return Diagnostic(
        code.id,
        code.severity,
        "no parameter was verified, because the script updated none",
        None if spec.is_module else Location(spec.target, 1),
        help="give it arguments with which it trains; if it leaves early for want of a GPU,\n"
        "--device cpu stands in for CUDA",
    )
