"""From a folder of tapes to what is reported, for the command and for `testing.verify` alike."""

from __future__ import annotations

import dataclasses
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Final

from .._core.diagnostics.codes import CODES, Code, Layer
from .._core.diagnostics.diagnostic import Diagnostic
from .._core.diagnostics.verdict import Standing, Verdict
from .judging.conclusion import Concluder, Conclusion
from .judging.job import TapedJob
from .judging.messages import finding
from .judging.reference import Examined, NotComparable, compare_with_reference

DEFAULT_TAPE_GIB: Final = 16.0
_TYPE_LAYERS: Final = (Layer.LOCAL_RULES, Layer.GRADIENTS, Layer.GLOBAL_RULES, Layer.FUNCTIONS)


def tape_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="spmd-types-")


def examine(
    folder: Path, world_size: int, show: Callable[[str], None] = lambda doing: None
) -> Examined:
    job = TapedJob(folder, world_size)
    return Examined(job, Concluder(job, show).conclude())


def has_errors(conclusion: Conclusion) -> bool:
    return any(each.severity == "error" for each in conclusion.diagnostics)


def not_compared(conclusion: Conclusion, reason: str, advice: str) -> Conclusion:
    hint = finding(
        Code.NOT_COMPARED, f"nothing was compared with one rank: {reason}", None, help=advice
    )
    return dataclasses.replace(conclusion, diagnostics=[*conclusion.diagnostics, hint])


def with_reference(parallel: Examined, alone: Examined) -> Conclusion:
    conclusion = parallel.conclusion
    try:
        found = compare_with_reference(parallel, alone)
    except NotComparable as why:
        return not_compared(conclusion, *why.args)
    if found is None:
        return dataclasses.replace(conclusion, matches_reference=True)
    parameters = tuple(
        dataclasses.replace(each, standing=Standing.WRONG, code=found.diagnostic.code, doubt=None)
        if each.name in found.names
        else each
        for each in conclusion.verdict.parameters
    )
    # Unequal divisors make another loss. That is the cause, and this its effect.
    explained = [each for each in conclusion.diagnostics if each.code == Code.UNEQUAL_DIVISORS.id]
    diagnostic = found.diagnostic
    if explained and found.names:
        notes = (*explained[0].notes, diagnostic.notes[0])
        message = f"{diagnostic.message}: {explained[0].message}"
        diagnostic = dataclasses.replace(
            explained[0], code=diagnostic.code, severity="error", message=message, notes=notes
        )
    others = [each for each in conclusion.diagnostics if not (found.names and each in explained)]
    verdict = Verdict(parameters, conclusion.verdict.ranks)
    return dataclasses.replace(conclusion, diagnostics=[diagnostic, *others], verdict=verdict)


def nothing_checked(conclusion: Conclusion) -> list[Diagnostic]:
    if conclusion.verdict.parameters:
        return []
    return [
        finding(
            Code.NOTHING_CHECKED,
            "nothing was checked: no parameter was updated from a gradient",
            None,
            help="give the script arguments with which it trains",
        )
    ]


def is_news(found: Diagnostic, examined: Examined, conclusion: Conclusion) -> bool:
    """Whether a finding of the checker or the audit adds to what arithmetic has settled."""
    if found.code == Code.GRADIENT_CUT.id:
        return False
    is_about_types = CODES[found.code].layer in _TYPE_LAYERS
    if is_about_types and not examined.job.surroundings.declares_types:
        return False  # It rests on types that a wrapper was only assumed to give.
    ours = [each for each in conclusion.diagnostics if each.severity != "hint"]
    if found.code == Code.VALUES_DIFFER.id:
        return not any(
            each.severity == "error" or each.code == Code.STATE_PARTS.id for each in ours
        )
    lines = {(each.location.file, each.location.line) for each in ours if each.location}
    here = found.location and (found.location.file, found.location.line)
    return not (is_about_types and here in lines and has_errors(conclusion))
