"""Show or merge the profiles that `--record` writes."""

from __future__ import annotations

import argparse
import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Final

from ..._core.diagnostics.codes import Code
from ..._core.diagnostics.diagnostic import Diagnostic
from ..._core.diagnostics.verdict import Verdict
from ..._output.escaping import printable, printable_lines
from ..._output.formats import counted
from ..._profiles import applier_for, files
from ..._profiles.as_annotations import as_source
from ..._profiles.profile import Profile, axis_of, join, subject
from ..._script.merge import all_finished
from ..._script.records import Results, ScriptSpec
from ..usage import EXIT_CLEAN, EXIT_FINDINGS, UsageError

_TRACE: Final = "trace"
_AMBIGUOUS: Final = (Code.EQUAL_START.id, Code.UNRELATED_WEIGHTS.id)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    about = "Print a profile as annotations that are ready to paste."
    show = actions.add_parser("show", help=about, description=about)
    show.add_argument("file", metavar="FILE")
    about = "Add the observations of other profiles to FILE, which need not exist."
    merge = actions.add_parser("merge", help=about, description=about)
    merge.add_argument("file", metavar="FILE")
    merge.add_argument("others", nargs="+", metavar="OTHER")


def main(options: argparse.Namespace) -> int:
    with as_usage_errors():
        if options.action == "show":
            print(*as_source(files.load(options.file)), sep="\n")
            return EXIT_CLEAN
        merged = save(options.file, join([files.load(other) for other in options.others]))
    for conflict in conflicts(merged):
        print(printable_lines(str(conflict)))
    return EXIT_FINDINGS if merged.conflicts() else EXIT_CLEAN


@contextlib.contextmanager
def as_usage_errors() -> Iterator[None]:
    try:
        yield
    except files.ProfileError as error:
        raise UsageError(str(error)) from None


def applying(file: str | None) -> Mapping[str, Callable[[], Any]]:
    """What makes each rank apply the profile in `file`."""
    with as_usage_errors():
        return {} if file is None else {"profile": functools.partial(applier_for, files.load(file))}


def is_proven(verdict: Verdict, diagnostics: Iterable[Diagnostic]) -> bool:
    """Whether a profile may be taken from the run. Equal shards would pass for copies."""
    is_ambiguous = any(each.code in _AMBIGUOUS for each in diagnostics)
    return 0 < verdict.verified == verdict.trained and not is_ambiguous


class Recording:
    """`--record FILE`. It loads nothing and does nothing, unless there is a file."""

    def __init__(
        self, file: str | None, tolerance: float = 0.0, recorder: Callable[[], Any] | None = None
    ) -> None:
        self.observers: dict[str, Callable[[], Any]] = {}
        self._file, self._tolerance = file, tolerance
        self._inferred: Any = None
        if file is not None:
            from ..._profiles.record.recorder import ProfileRecorder  # It loads torch.

            with as_usage_errors():
                self._recorded = files.load_to_extend(file)
            by_values = functools.partial(ProfileRecorder, exact=not tolerance)
            self.observers[_TRACE] = recorder or by_values

    def conclude(self, spec: ScriptSpec, results: Results) -> list[Diagnostic]:
        if self._file is None or not all_finished(results, spec.world_size):
            return []
        return self.conclude_from(self.traces_in(results))

    def traces_in(self, results: Results) -> dict[int, Any]:
        return {rank: each.observed[_TRACE] for rank, each in results.items()}

    def conclude_from(self, traces: Mapping[int, Any]) -> list[Diagnostic]:
        from ..._profiles.record.conclude import infer

        inferred = self._inferred = infer(traces, self._tolerance)
        return [*inferred.diagnostics, *conflicts(join([self._recorded, inferred.profile]))]

    def save(self, *, has_passed: bool) -> None:
        if self._file is None:
            return
        if self._inferred is None or not has_passed:
            tell(f"nothing was added to {self._file}, since the run did not pass")
            return
        save(self._file, self._inferred.profile)
        for remark in self._inferred.remarks:
            tell(f"note: {remark}")


def save(file: str, profile: Profile) -> Profile:
    with as_usage_errors():
        merged = files.merge_into(file, profile)
    sections = ("parameters", "buffers", "variables")
    state = (tree.get(name, {}) for _, tree in merged.trees() for name in sections)
    patterns = sum(len(owner) for section in state for owner in section.values())
    functions = counted(len(merged.section("functions")), "Function")
    axes = ", ".join(sorted(merged.axes)) or "no axis"
    stages = f" in {counted(len(merged.stages), 'stage')}" * bool(merged.stages)
    tell(f"{file} has {counted(patterns, 'pattern')}{stages} and {functions}, on {axes}")
    return merged


def tell(text: str) -> None:
    print(printable_lines(printable(text)), file=sys.stderr, flush=True)


def conflicts(profile: Profile) -> list[Diagnostic]:
    """One for each axis."""
    found: dict[str, list[str]] = {}
    for stage, path, words in profile.conflicts():
        where = "" if stage is None else f" in stage {stage}"
        seen = f"{subject(path)}{where} was seen as {' and as '.join(sorted(words))}"
        found.setdefault(axis_of(path), []).append(printable(seen))
    code = Code.PROFILE_CONFLICT
    return [
        Diagnostic(
            code.id,
            code.severity,
            f"the profile has conflicting types on `{printable(axis)}`",
            notes=tuple(notes),
            help="keep one in the file, or record each configuration into a file of its own",
            axis=axis,
        )
        for axis, notes in found.items()
    ]
