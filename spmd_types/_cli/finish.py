"""The end of every command that finds things: settings, suppressions, output, exit code."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Final

from .._core.diagnostics.diagnostic import Diagnostic
from .._core.diagnostics.verdict import Doubt, Verdict
from .._output.formats import FORMATS, Outcome, colourise
from .config import FAIL_ON, Config, load_config
from .files import Patterns
from .suppressions import Judge, Suppressions
from .usage import EXIT_CLEAN, EXIT_FAILED, EXIT_FINDINGS

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

_INCOMPLETE: Final = Doubt("the script did not come to its end", "fix what stopped it")


def add_report_arguments(parser: argparse.ArgumentParser) -> None:
    """The options that `settings` and `finish` read."""
    parser.add_argument("--format", choices=FORMATS, help="the output format (default: text)")
    parser.add_argument(
        "--fail-on", choices=FAIL_ON, help="the least severity that exits with 1 (default: error)"
    )
    parser.add_argument(
        "--config",
        metavar="FILE",
        help="the TOML file with [tool.spmd-types] (default: the nearest pyproject.toml)",
    )


def settings(options: argparse.Namespace) -> Config:
    """The configuration, which also fills in `options.format` and `options.fail_on`.

    Call it before any long work, so that a mistake in the file is refused at once.
    """
    if not hasattr(options, "settings"):
        options.settings = load_config(options.config)
        options.format = options.format or options.settings.format
        options.fail_on = options.fail_on or options.settings.fail_on
    config: Config = options.settings
    return config


def finish(
    diagnostics: Iterable[Diagnostic],
    summary: DataclassInstance,
    options: argparse.Namespace,
    *,
    files: Iterable[str] = (),
    could_find: Judge = lambda code, lines: False,
    failed: bool = False,
    cut_short: bool = False,
    verdict: Verdict | None = None,
    publish: Callable[[Outcome], None] = lambda outcome: None,
) -> int:
    """Write the report to standard output, and return the exit code.

    The fields of `summary` go into JSON, and its `str` into text. A suppression in `files` is
    reported if it is malformed, or if it silenced nothing although `could_find` says that it had
    the chance. `failed` says that the command did not get to its end, and `cut_short` that a
    rank did not, perhaps for a finding. The parameters that `verdict` leaves unknown add one
    warning, and a run that fails verifies none. `publish` is given what was printed.
    """
    is_ignored = _ignored_by(settings(options))
    suppressions = Suppressions()
    found = list(diagnostics)
    if verdict is not None and (warning := verdict.warning()):
        found.append(warning)
    kept = [each for each in found if not (suppressions.silences(each) or is_ignored(each))]
    suppressed = len(found) - len(kept)
    unused = list(suppressions.unused(files, could_find))
    kept += [each for each in unused if not (suppressions.silences(each) or is_ignored(each))]
    has_findings = any(each.severity in ("error", options.fail_on) for each in kept)
    # A suppression hides the error that stopped a rank, but not that it stopped.
    is_incomplete = failed or (cut_short and not has_findings)
    if verdict is not None and is_incomplete:
        verdict = verdict.doubted(_INCOMPLETE)
    outcome = Outcome(tuple(kept), summary, suppressed, failed, verdict)
    report = FORMATS[options.format](outcome)
    print(colourise(report) if options.format == "text" and _wants_colour() else report)
    publish(outcome)
    if is_incomplete:
        return EXIT_FAILED
    return EXIT_FINDINGS if has_findings else EXIT_CLEAN


def _ignored_by(config: Config) -> Callable[[Diagnostic], bool]:
    per_file = [
        (Patterns(config.root, [pattern], "`per-file-ignores`"), codes)
        for pattern, codes in config.per_file_ignores.items()
    ]
    return lambda found: (
        found.code in config.ignore
        or any(
            found.code in codes and found.location and patterns.verdict(found.location.file)
            for patterns, codes in per_file
        )
    )


def _wants_colour() -> bool:
    plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    return sys.stdout.isatty() and not plain
