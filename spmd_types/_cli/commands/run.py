"""Run a script on real ranks, checked and audited."""

from __future__ import annotations

import argparse
import dataclasses

from ..._script.records import Results, ScriptSpec
from .. import real_ranks
from ..finish import add_report_arguments
from ..report_options import Report
from ..scripts import add_script_arguments
from . import profile


def add_arguments(parser: argparse.ArgumentParser) -> None:
    real_ranks.add_arguments(parser)
    meaning = "the wait for a rank (default: 300)"
    parser.add_argument("--timeout", type=float, metavar="SECONDS", help=meaning)
    either = parser.add_mutually_exclusive_group().add_argument
    either("--record", metavar="FILE", help="infer types, and add them to this profile")
    either("--profile", metavar="FILE", help="apply the types that --record found")
    Report.add_arguments(parser, estimates=False)
    add_report_arguments(parser)
    add_script_arguments(parser)


def main(options: argparse.Namespace) -> int:
    spec = real_ranks.script_spec(options)
    audit = real_ranks.audit_settings(options)
    recording, report = profile.Recording(options.record, audit.tolerance), Report(options)
    observers = {**profile.applying(options.profile), **recording.observers, **report.observers}

    def conclude(ran: ScriptSpec, results: Results) -> int:
        found = recording.conclude(ran, results)
        status = real_ranks.finish_ranks(ran, results, options, report, also_found=found)
        recording.save(has_passed=not status)
        return status

    spec = dataclasses.replace(spec, observers=observers)
    return real_ranks.launch(spec, audit, options.nproc, conclude)
