"""`--report` and `--hardware`, for the commands that run a script."""

from __future__ import annotations

import argparse
import os
import shlex
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Final

from .._output.escaping import printable
from .._output.formats import Outcome
from .._script.records import Results, ScriptSpec
from .usage import UsageError

if TYPE_CHECKING:
    from .._report.hardware import Hardware

_RECORDING: Final = "report"


class Report:
    """It loads nothing and does nothing, unless `--report` was given."""

    @staticmethod
    def add_arguments(parser: argparse.ArgumentParser, *, estimates: bool) -> None:
        add = parser.add_argument
        add("--report", metavar="DIR", help="write a page, a trace and a memory snapshot there")
        if estimates:
            meaning = "a figure for the report's estimates, such as tflops=400; may be repeated"
            add("--hardware", metavar="NAME=X", action="append", help=meaning)

    def __init__(self, options: argparse.Namespace) -> None:
        self.observers: dict[str, Callable[[], Any]] = {}
        self._jobs: list[Any] = []
        figures = getattr(options, "hardware", None) or []
        if options.report is None:
            if figures:
                raise UsageError("--hardware is for a report; add --report DIR")
            return
        from .._report.recording import new_recorder
        from .._report.writing import ReportError, prepare_folder

        self._hardware = _hardware(figures) if hasattr(options, "hardware") else None
        try:
            self._folder = prepare_folder(options.report)
        except ReportError as error:
            raise UsageError(str(error)) from None
        self.observers[_RECORDING] = new_recorder

    def add(
        self, spec: ScriptSpec, results: Results, name: str | None = None, is_uniform: bool = False
    ) -> None:
        """Take one run of a script. A rank that died early has no recording."""
        if self.observers:
            from .._report.views import Job

            kept = {
                rank: r.observed[_RECORDING]
                for rank, r in results.items()
                if _RECORDING in r.observed
            }
            title = shlex.join([os.path.basename(spec.target), *spec.args])
            self._jobs.append(Job(title, spec.world_size, kept, self._hardware, name, is_uniform))

    def write(self, outcome: Outcome) -> None:
        if self.observers:
            from .._report.writing import PAGE, ReportError, write_report

            sys.stdout.flush()
            try:
                write_report(self._folder, outcome, self._jobs)
            except ReportError as error:
                raise UsageError(str(error)) from None
            print(printable(f"The report is in {self._folder / PAGE}"), file=sys.stderr)


def _hardware(figures: Sequence[str]) -> Hardware:
    from .._report.hardware import Hardware

    pairs = [figure.partition("=") for given in figures for figure in given.split(",")]
    try:
        return Hardware.of({name.strip().replace("-", "_"): value for name, _, value in pairs})
    except ValueError as error:
        raise UsageError(f"--hardware: {error}") from None
