"""Run a script on real ranks, checked and audited."""

from __future__ import annotations

import argparse
import dataclasses
import functools
from typing import Final

from ..._profiles.files import load_to_extend
from ..._profiles.profile import Profile, join
from ..._script.merge import all_finished
from ..._script.records import Results, ScriptSpec
from .. import real_ranks
from ..finish import add_report_arguments
from ..report_options import Report
from ..scripts import add_script_arguments
from . import profile

_TRACE: Final = "trace"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    real_ranks.add_arguments(parser)
    either = parser.add_mutually_exclusive_group().add_argument
    either("--record", metavar="FILE", help="infer types, and add them to this profile")
    either("--profile", metavar="FILE", help="apply the types that --record found")
    Report.add_arguments(parser, estimates=False)
    add_report_arguments(parser)
    add_script_arguments(parser)


def main(options: argparse.Namespace) -> int:
    spec = real_ranks.script_spec(options)
    with profile.as_usage_errors():
        recorded = None if options.record is None else load_to_extend(options.record)
    report = Report(options)
    audit = real_ranks.audit_settings(options)
    if recorded is None:
        observers = profile.applying(options.profile)
        conclude = functools.partial(real_ranks.finish_ranks, options=options, report=report)
    else:
        from ..._profiles.record.recorder import ProfileRecorder  # It loads torch.

        observers = {_TRACE: functools.partial(ProfileRecorder, exact=not audit.tolerance)}
        conclude = functools.partial(_record, options=options, report=report, recorded=recorded)
    spec = dataclasses.replace(spec, observers={**observers, **report.observers})
    return real_ranks.launch(spec, audit, options.nproc, conclude)


def _record(
    spec: ScriptSpec,
    results: Results,
    options: argparse.Namespace,
    report: Report,
    recorded: Profile,
) -> int:
    from ..._profiles.record.conclude import infer

    inferred, found = None, []
    if all_finished(results, spec.world_size):
        traces = {rank: each.observed[_TRACE] for rank, each in results.items()}
        inferred = infer(traces, options.tolerance or 0.0)
        found = [*inferred.diagnostics, *profile.conflicts(join([recorded, inferred.profile]))]
    status = real_ranks.finish_ranks(spec, results, options, report, also_found=found)
    if inferred is not None and not status:
        profile.save(options.record, inferred.profile)
        for remark in inferred.remarks:
            profile.tell(f"note: {remark}")
    else:
        profile.tell(f"nothing was added to {options.record}, since the run did not pass")
    return status
