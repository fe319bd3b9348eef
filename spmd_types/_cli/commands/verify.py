"""Compare what a script's optimizers receive with the true gradient, on real ranks."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import math
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Final, NamedTuple

from ..._core.diagnostics.codes import Code
from ..._core.diagnostics.diagnostic import Diagnostic
from ..._output.formats import counted
from ..._script.merge import all_finished, failures, was_called_off, without_those_left_waiting
from ..._script.records import Results, ScriptSpec
from .. import real_ranks
from ..finish import add_report_arguments
from ..real_ranks import AuditedSummary
from ..report_options import Report
from ..scripts import (
    add_script_arguments,
    add_trial_arguments,
    as_trial,
    held_back_by,
    held_back_lines,
    status_line,
)
from ..usage import UsageError
from . import profile

if TYPE_CHECKING:
    from ..._audit import Audit
    from ..._verify.judging.conclusion import Conclusion
    from ..._verify.judging.reference import Examined
    from ..._verify.recording.observer import Taping

DEFAULT_STEPS: Final = 5
_TAPE: Final = "tape"


@dataclasses.dataclass(frozen=True)
class VerifiedSummary(AuditedSummary):
    updates: int
    multiple: str | None
    widened: tuple[str, ...]
    precision: float | None
    matches_reference: bool
    held_back: tuple[str, ...]

    def __str__(self) -> str:
        lines = [
            f"{counted(self.ranks, 'rank')}, {counted(self.updates, 'update')}: "
            f"{counted(self.collectives_matched, 'collective')} matched"
        ]
        if self.widened:
            lines.append(
                f"What the script asks for in {' and '.join(self.widened)} ran in float32."
            )
        if self.precision:
            lines.append(
                f"Some gradients are off by up to {self.precision:.1%}, which rounding explains."
            )
        if self.multiple:
            lines.append(f"The updates receive {self.multiple}.")
        if self.matches_reference:
            lines.append("One rank computes the same gradients.")
        return "\n".join([*lines, *held_back_lines(self.held_back)])


class _Run(NamedTuple):
    spec: ScriptSpec
    results: Results
    examined: Examined


def add_arguments(parser: argparse.ArgumentParser) -> None:
    real_ranks.add_arguments(parser, default_device="cpu")
    add = parser.add_argument
    add("--steps", type=int, metavar="K", help=f"judge K steps (default: {DEFAULT_STEPS})")
    add("--reference", action="store_true", help="also compare with the script on one rank")
    add("--reference-args", metavar="ARGS", help="the script's arguments on that one rank")
    add("--no-widen", action="store_true", help="leave 16-bit types as they are")
    add("--tape-limit", type=float, metavar="GIB", help="of each rank's tape (default: 16)")
    add("--record", metavar="FILE", help="if the run passes, add its types to this profile")
    add_trial_arguments(parser)
    Report.add_arguments(parser, estimates=False)
    add_report_arguments(parser)
    add_script_arguments(parser)


def main(options: argparse.Namespace) -> int:
    spec = as_trial(real_ranks.script_spec(options), options)
    reference_args = _reference_args(options)
    if options.nproc is None:
        raise UsageError("give the number of ranks with --nproc N, before the script")
    if options.steps is not None and options.steps < 1:
        raise UsageError("--steps must be at least 1")
    if options.tape_limit is not None and not 0 < options.tape_limit < math.inf:
        raise UsageError("--tape-limit must be a positive number of GiB")
    report, audit = Report(options), real_ranks.audit_settings(options)
    if options.timeout is not None:  # So that a missing rank is named before the time is up.
        audit = dataclasses.replace(audit, timeout=options.timeout / 2)
    recording = profile.Recording(options.record, audit.tolerance)

    # These load torch, which the other commands and `--help` do without.
    from ..._verify import examination
    from ..._verify.recording.observer import Taping

    with examination.tape_folder() as folder:
        spec = dataclasses.replace(spec, own_folders=(folder,))
        taping = Taping(
            Path(folder, "job"),
            int((options.tape_limit or examination.DEFAULT_TAPE_GIB) * (1 << 30)),
            options.steps or DEFAULT_STEPS,
            widens=not options.no_widen,
            keeps_modules=reference_args is not None,
        )
        observed = dataclasses.replace(spec, observers={**recording.observers, **report.observers})
        run = _run(observed, audit, options.nproc, taping)
        conclusion = run.examined.conclusion
        is_whole = all_finished(run.results, options.nproc)
        is_passing = is_whole and conclusion.updates and not examination.has_errors(conclusion)
        if reference_args is not None and is_passing:
            alone = dataclasses.replace(spec, args=reference_args, keeps_stdout=False)
            taping = dataclasses.replace(taping, folder=Path(folder, "one"))
            conclusion = _compared(run.examined, alone, audit, taping)
        found = [*conclusion.diagnostics, *examination.nothing_checked(conclusion) * is_whole]
        found += recording.conclude(run.spec, run.results)

    def is_news(each: Diagnostic) -> bool:
        wants_types = options.strict or options.global_
        return wants_types or examination.is_news(each, run.examined, conclusion)

    of_ranks = [x for each in run.results.values() for x in each.diagnostics]
    # The steps before the ranks fell out say little of the rest, and one race little of the next.
    verdict = conclusion.verdict.despite(
        x for x in of_ranks if not is_whole or x.code == Code.READ_BEFORE_WAIT.id
    )
    status = real_ranks.finish_ranks(
        run.spec,
        run.results,
        options,
        report,
        also_found=found,
        extend_summary=functools.partial(_summary, run, conclusion),
        verdict=verdict,
        keep=is_news,
    )
    is_proven = profile.is_proven(conclusion.verdict, conclusion.diagnostics)
    recording.save(has_passed=not status and is_proven)
    return status


def _reference_args(options: argparse.Namespace) -> tuple[str, ...] | None:
    """None if there is to be no reference."""
    if options.reference_args is None:
        return tuple(options.args) if options.reference else None
    try:
        return tuple(shlex.split(options.reference_args))
    except ValueError as error:
        raise UsageError(f"--reference-args: {str(error).lower()}") from None


def _run(spec: ScriptSpec, audit: Audit, nproc: int, taping: Taping) -> _Run:
    from ..._verify.examination import examine
    from ..._verify.recording.observer import Taper
    from ..._verify.tape import was_widened

    taping.folder.mkdir()
    observers: dict[str, Callable[[], object]]
    observers = {**spec.observers, _TAPE: functools.partial(Taper, taping)}
    ran, results = real_ranks.run_here(dataclasses.replace(spec, observers=observers), audit, nproc)
    results = without_those_left_waiting(results)
    has_failed = failures(results) and not was_called_off(results.values())
    if has_failed and was_widened(taping.folder, nproc):
        profile.tell("the script failed with 16-bit types widened, so it is run again as written")
        folder = taping.folder / "as written"
        return _run(spec, audit, nproc, dataclasses.replace(taping, folder=folder, widens=False))
    with status_line() as show:
        return _Run(ran, results, examine(taping.folder, nproc, functools.partial(show, None)))


def _compared(parallel: Examined, spec: ScriptSpec, audit: Audit, taping: Taping) -> Conclusion:
    from ..._verify import examination
    from ..._verify.judging.reference import initial_weights

    taping = dataclasses.replace(taping, initial_weights=initial_weights(parallel.job))
    alone = _run(spec, audit, 1, taping)
    if was_called_off(alone.results.values()):
        reason = "that run was interrupted, or ran out of time"
        return examination.not_compared(parallel.conclusion, reason, "give it longer")
    if failed := failures(alone.results):
        return examination.not_compared(
            parallel.conclusion,
            f"the script fails there, with {failed[0].splitlines()[-1]}",
            "give it arguments for one rank with --reference-args",
        )
    return examination.with_reference(parallel, alone.examined)


def _summary(run: _Run, conclusion: Conclusion, audited: AuditedSummary) -> VerifiedSummary:
    return VerifiedSummary(
        **vars(audited),
        updates=conclusion.updates,
        multiple=conclusion.multiple,
        widened=tuple(sorted(run.examined.job.surroundings.widened)),
        precision=conclusion.precision or None,
        matches_reference=conclusion.matches_reference,
        held_back=held_back_by(run.results.values()),
    )
