"""What the commands that run a script have in common: options, progress and failures."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator

from .._output.escaping import printable, printable_lines
from .._script.cards import CARDS, DEFAULT_CARD


def add_checking_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--global", dest="global_", action="store_true", help="check shardings too")
    add("--strict", action="store_true", help="refuse operands that have no type")


def add_gpu_argument(parser: argparse.ArgumentParser) -> None:
    meaning = f"the card to pretend: {', '.join(CARDS)} (default: {DEFAULT_CARD})"
    parser.add_argument("--gpu", type=str.upper, choices=CARDS, metavar="NAME", help=meaning)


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
