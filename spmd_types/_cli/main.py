"""The command line.

A command is a module with `add_arguments(parser)` and `main(options) -> exit code`, whose
docstring is its help. All are imported to build the parser, so each leaves torch and other heavy
imports to its `main`.
"""

from __future__ import annotations

import argparse
import errno
import importlib
import io
import os
import sys
from collections.abc import Sequence
from typing import Any, Final

from .._launch.systems import NEEDS_FORK, can_fork
from .._output.escaping import printable
from .._output.formats import tool_version
from .usage import EXIT_FAILED, EXIT_INTERRUPTED, UsageError

COMMANDS: Final[tuple[str, ...]] = ("lint", "check", "run", "verify", "profile", "explain")
_RUN_SCRIPTS: Final = ("check", "run", "verify")


class _PrintVersion(argparse.Action):
    """Unlike argparse's own, it looks the version up only when asked."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        print(parser.prog, tool_version())
        parser.exit()


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="spmd-types",
        description="A type checker for distributed PyTorch training.",
        epilog="Exit status: 0 when clean, 1 for findings, 2 for bad usage or a failed script.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action=_PrintVersion, nargs=0, help="show the version")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name in COMMANDS:
        module = importlib.import_module(f"{__package__}.commands.{name}")
        about = (module.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(main=module.main)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    options = build_parser().parse_args(argv)
    try:
        if options.command in _RUN_SCRIPTS and not can_fork():
            raise UsageError(f"it {NEEDS_FORK}")
        status: int = options.main(options)
        sys.stdout.flush()
    except UsageError as error:
        print(f"spmd-types {options.command}: error: {printable(str(error))}", file=sys.stderr)
        return EXIT_FAILED
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            print(f"spmd-types {options.command}: error: {printable(str(error))}", file=sys.stderr)
        elif not isinstance(error, BrokenPipeError):  # The reader left, as `head` does.
            raise
        # Python flushes again at exit, which must not fail.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return EXIT_FAILED
    return status
