"""Find mistakes in source files and notebooks, without running them."""

from __future__ import annotations

import argparse
import os
from dataclasses import dataclass

from ..._core.diagnostics.codes import Code
from ..._core.diagnostics.diagnostic import Diagnostic
from ..._lint.linter import OWN_CODES, lint_file
from ..._output.formats import counted
from ..files import find_sources
from ..finish import add_report_arguments, finish, settings
from ..usage import UsageError


@dataclass(frozen=True)
class LintSummary:
    files: int

    def __str__(self) -> str:
        return f"Read {counted(self.files, 'file')}."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        nargs="*",
        metavar="PATH",
        help="files and folders (default: `paths` in the configuration, or else this folder)",
    )
    add_report_arguments(parser)


def main(options: argparse.Namespace) -> int:
    config = settings(options)
    configured = [os.path.relpath(config.root / path) for path in config.paths]
    paths = options.paths or configured or ["."]
    files = find_sources(paths, config)
    # Files that `exclude` takes out are fine: pre-commit may name no others.
    if not files and all(map(os.path.isdir, paths)):
        raise UsageError(f"there is no Python file or notebook to read in {', '.join(paths)}")
    findings = {file: lint_file(file) for file in files}
    return finish(
        [found for each in findings.values() for found in each],
        LintSummary(len(files)),
        options,
        files=[file for file in files if _was_read(findings[file])],
        could_find=lambda code, lines: code in OWN_CODES,
    )


def _was_read(findings: list[Diagnostic]) -> bool:
    return all(found.code != Code.UNREADABLE_SOURCE.id for found in findings)
