"""What the commands that run a script have in common: options, progress and failures."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Final, TypeVar

from .._output.escaping import printable, printable_lines
from .._script.cards import CARDS, DEFAULT_CARD
from .._script.records import RankResult, ScriptSpec
from .usage import EXIT_INTERRUPTED, UsageError

NPROC_SPELLINGS: Final = ("--nproc-per-node", "--nproc_per_node")
"""As torchrun has them."""
_MOST_PATHS_SHOWN: Final = 5
_Spec = TypeVar("_Spec", bound=ScriptSpec)


def add_checking_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--global", dest="global_", action="store_true", help="check shardings too")
    add("--strict", action="store_true", help="refuse operands that have no type")


def add_gpu_argument(parser: argparse.ArgumentParser) -> None:
    meaning = f"the card to pretend: {', '.join(CARDS)} (default: {DEFAULT_CARD})"
    parser.add_argument("--gpu", type=str.upper, choices=CARDS, metavar="NAME", help=meaning)


def add_trial_arguments(parser: argparse.ArgumentParser) -> None:
    """For a command that only tries the script out."""
    add = parser.add_argument
    add("--timeout", type=float, metavar="SECONDS", help="end the script after so long, and report")
    add("--allow-writes", action="store_true", help="let the script change real files")


def as_trial(spec: _Spec, options: argparse.Namespace) -> _Spec:
    if options.timeout is not None and not options.timeout > 0:
        raise UsageError("--timeout must be a positive number of seconds")
    return dataclasses.replace(
        spec, timeout=options.timeout or math.inf, holds_back_writes=not options.allow_writes
    )


def held_back_by(results: Iterable[RankResult]) -> tuple[str, ...]:
    """Paths within the working directory are relative to it."""
    here = os.path.join(os.getcwd(), "")
    paths = {path.removeprefix(here) for each in results for path in each.held_back}
    return tuple(sorted(paths, key=lambda path: (os.path.isabs(path), path)))


def held_back_lines(paths: Sequence[str]) -> list[str]:
    more = len(paths) - _MOST_PATHS_SHOWN
    shown = ", ".join(map(printable, paths[:_MOST_PATHS_SHOWN])) + f" and {more} more" * (more > 0)
    return [f"Changes to {shown} were held back; --allow-writes lets them through."] * bool(paths)


def unless_interrupted(status: int, results: Iterable[RankResult]) -> int:
    return EXIT_INTERRUPTED if any(each.was_interrupted for each in results) else status


def add_script_arguments(parser: argparse.ArgumentParser, *, default: str | None = None) -> None:
    """Call it last. SCRIPT may be left out if `default` says what is run then."""
    add = parser.add_argument
    add("-m", dest="is_module", action="store_true", help="SCRIPT is the name of a module")
    if default is None:
        add("script", metavar="SCRIPT", help="the script, as torchrun would take it")
    else:
        add("script", nargs="?", metavar="SCRIPT", help=f"(default: {default})")
    add("args", nargs=argparse.REMAINDER, metavar="ARGS", help="the script's own arguments")


@contextlib.contextmanager
def status_line(title: str = "") -> Iterator[Callable[[int | None, str], None]]:
    """A line of progress on a terminal. The cursor stays at its start, for the script's output."""
    is_terminal = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    is_written = False

    def write(text: str) -> None:
        nonlocal is_written
        if is_terminal:
            is_written = True
            width = os.get_terminal_size(sys.stderr.fileno()).columns or 80
            print(f"\r\x1b[K{printable(text)[: width - 1]}", end="\r", file=sys.stderr, flush=True)

    try:
        yield lambda rank, doing: write(
            title + (doing if rank is None else f"rank {rank}, {doing}")
        )
    finally:
        if is_written:
            write("")


def print_failures(failures: Iterable[str]) -> None:
    for failure in failures:
        print(printable_lines(failure), end="\n\n", file=sys.stderr, flush=True)
