"""The verdict's table, and where its parameters are among a view's modules."""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence
from typing import Any

from ..._core.diagnostics.codes import Code
from ..._core.diagnostics.diagnostic import Diagnostic
from ..._core.diagnostics.verdict import ParameterVerdict, Standing, Verdict, staged_name
from ..records import Module
from ..views import View


def verdict_table(verdict: Verdict, diagnostics: Sequence[Diagnostic]) -> dict[str, Any]:
    rows = [_row(each, diagnostics) for each in verdict.parameters]
    return {"text": str(verdict), **verdict.counts(), "parameters": rows}


def _row(parameter: ParameterVerdict, diagnostics: Sequence[Diagnostic]) -> dict[str, Any]:
    distance, doubt = parameter.distance, parameter.doubt
    return {
        "name": parameter.name,
        "standing": parameter.standing.name.lower(),
        "code": parameter.code,
        "finding": _finding_of(parameter, diagnostics),
        "reason": doubt and doubt.reason,
        "place": doubt and doubt.location and str(doubt.location),
        # JSON has no infinity.
        "distance": distance if distance is None or math.isfinite(distance) else "not finite",
    }


def _finding_of(parameter: ParameterVerdict, diagnostics: Sequence[Diagnostic]) -> int | None:
    """Of the findings with its code, the one that names it, or else the first."""
    if parameter.standing is Standing.VERIFIED:
        return None
    code, quoted = parameter.code or Code.UNKNOWN_PARAMETERS.id, f"`{parameter.name}`"
    alike = [at for at, each in enumerate(diagnostics) if each.code == code]
    words = {at: (diagnostics[at].message, *diagnostics[at].notes) for at in alike}
    naming = [at for at in alike if any(quoted in text for text in words[at])]
    return next(iter(naming or alike), None)


def holders(view: View, verdict: Verdict) -> dict[tuple[Module, str], int]:
    """For each parameter of the view's modules, its row in the table, if it surely has one."""
    prefix = f"{view.job.name}: " if view.job.name else ""
    rows = {each.name.removeprefix(prefix): at for at, each in enumerate(verdict.parameters)}
    # With several models, a name starts with the model's variable or its class.
    within = collections.defaultdict(list)
    for name, at in rows.items():
        within[name.partition(".")[2]].append(at)
    spelt = collections.defaultdict(list)
    for module in view.recording.modules:
        for name in module.parameters:
            spelt[f"{module.plain_path}.{name}".lstrip(".")].append((module, name))
    found = {}
    for path, places in spelt.items():
        for module, name in places:
            spellings = [f"{each.kind}.{path}" for each in module.lineage() if not each.plain_path]
            if len(places) == 1:
                spellings += [staged_name(path, view.recording.stage), path]
            known = [rows[each] for each in spellings if each in rows]
            if known := known or (within[path] if len(places) == len(within[path]) == 1 else []):
                found[module, name] = known[0]
    return found
