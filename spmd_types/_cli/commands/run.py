"""Run a script on real ranks, checked and audited."""

from __future__ import annotations

import argparse
import functools
import os
import sys
from typing import TYPE_CHECKING

from ..._output.escaping import printable_lines
from ..._profiles.files import load_to_extend
from ..._profiles.profile import join
from ..finish import add_report_arguments, finish, settings
from ..report_options import Report
from ..usage import EXIT_FAILED, UsageError
from . import profile

if TYPE_CHECKING:
    from ..._script.job import Assignment, Results


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--nproc", type=int, metavar="N", help="how many local ranks to start; not under torchrun")
    add("--global", dest="global_", action="store_true", help="check shardings too")
    add("--strict", action="store_true", help="refuse operands that have no type")
    add("--thorough", action="store_true", help="compare the output of every op across ranks")
    add("--tolerance", type=float, metavar="X", help="how far replicas may differ (default: 0)")
    add("--every", type=int, metavar="N", help="compare values in every Nth step (default: 1)")
    add("--timeout", type=float, metavar="SECONDS", help="the wait for a rank (default: 300)")
    either = parser.add_mutually_exclusive_group().add_argument
    either("--record", metavar="FILE", help="infer types, and add them to this profile")
    either("--profile", metavar="FILE", help="apply the types that --record found")
    Report.add_arguments(parser, estimates=False)
    add_report_arguments(parser)
    add("-m", dest="is_module", action="store_true", help="SCRIPT is the name of a module")
    add("script", metavar="SCRIPT", help="the script, as torchrun would take it")
    add("args", nargs=argparse.REMAINDER, metavar="ARGS", help="the script's own arguments")


def main(options: argparse.Namespace) -> int:
    settings(options)
    if not options.is_module and not os.path.isfile(options.script):
        raise UsageError(f"there is no script {options.script}")
    if options.record is not None:
        with profile.as_usage_errors():
            options.recorded = load_to_extend(options.record)
    options.report = Report(options)
    # These load torch, which the other commands and `--help` do without.
    from ..._launch import launcher
    from ..._script import job

    assignment, launched = _assignment(options), job.launched_world_size()
    if launched is not None and options.nproc is None:
        return job.run_as_rank(assignment, lambda found: _report(found, launched, options))
    if launched is not None and "TORCHELASTIC_RUN_ID" in os.environ:
        raise UsageError(f"torchrun has started {launched} ranks already; leave out --nproc")
    if options.nproc is None:
        raise UsageError("give --nproc N, or start this command with torchrun")
    if not 1 <= options.nproc <= launcher.MOST_LOCAL_RANKS:
        raise UsageError(f"--nproc must be from 1 to {launcher.MOST_LOCAL_RANKS}")
    return _report(job.run_locally(assignment, options.nproc), options.nproc, options)


def _assignment(options: argparse.Namespace) -> Assignment:
    from ..._audit import Audit, AuditObserver
    from ..._profiles.record.recorder import Recorder
    from ..._script.job import Assignment
    from ..._script.run import Script

    given = {name: getattr(options, name) for name in ("thorough", "tolerance", "every", "timeout")}
    try:
        audit = Audit(**{name: value for name, value in given.items() if value is not None})
    except ValueError as error:
        raise UsageError("--" + str(error).replace("`", "")) from None
    script = Script(options.script, tuple(options.args), options.is_module)
    recorders = profile.applying(options.profile)
    if options.record is not None:
        recorders = {"trace": functools.partial(Recorder, exact=not audit.tolerance)}
    recorders = {
        "audit": functools.partial(AuditObserver, audit),
        **recorders,
        **options.report.recorders,
    }
    is_text = options.format == "text"
    return Assignment(script, not options.global_, options.strict, is_text, recorders)


def _report(results: Results, world_size: int, options: argparse.Namespace) -> int:
    from ..._profiles.record.conclude import infer
    from ..._script import merge

    failures = merge.merged_failures(results)
    for failure in failures:
        print(printable_lines(failure), end="\n\n", file=sys.stderr, flush=True)
    diagnostics = merge.merged_diagnostics(results, world_size)
    summary = merge.merged_summary(results, world_size)
    is_whole = len(results) == world_size and all(each.run.finished for each in results.values())
    inferred = None
    if options.record is not None and is_whole:
        traces = {rank: (each.recordings or {})["trace"] for rank, each in results.items()}
        inferred = infer(traces, options.tolerance or 0.0)
        diagnostics += inferred.diagnostics
        diagnostics += profile.conflicts(join([options.recorded, inferred.profile]))
    recordings = {rank: each.recordings for rank, each in results.items()}
    options.report.add([options.script, *options.args], world_size, recordings)
    publish = options.report.write
    status = finish(diagnostics, summary, options, failed=bool(failures), publish=publish)
    sys.stdout.flush()
    if inferred is not None and not status:
        profile.save(options.record, inferred.profile)
        for remark in inferred.remarks:
            profile.tell(f"note: {remark}")
    elif options.record is not None:
        profile.tell(f"nothing was added to {options.record}, since the run did not pass")
    # A suppression hides the error that stopped a rank, but not that it stopped.
    return status or (0 if is_whole else EXIT_FAILED)
