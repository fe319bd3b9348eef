"""`index.html`. Users' text reaches it only as JSON, which its script shows as text."""

from __future__ import annotations

import base64
import hashlib
import json
import linecache
import string
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Final

from ..._core.diagnostics.diagnostic import Diagnostic
from ..._core.diagnostics.locations import Location
from ..._core.diagnostics.verdict import Verdict
from ..._output.escaping import printable
from ..._output.formats import Outcome, tool_version
from ..records import StepPhase, Use
from ..views import View
from . import charts
from .parameters import verdict_table
from .tree import module_tree

# These are shared among the views, and keep the page small at any size of model.
MOST_EVENTS_DRAWN: Final = 60_000
MOST_MEMORY_POINTS: Final = 12_000
_CONTEXT_LINES: Final = 2
_LONGEST_TEXT: Final = 1000
_ASSETS: Final = Path(__file__).with_name("assets")
_SCRIPTS: Final = ("text.js", "chart.js", "details.js", "verdict.js", "tree.js", "page.js")


def as_page(title: str, outcome: Outcome, views: Sequence[View]) -> bytes:
    summary: Any = outcome.summary
    verdict = outcome.verdict or Verdict()
    data = {
        "title": title,
        "version": tool_version(),
        "failed": outcome.failed,
        "suppressed": outcome.suppressed,
        "opsChecked": summary.ops_checked,
        "opsUnverified": summary.ops_unverified,
        "verdict": verdict_table(verdict, outcome.diagnostics),
        "diagnostics": list(map(_diagnostic, outcome.diagnostics)),
        "unverified": [
            {"reason": each.reason, "count": each.count, **_source(each.location, 0)}
            for each in summary.unverified
        ],
        "phases": [phase.value for phase in StepPhase],
        "uses": [use.value for use in Use],
        "views": [
            _view(view, len(views)) | module_tree(view, verdict, outcome.diagnostics)
            for view in views
        ],
    }
    script = "\n".join(_asset(name) for name in _SCRIPTS)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    # Without `<`, nothing in the data can end its element.
    embedded = json.dumps(_printable(data), separators=(",", ":")).replace("<", "\\u003c")
    page = string.Template(_asset("page.html"))
    return page.substitute(
        style=_asset("page.css"), script=script, digest=digest, data=embedded
    ).encode()


def _asset(name: str) -> str:
    return (_ASSETS / name).read_text("utf-8")


def _printable(value: Any) -> Any:
    if isinstance(value, str):
        return printable(value if len(value) <= _LONGEST_TEXT else value[:_LONGEST_TEXT] + "…")
    if isinstance(value, (list, tuple)):
        return [_printable(item) for item in value]
    if isinstance(value, Mapping):
        return {key: _printable(item) for key, item in value.items()}
    return value


def _diagnostic(found: Diagnostic) -> dict[str, Any]:
    return {
        "code": found.code,
        "severity": found.severity,
        "message": found.message,
        "notes": [line for note in found.notes for line in note.split("\n")],
        "help": found.help and found.help.replace("\n", " "),
        "count": found.count,
        **_source(found.location, _CONTEXT_LINES),
    }


def _source(where: Location | None, context: int) -> dict[str, Any]:
    if where is None:
        return {"place": "", "lines": []}
    numbers = range(max(where.line - context, 1), where.line + context + 1)
    linecache.checkcache(where.file)
    lines = {number: linecache.getline(where.file, number) for number in numbers}
    lines = {where.line: where.text} if where.text else lines
    return {
        "place": str(where),
        "line": where.line,
        "columns": [where.column, where.end_column],
        "lines": [[number, text.rstrip()] for number, text in lines.items() if text],
    }


def _view(view: View, count: int) -> dict[str, Any]:
    job, recording = view.job, view.recording
    return {
        "label": view.label,
        "title": job.title,
        "worldSize": job.world_size,
        "ranksRecorded": job.world_size if job.is_uniform else len(job.recordings),
        "mesh": list(recording.mesh.items()),
        "axes": list(view.axes.items()),
        "device": recording.device,
        "hardware": job.hardware and job.hardware.table(),
        "capacity": job.hardware and job.hardware.memory_gib * 2**30,
        "step": view.typical_step,
        "steps": recording.steps,
        "isCut": recording.is_cut,
        "totals": charts.totals(view),
        "collectives": charts.collectives(view),
        "timeline": charts.timeline(view, MOST_EVENTS_DRAWN // count),
        "memory": charts.memory_curve(view, max(MOST_MEMORY_POINTS // count, 2)),
        "peak": charts.peak(view),
        "unverifiedOps": [
            {"count": count, **_source(where, 0)}
            for where, count in sorted(recording.unverified_ops.items(), key=lambda x: -x[1])
        ],
    }
