"""Running a script on real ranks, checked and audited, from the options to the exit code."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import os
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Final

from .._core.diagnostics.diagnostic import Diagnostic
from .._core.diagnostics.findings import Summary
from .._core.diagnostics.verdict import Verdict
from .._output.formats import counted
from .._script.cards import DEFAULT_CARD
from .._script.merge import all_finished, failures, merge_ranks
from .._script.records import Results, ScriptSpec
from .finish import finish, settings
from .report_options import Report
from .scripts import (
    NPROC_SPELLINGS,
    add_checking_arguments,
    add_gpu_argument,
    print_failures,
    status_line,
    unless_interrupted,
)
from .usage import UsageError

if TYPE_CHECKING:
    from .._audit import Audit

_AUDIT: Final = "audit"


@dataclasses.dataclass(frozen=True)
class AuditedSummary(Summary):
    """Each count is the highest that one rank saw."""

    ranks: int
    collectives_matched: int
    values_compared: int

    def __str__(self) -> str:
        return (
            f"{counted(self.ranks, 'rank')}: "
            f"{counted(self.collectives_matched, 'collective')} matched, "
            f"{counted(self.values_compared, 'value')} compared, {super().__str__()}"
        )


def add_arguments(parser: argparse.ArgumentParser, default_device: str | None = None) -> None:
    """The command adds `--timeout`, for `audit_settings`."""
    add = parser.add_argument
    meaning = "how many local ranks to start; not under torchrun"
    add("--nproc", *NPROC_SPELLINGS, type=int, metavar="N", help=meaning)
    meaning = "show only these ranks' output, such as 0 or 0,2"
    add("--local-ranks-filter", "--local_ranks_filter", metavar="LIST", help=meaning)
    default = f" (default: {default_device})" if default_device else ""
    add(
        "--device",
        choices=("cpu", "cuda"),
        default=default_device,
        help=f"cpu stands in for CUDA and NCCL; cuda needs real GPUs{default}",
    )
    add_gpu_argument(parser)
    add_checking_arguments(parser)
    add("--thorough", action="store_true", help="compare the output of every op across ranks")
    add("--tolerance", type=float, metavar="X", help="how far replicas may differ (default: 0)")
    add("--every", type=int, metavar="N", help="compare values in every Nth step (default: 1)")


def script_spec(options: argparse.Namespace) -> ScriptSpec:
    """`launch` adds the number of ranks and the audit."""
    settings(options)
    if not options.is_module and not os.path.isfile(options.script):
        raise UsageError(f"there is no script {options.script}")
    if options.gpu and options.device != "cpu":
        raise UsageError("--gpu names the card that --device cpu pretends; add that")
    if options.device == "cuda":
        _require_gpus()
    return ScriptSpec(
        options.script,
        tuple(options.args),
        options.is_module,
        local=not options.global_,
        strict=options.strict,
        keeps_stdout=options.format == "text",
        device=options.device,
        gpu=options.gpu or DEFAULT_CARD,
        shown_ranks=_shown_ranks(options),
    )


def _shown_ranks(options: argparse.Namespace) -> tuple[int, ...] | None:
    if options.local_ranks_filter is None:
        return None
    if options.nproc is None:
        raise UsageError("--local-ranks-filter goes with --nproc; torchrun has its own")
    numbers = [each.strip() for each in options.local_ranks_filter.split(",")]
    if not all(
        each.isdecimal() and len(each) < 10 and int(each) < options.nproc for each in numbers
    ):
        raise UsageError(
            f"--local-ranks-filter takes ranks below {options.nproc}, such as 0 or 0,1"
        )
    return tuple(map(int, numbers))


def _require_gpus() -> None:
    import torch  # The other commands and `--help` do without it.

    if not torch.cuda.device_count():
        raise UsageError("--device cuda: PyTorch finds no GPU; --device cpu stands in for them")


def audit_settings(options: argparse.Namespace) -> Audit:
    from .._audit import Audit  # It loads torch, which the other commands and `--help` do without.

    given = {name: getattr(options, name) for name in ("thorough", "tolerance", "every", "timeout")}
    try:
        return Audit(**{name: value for name, value in given.items() if value is not None})
    except ValueError as error:
        raise UsageError("--" + str(error).replace("`", "")) from None


def launch(
    spec: ScriptSpec,
    audit: Audit,
    nproc: int | None,
    conclude: Callable[[ScriptSpec, Results], int],
) -> int:
    """Start the ranks, or be one of torchrun's. One process calls `conclude` for the exit code."""
    from .._script import job

    launched = job.launched_world_size()
    if launched is not None and nproc is None:
        spec = _audited(spec, audit, launched)
        return job.run_as_rank(spec, functools.partial(conclude, spec))
    if launched is not None and "TORCHELASTIC_RUN_ID" in os.environ:
        raise UsageError(f"torchrun has started {launched} ranks already; leave out --nproc")
    if nproc is None:
        raise UsageError("give --nproc N, or start this command with torchrun")
    return conclude(*run_here(spec, audit, nproc))


def run_here(spec: ScriptSpec, audit: Audit, nproc: int) -> tuple[ScriptSpec, Results]:
    """Start the ranks, and wait for them. The spec comes back as it was run."""
    from .._launch.launcher import MOST_LOCAL_RANKS
    from .._script import job

    if not 1 <= nproc <= MOST_LOCAL_RANKS:
        raise UsageError(f"--nproc must be from 1 to {MOST_LOCAL_RANKS}")
    spec = _audited(spec, audit, nproc)
    with status_line() as show:
        return spec, job.run_locally(spec, show)


def _audited(spec: ScriptSpec, audit: Audit, world_size: int) -> ScriptSpec:
    from .._audit import AuditObserver

    observers: dict[str, Callable[[], object]]
    observers = {_AUDIT: functools.partial(AuditObserver, audit), **spec.observers}
    return dataclasses.replace(spec, world_size=world_size, observers=observers)


def finish_ranks(
    spec: ScriptSpec,
    results: Results,
    options: argparse.Namespace,
    report: Report,
    *,
    also_found: Sequence[Diagnostic] = (),
    extend_summary: Callable[[AuditedSummary], Summary] = lambda summary: summary,
    verdict: Verdict | None = None,
    keep: Callable[[Diagnostic], bool] = lambda diagnostic: True,
) -> int:
    """Print the ranks' failures and findings, and return the exit code.

    `keep` chooses among the ranks' findings.
    """
    failed = failures(results)
    print_failures(failed)
    diagnostics, summary = merge_ranks(results, spec.world_size)
    counts = [result.observed.get(_AUDIT, (0, 0)) for result in results.values()]
    audited = AuditedSummary(
        **vars(summary),
        ranks=spec.world_size,
        collectives_matched=max(collectives for collectives, _ in counts),
        values_compared=max(values for _, values in counts),
    )
    report.add(spec, results)
    status = finish(
        [*filter(keep, diagnostics), *also_found],
        extend_summary(audited),
        options,
        failed=bool(failed),
        cut_short=not all_finished(results, spec.world_size),
        verdict=verdict,
        publish=report.write,
    )
    sys.stdout.flush()  # A launcher may end this process as soon as the status is known.
    return unless_interrupted(status, results.values())
