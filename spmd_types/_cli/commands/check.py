"""Check a torchrun script at full size, with no devices."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Final

from ..._core.diagnostics.codes import CODES, Code, Layer
from ..._core.diagnostics.diagnostic import Diagnostic
from ..._core.diagnostics.findings import Unverified
from ..._core.diagnostics.locations import Location
from ..._dryrun.matching import Verdict, judge
from ..._dryrun.records import Replay, Setup
from ..._launch.failures import format_ranks
from ..._output.escaping import printable, printable_lines
from ..._output.formats import counted
from ..config import Config
from ..finish import add_report_arguments, finish, settings
from ..report_options import Report
from ..usage import EXIT_FAILED, UsageError, suggestion
from .profile import applying

DEFAULT_STEPS: Final = 2
MOST_RANKS: Final = 2**20
MOST_REPLAYS: Final = 1024
_MOST_REGIONS_SHOWN: Final = 20
_FOUND_BY_TYPES: Final = (
    Layer.DECLARATIONS,
    Layer.LOCAL_RULES,
    Layer.GRADIENTS,
    Layer.GLOBAL_RULES,
    Layer.FUNCTIONS,
)
_ONLY_WHEN_STRICT: Final = (Code.MISSING_TYPE, Code.UNDECLARED_FUNCTION, Code.UNDECLARED_HOOK)


@dataclass(frozen=True)
class Checked:
    name: str | None
    setup: Setup
    replays: Sequence[Replay]
    verdict: Verdict


@dataclass(frozen=True)
class RunSummary:
    """Counts of ops are the highest that one rank saw."""

    name: str | None
    world_size: int
    ranks: tuple[int, ...]
    steps: int
    stopped: bool
    ops_checked: int
    ops_unverified: int
    collectives_matched: int

    def __str__(self) -> str:
        steps = f"{'stopped after ' if self.stopped else ''}{counted(self.steps, 'step')}"
        matched = f", {counted(self.collectives_matched, 'collective')} matched"
        return (
            f"{self.name + ': ' if self.name else ''}{format_ranks(self.ranks)} of "
            f"{self.world_size}, {steps}: {self.ops_checked} ops checked, "
            f"{self.ops_unverified} unverified{matched if len(self.ranks) > 1 else ''}"
        )


@dataclass(frozen=True)
class Summary:
    runs: tuple[RunSummary, ...]
    ops_checked: int
    ops_unverified: int
    unverified: tuple[Unverified, ...]

    def __str__(self) -> str:
        regions = [f"  {region}" for region in self.unverified[:_MOST_REGIONS_SHOWN]]
        if (more := len(self.unverified) - len(regions)) > 0:
            regions.append(f"  and {more} more, which --format json lists")
        return "\n".join([*map(str, self.runs), *(["Unverified:"] * bool(regions)), *regions])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--world-size", type=int, metavar="N", help="how many ranks the job has")
    add("--global", dest="global_", action="store_true", help="check shardings too")
    add("--strict", action="store_true", help="refuse operands that have no type")
    add("--real", action="store_true", help="compute values, on the CPU")
    add("--steps", type=int, metavar="N", help="stop after N optimizer steps (default: 2)")
    add("--ranks", metavar="LIST", help="the ranks to replay, such as 0,8-11, or `all`")
    add("--profile", metavar="FILE", help="apply the types that `run --record` found")
    add("--name", action="append", help="run only this configuration; may be repeated")
    Report.add_arguments(parser, estimates=True)
    add_report_arguments(parser)
    add("-m", dest="is_module", action="store_true", help="SCRIPT is the name of a module")
    add("script", nargs="?", metavar="SCRIPT", help="(default: every configuration)")
    add("args", nargs=argparse.REMAINDER, metavar="ARGS", help="the script's own arguments")


def main(options: argparse.Namespace) -> int:
    setups = _setups(options, settings(options))
    report = Report(options)
    runs = [_check(name, setup, report) for name, setup in setups.items()]
    replays = [replay for run in runs for replay in run.replays]
    status = finish(
        _diagnostics(runs),
        _summary(runs),
        options,
        files=sorted({file for replay in replays for file in replay.lines}),
        could_find=lambda code, lines: any(_could_find(run, code, lines) for run in runs),
        failed=any(replay.failure for replay in replays),
        publish=report.write,
    )
    # A suppression hides the error that stopped a rank, but not that it stopped.
    return status or (0 if all(replay.finished for replay in replays) else EXIT_FAILED)


def _setups(options: argparse.Namespace, config: Config) -> dict[str | None, Setup]:
    if options.script is None:
        setups = _configured(options, config)
    elif options.name:
        raise UsageError("--name chooses a configuration, which has its own script")
    elif options.world_size is None:
        raise UsageError("give the number of ranks with --world-size N, before the script")
    else:
        script = options.script, tuple(options.args), options.is_module
        setups = {None: Setup(*script, options.world_size, os.getcwd(), DEFAULT_STEPS)}
    return {name: _with_options(setup, options) for name, setup in setups.items()}


def _configured(options: argparse.Namespace, config: Config) -> dict[str | None, Setup]:
    if options.is_module or not config.check:
        raise UsageError("name a script, or add [[tool.spmd-types.check]] to pyproject.toml")
    names = [each.name for each in config.check]
    for name in options.name or ():
        if name not in names:
            hint = suggestion(name, names) or f"; there are {', '.join(names)}"
            raise UsageError(f"no configuration is named `{name}`{hint}")
    return {
        each.name: Setup(
            each.script or each.module or "",
            each.args,
            each.module is not None,
            each.world_size,
            str(config.root),
            each.steps or DEFAULT_STEPS,
            local=not each.global_,
            strict=each.strict,
            real=each.real,
            ranks=each.ranks,
            recorders=applying(each.profile and str(config.root / each.profile)),
        )
        for each in config.check
        if each.name in (options.name or names)
    }


def _with_options(setup: Setup, options: argparse.Namespace) -> Setup:
    size = setup.world_size if options.world_size is None else options.world_size
    if not 1 <= size <= MOST_RANKS:
        raise UsageError(f"--world-size must be from 1 to {MOST_RANKS}")
    if options.steps is not None and options.steps < 1:
        raise UsageError("--steps must be at least 1")
    path = os.path.normpath(os.path.join(setup.directory, setup.target))
    if not (setup.is_module or os.path.isfile(path)):
        raise UsageError(f"there is no script {os.path.relpath(path)}")
    ranks = setup.ranks if options.ranks is None else _parse_ranks(options.ranks, size)
    if ranks and max(ranks) >= size:
        raise UsageError(f"there is no rank {max(ranks)} in a world of {size}")
    return dataclasses.replace(
        setup,
        target=setup.target if setup.is_module else path,
        world_size=size,
        steps=options.steps or setup.steps,
        local=setup.local and not options.global_,
        strict=setup.strict or options.strict,
        real=setup.real or options.real,
        ranks=ranks,
        recorders={**setup.recorders, **applying(options.profile)},
    )


def _parse_ranks(text: str, world_size: int) -> tuple[int, ...]:
    ranks: set[int] = set()
    for part in (f"0-{world_size - 1}" if text == "all" else text).split(","):
        ends = part.strip().split("-")
        is_range = len(ends) <= 2 and all(end.isdecimal() and len(end) < 10 for end in ends)
        if not is_range or int(ends[0]) > int(ends[-1]):
            raise UsageError(f"--ranks takes a list such as 0,8-11, or `all`, not `{text}`")
        ranks.update(range(int(ends[0]), int(ends[-1]) + 1)[: MOST_REPLAYS + 1])
        if len(ranks) > MOST_REPLAYS:
            raise UsageError(f"--ranks: at most {MOST_REPLAYS} ranks can be replayed")
    return tuple(sorted(ranks))


def _check(name: str | None, setup: Setup, report: Report) -> Checked:
    from ..._dryrun.job import replay_ranks  # Too slow to import for `--help`.

    title = f"{name}: " if name else ""
    setup = dataclasses.replace(setup, recorders={**setup.recorders, **report.recorders})
    with _status_line() as show:
        replays = replay_ranks(setup, lambda rank, doing: show(f"{title}rank {rank}, {doing}"))
    for replay in replays:
        if replay.failure:
            lines = [f"{title}the script failed on rank {replay.rank}:", replay.failure]
            lines += _advice(setup, replay)
            print(printable_lines("\n".join(lines)), end="\n\n", file=sys.stderr, flush=True)
    recordings = {replay.rank: replay.recordings for replay in replays}
    is_uniform = len(replays) == 1 and replays[0].finished and not replays[0].depends_on_rank
    report.add([setup.target, *setup.args], setup.world_size, recordings, name, is_uniform)
    return Checked(name, setup, replays, judge(setup, replays))


def _advice(setup: Setup, replay: Replay) -> list[str]:
    if replay.missed:
        return [f"note: it lacked what {format_ranks(set(replay.missed))} would have sent"]
    if not setup.real and any("placeholder" in each.reason for each in replay.summary.unverified):
        return ["note: it had read tensors that have no values here; --real computes them"]
    return []


@contextlib.contextmanager
def _status_line() -> Iterator[Callable[[str], None]]:
    """A line of progress on a terminal. The cursor stays at its start, for the script's output."""
    is_shown = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"

    def show(text: str) -> None:
        if is_shown:
            width = os.get_terminal_size(sys.stderr.fileno()).columns or 80
            print(f"\r\x1b[K{printable(text)[: width - 1]}", end="\r", file=sys.stderr, flush=True)

    try:
        yield show
    finally:
        show("")


def _diagnostics(runs: Sequence[Checked]) -> Iterator[Diagnostic]:
    found: dict[object, tuple[Diagnostic, list[str]]] = {}
    for run in runs:
        for each in run.verdict.diagnostics:
            names = found.setdefault((each.code, each.axis, each.location), (each, []))[1]
            if run.name is not None and f"`{run.name}`" not in names:
                names.append(f"`{run.name}`")
    for each, names in found.values():
        where = [f"in the configuration {', '.join(names)}"] if names else []
        yield dataclasses.replace(each, notes=(*each.notes, *where))


def _summary(runs: Sequence[Checked]) -> Summary:
    lines = tuple(
        RunSummary(
            run.name,
            run.setup.world_size,
            tuple(replay.rank for replay in run.replays),
            max(replay.steps for replay in run.replays),
            any(replay.stopped for replay in run.replays),
            max(replay.summary.ops_checked for replay in run.replays),
            max(replay.summary.ops_unverified for replay in run.replays),
            run.verdict.collectives_matched,
        )
        for run in runs
    )
    regions = {(each.reason, each.location): each for r in runs for each in r.verdict.unverified}
    return Summary(
        lines,
        sum(line.ops_checked for line in lines),
        sum(line.ops_unverified for line in lines),
        tuple(regions.values()),
    )


def _could_find(run: Checked, code: str, lines: Sequence[Location]) -> bool:
    """Other layers need the source, real ranks, or ranks that may not have been replayed."""
    layer = CODES[code].layer
    if layer not in _FOUND_BY_TYPES or (layer is Layer.GLOBAL_RULES and run.setup.local):
        return False
    if code in (each.id for each in _ONLY_WHEN_STRICT) and not run.setup.strict:
        return False
    ran = [replay.lines for replay in run.replays if replay.finished]
    return any(line.line in each.get(line.file, ()) for line in lines for each in ran)
