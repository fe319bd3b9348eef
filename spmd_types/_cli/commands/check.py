"""Check a torchrun script at full size, with no devices."""

from __future__ import annotations

import argparse
import dataclasses
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Final

from ..._core.diagnostics.codes import CODES, Code, Layer
from ..._core.diagnostics.diagnostic import Diagnostic
from ..._core.diagnostics.findings import Unverified, UnverifiedKind, op_counts
from ..._core.diagnostics.locations import Location
from ..._core.diagnostics.verdict import TURN_GRAPHS_OFF, Doubt
from ..._core.diagnostics.verdict import Verdict as Parameters
from ..._dryrun.matching import Verdict, judge
from ..._dryrun.records import DryRunSpec, Replay
from ..._infer.trace import fewer_collections
from ..._launch.failures import format_ranks
from ..._output.formats import counted
from ..._script.merge import Found, failures, merge
from ..config import Config
from ..finish import add_report_arguments, finish, settings
from ..report_options import Report
from ..scripts import (
    NPROC_SPELLINGS,
    add_checking_arguments,
    add_gpu_argument,
    add_script_arguments,
    add_trial_arguments,
    as_trial,
    held_back_by,
    held_back_lines,
    print_failures,
    status_line,
    unless_interrupted,
)
from ..usage import UsageError, suggestion
from .profile import Recording, applying, is_proven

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
    spec: DryRunSpec
    replays: Sequence[Replay]
    verdict: Verdict
    inferred: bool


@dataclass(frozen=True)
class DryRunSummary:
    """Counts of ops are the highest that one rank saw."""

    name: str | None
    world_size: int
    ranks: tuple[int, ...]
    steps: int
    stopped: bool
    ops_checked: int
    ops_unverified: int
    collectives_matched: int
    inferred: bool

    def __str__(self) -> str:
        steps = f"{'stopped after ' if self.stopped else ''}{counted(self.steps, 'step')}"
        matched = f", {counted(self.collectives_matched, 'collective')} matched"
        ops = op_counts(self.ops_checked, self.ops_unverified)
        return (
            f"{self.name + ': ' if self.name else ''}{format_ranks(self.ranks)} of "
            f"{self.world_size}, {steps}: {'types inferred' if self.inferred else ops}"
            f"{matched if len(self.ranks) > 1 else ''}"
        )


@dataclass(frozen=True)
class CheckSummary:
    runs: tuple[DryRunSummary, ...]
    ops_checked: int
    ops_unverified: int
    unverified: tuple[Unverified, ...]
    held_back: tuple[str, ...]

    def __str__(self) -> str:
        regions = [f"  {region}" for region in self.unverified[:_MOST_REGIONS_SHOWN]]
        if (more := len(self.unverified) - len(regions)) > 0:
            regions.append(f"  and {more} more, which --format json lists")
        lines = [*map(str, self.runs), *(["Unverified:"] * bool(regions)), *regions]
        return "\n".join([*lines, *held_back_lines(self.held_back)])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--world-size", *NPROC_SPELLINGS, type=int, metavar="N", help="how many ranks the job has")
    add_gpu_argument(parser)
    add_checking_arguments(parser)
    add("--real", action="store_true", help="compute values, on the CPU")
    add("--steps", type=int, metavar="N", help="stop after N optimizer steps (default: 2)")
    add("--ranks", metavar="LIST", help="the ranks to replay, such as 0,8-11, or `all`")
    add("--profile", metavar="FILE", help="apply the types that `--record` found")
    add("--no-infer", action="store_true", help="go by declared types alone")
    add(
        "--record",
        metavar="FILE",
        help="if it passes, add the inferred types to this profile",
    )
    add("--name", action="append", help="run only this configuration; may be repeated")
    add_trial_arguments(parser)
    Report.add_arguments(parser, estimates=True)
    add_report_arguments(parser)
    add_script_arguments(parser, default="every configuration")


def main(options: argparse.Namespace) -> int:
    specs = _specs(options, settings(options))
    report, recording = Report(options), _recording(options, specs)
    runs: list[Checked] = []
    for name, spec in specs.items():
        with fewer_collections(0):  # This process only gathers what the ranks send.
            runs.append(_check(name, spec, report, recording, infers=not options.no_infer))
        if any(replay.was_interrupted for replay in runs[-1].replays):
            break
    replays = [replay for run in runs for replay in run.replays]
    diagnostics, summary = _merge_runs(runs)
    parameters = _parameters_of(runs)
    status = finish(
        diagnostics,
        CheckSummary(
            tuple(map(_summary_of, runs)),
            summary.ops_checked,
            summary.ops_unverified,
            summary.unverified,
            held_back_by(replays),
        ),
        options,
        files=sorted({file for replay in replays for file in replay.lines}),
        could_find=lambda code, lines: any(_could_find(run, code, lines) for run in runs),
        failed=any(replay.failure for replay in replays),
        cut_short=not all(replay.finished for replay in replays),
        verdict=parameters,
        publish=report.write,
    )
    recording.save(has_passed=not status and is_proven(parameters, diagnostics))
    return unless_interrupted(status, replays)


def _recording(options: argparse.Namespace, specs: Mapping[str | None, DryRunSpec]) -> Recording:
    if options.record is None:
        return Recording(None)
    from ..._infer.job import recorder

    spec, *others = specs.values()
    if others:
        raise UsageError("--record takes one configuration: choose it with --name")
    if options.no_infer or not _can_infer(spec):
        raise UsageError(
            "--record writes what is inferred, and nothing is with --no-infer, --strict, "
            "a profile or a single rank"
        )
    return Recording(options.record, recorder=recorder)


def _can_infer(spec: DryRunSpec) -> bool:
    has_profile = bool(spec.observers)
    return spec.world_size > 1 and not (spec.strict or has_profile)


def _specs(options: argparse.Namespace, config: Config) -> dict[str | None, DryRunSpec]:
    if options.script is None:
        specs = _configured(options, config)
    elif options.name:
        raise UsageError("--name chooses a configuration, which has its own script")
    elif options.world_size is None:
        raise UsageError("give the number of ranks with --world-size N, before the script")
    else:
        script = options.script, tuple(options.args), options.is_module
        spec = DryRunSpec(*script, options.world_size, steps=DEFAULT_STEPS, directory=os.getcwd())
        specs = {None: spec}
    return {name: _with_options(spec, options) for name, spec in specs.items()}


def _configured(options: argparse.Namespace, config: Config) -> dict[str | None, DryRunSpec]:
    if options.is_module or not config.check:
        raise UsageError("name a script, or add [[tool.spmd-types.check]] to pyproject.toml")
    names = [each.name for each in config.check]
    for name in options.name or ():
        if name not in names:
            hint = suggestion(name, names) or f"; there are {', '.join(names)}"
            raise UsageError(f"no configuration is named `{name}`{hint}")
    return {
        each.name: DryRunSpec(
            each.script or each.module or "",
            each.args,
            each.module is not None,
            each.world_size,
            directory=str(config.root),
            steps=each.steps or DEFAULT_STEPS,
            local=not each.global_,
            strict=each.strict,
            real=each.real,
            ranks=each.ranks,
            observers=applying(each.profile and str(config.root / each.profile)),
        )
        for each in config.check
        if each.name in (options.name or names)
    }


def _with_options(spec: DryRunSpec, options: argparse.Namespace) -> DryRunSpec:
    size = spec.world_size if options.world_size is None else options.world_size
    if not 1 <= size <= MOST_RANKS:
        raise UsageError(f"--world-size must be from 1 to {MOST_RANKS}")
    if options.steps is not None and options.steps < 1:
        raise UsageError("--steps must be at least 1")
    path = os.path.normpath(os.path.join(spec.directory, spec.target))
    if not (spec.is_module or os.path.isfile(path)):
        raise UsageError(f"there is no script {os.path.relpath(path)}")
    ranks = spec.ranks if options.ranks is None else _parse_ranks(options.ranks, size)
    if ranks and max(ranks) >= size:
        raise UsageError(f"there is no rank {max(ranks)} in a world of {size}")
    return dataclasses.replace(
        as_trial(spec, options),
        target=spec.target if spec.is_module else path,
        world_size=size,
        steps=options.steps or spec.steps,
        local=spec.local and not options.global_,
        strict=spec.strict or options.strict,
        real=spec.real or options.real,
        ranks=ranks,
        gpu=options.gpu or spec.gpu,
        observers={**spec.observers, **applying(options.profile)},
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


def _check(
    name: str | None, spec: DryRunSpec, report: Report, recording: Recording, *, infers: bool
) -> Checked:
    from ..._dryrun.job import replay_ranks  # Too slow to import for `--help`.
    from ..._infer.job import Inference, needs_tracing, tracing

    title, records = f"{name}: " if name else "", bool(recording.observers)
    inference, infers = (
        Inference(spec.world_size, despite_types=records),
        infers and _can_infer(spec),
    )
    for despite_types in (True,) if records else (False, True):
        traced = tracing(despite_types=despite_types) if infers else {}
        observers = {**spec.observers, **report.observers, **traced, **recording.observers}
        spec = dataclasses.replace(spec, observers=observers)
        with status_line(title) as show:
            replays = replay_ranks(spec, show, inference.ranks_to_replay)
        verdict = judge(spec, replays)
        if not needs_tracing(verdict.found, replays):
            break
    for replay in replays:
        advice = _advice(spec, replay)
        print_failures(
            "\n".join([title + each, *advice]) for each in failures({replay.rank: replay})
        )
    is_uniform = len(replays) == 1 and replays[0].finished and not replays[0].depends_on_rank
    report.add(spec, {replay.rank: replay for replay in replays}, name, is_uniform)
    found = _up_to_a_graph(inference.added_to(verdict.found, replays), replays)
    if records and inference.was_used:
        traces = inference.samples(recording.traces_in({each.rank: each for each in replays}))
        found = Found([*found.diagnostics, *recording.conclude_from(traces)], found.summary)
    return Checked(
        name, spec, replays, dataclasses.replace(verdict, found=found), inference.was_used
    )


def _up_to_a_graph(found: Found, replays: Sequence[Replay]) -> Found:
    """Inference has judged only the steps before it."""
    regions = (each for replay in replays for each in replay.summary.unverified)
    stop = next((each for each in regions if each.kind is UnverifiedKind.GRAPH), None)
    if stop is None:
        return found
    parameters = found.summary.parameters.doubted(
        Doubt(stop.reason, TURN_GRAPHS_OFF, stop.location)
    )
    return Found(found.diagnostics, dataclasses.replace(found.summary, parameters=parameters))


def _advice(spec: DryRunSpec, replay: Replay) -> list[str]:
    if replay.missed:
        return [f"note: it lacked what {format_ranks(set(replay.missed))} would have sent"]
    kinds = {region.kind for region in replay.summary.unverified}
    if not spec.real and UnverifiedKind.PLACEHOLDER in kinds:
        return ["note: it had read tensors that have no values here; --real computes them"]
    return []


def _merge_runs(runs: Sequence[Checked]) -> Found:
    def note(each: Diagnostic, indices: list[int]) -> str | None:
        names = [f"`{runs[at].name}`" for at in indices if runs[at].name is not None]
        return f"in the configuration {', '.join(names)}" if names else None

    found_by = {at: run.verdict.found for at, run in enumerate(runs)}
    return merge(found_by, note, total=sum, pick=lambda regions: regions[-1])


def _parameters_of(runs: Sequence[Checked]) -> Parameters:
    """Each configuration trains parameters of its own."""
    if len(runs) == 1:
        return runs[0].verdict.found.summary.parameters
    return Parameters(
        tuple(
            dataclasses.replace(each, name=f"{run.name}: {each.name}")
            for run in runs
            for each in run.verdict.found.summary.parameters.parameters
        )
    )


def _summary_of(run: Checked) -> DryRunSummary:
    return DryRunSummary(
        run.name,
        run.spec.world_size,
        tuple(replay.rank for replay in run.replays),
        max(replay.steps for replay in run.replays),
        any(replay.stopped for replay in run.replays),
        run.verdict.found.summary.ops_checked,
        run.verdict.found.summary.ops_unverified,
        run.verdict.collectives_matched,
        run.inferred,
    )


def _could_find(run: Checked, code: str, lines: Sequence[Location]) -> bool:
    """Other layers need the source, real ranks, or ranks that may not have been replayed."""
    layer = CODES[code].layer
    if layer not in _FOUND_BY_TYPES or (layer is Layer.GLOBAL_RULES and run.spec.local):
        return False
    if code in (each.id for each in _ONLY_WHEN_STRICT) and not run.spec.strict:
        return False
    ran = [replay.lines for replay in run.replays if replay.finished]
    return any(line.line in each.get(line.file, ()) for line in lines for each in ran)
