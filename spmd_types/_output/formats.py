"""The output formats of the commands."""

from __future__ import annotations

import dataclasses
import json
import math
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Final
from urllib.parse import quote

from .._core.diagnostics.codes import CODES
from .._core.diagnostics.diagnostic import Diagnostic
from .._core.diagnostics.locations import Location
from .._core.diagnostics.verdict import ParameterVerdict, Standing, Verdict
from .escaping import annotation_message, annotation_property, printable, printable_lines

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

JSON_VERSION: Final = 1
"""Goes up when a key is removed or changes its meaning, but not when one is added."""

_SARIF_SCHEMA: Final = (
    "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
)
_SARIF_LEVELS: Final = {"error": "error", "warning": "warning", "hint": "note"}
_GITHUB_LEVELS: Final = {"error": "error", "warning": "warning", "hint": "notice"}
_COLOURS: Final = {"error": 31, "warning": 33, "hint": 36, "help": 32}


@dataclasses.dataclass(frozen=True)
class Outcome:
    """All that a command has to say."""

    diagnostics: tuple[Diagnostic, ...]
    summary: DataclassInstance
    suppressed: int = 0
    failed: bool = False
    verdict: Verdict | None = None
    """A command that runs no script has none."""

    @property
    def leaves_doubt(self) -> bool:
        """Whether some parameter is not verified, be its finding shown or suppressed."""
        parameters = self.verdict.parameters if self.verdict else ()
        return any(each.standing is not Standing.VERIFIED for each in parameters)

    def count(self, severity: str) -> int:
        return sum(found.severity == severity for found in self.diagnostics)


def tool_version() -> str:
    from importlib import metadata  # Slow to import, and seldom needed.

    try:
        return metadata.version("spmd-types")
    except metadata.PackageNotFoundError:
        return "0+unknown"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def as_text(outcome: Outcome) -> str:
    blocks = [str(_with_printable_path(found)) for found in outcome.diagnostics]
    return printable_lines("\n\n".join([*blocks, _closing(outcome)]))


def colourise(text: str) -> str:
    heads = rf"^({'|'.join(_COLOURS)})(\[\w+\])?(?=:)"
    return re.sub(heads, lambda m: f"\x1b[1;{_COLOURS[m[1]]}m{m[0]}\x1b[0m", text, flags=re.M)


def _with_printable_path(found: Diagnostic) -> Diagnostic:
    if found.location is None:
        return found
    where = dataclasses.replace(found.location, file=printable(found.location.file))
    return dataclasses.replace(found, location=where)


def headline(outcome: Outcome) -> str:
    counts = [counted(n, kind) for kind in _SARIF_LEVELS if (n := outcome.count(kind))]
    text = f"Found {', '.join(counts)}" if counts else "No findings"
    if not counts and outcome.leaves_doubt and not outcome.failed:
        text = "Not every parameter was verified"
    if outcome.failed:
        text += " before the run failed"
    if outcome.suppressed:
        text += f" ({outcome.suppressed} suppressed)"
    return f"{text}."


def _closing(outcome: Outcome) -> str:
    lines = str(outcome.summary), headline(outcome), str(outcome.verdict or "")
    return "\n".join(filter(None, lines))


def _path(file: str) -> str:
    """`file` as seen from the working directory, if it is inside it."""
    path = Path(os.path.abspath(file))
    return (path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path).as_posix()


def _repository_path(file: str) -> str:
    """GitHub looks for a file from the repository's root, wherever the command was run."""
    here, path = Path.cwd(), Path(os.path.abspath(file))
    root = next((each for each in (here, *here.parents) if (each / ".git").exists()), here)
    return (path.relative_to(root) if path.is_relative_to(root) else path).as_posix()


def as_json(outcome: Outcome) -> str:
    diagnostics = [_plain(found) for found in outcome.diagnostics]
    report = {"version": JSON_VERSION, "diagnostics": diagnostics, "summary": _summary(outcome)}
    return json.dumps(report, indent=2)


def _summary(outcome: Outcome) -> dict[str, Any]:
    counts = {f"{severity}s": outcome.count(severity) for severity in _SARIF_LEVELS}
    ending = {"suppressed": outcome.suppressed, "failed": outcome.failed}
    summary = {**counts, **ending, **_plain(outcome.summary)}
    summary.pop("parameters", None)
    if summary.get("checked_steps") is None:
        summary.pop("checked_steps", None)
    if outcome.verdict is not None:
        summary["parameters"] = outcome.verdict.counts()
        summary["trained_parameters"] = list(map(_parameter, outcome.verdict.parameters))
    return summary


def _parameter(each: ParameterVerdict) -> dict[str, Any]:
    reason, remedy, location = each.doubt or (None, None, None)
    return {
        "name": each.name,
        "standing": each.standing.name.lower(),
        "code": each.code,
        "distance": each.distance if math.isfinite(each.distance or 0) else None,
        "reason": reason,
        "remedy": remedy,
        **_place(location),
    }


def _plain(value: Any) -> Any:
    """`value` in JSON's types. The keys of a dataclass's `location` become its own."""
    if isinstance(value, Location):
        return _place(value)
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if not dataclasses.is_dataclass(value):
        return value
    fields = {}
    for field in dataclasses.fields(value):
        item = getattr(value, field.name)
        fields.update(_place(item) if field.name == "location" else {field.name: _plain(item)})
    return fields


def _place(location: Location | None) -> dict[str, Any]:
    numbers = {
        key: getattr(location, key, None) for key in ("line", "column", "end_column", "cell")
    }
    return {"file": location and _path(location.file), **numbers}


def _prose(found: Diagnostic) -> str:
    """A finding's words, for a viewer that shows the source itself and knows nothing of cells."""
    where = found.location
    cell = f"cell {where.cell}, line {where.line}: " if where and where.cell else ""
    advice = [f"help: {found.help}"] if found.help else []
    return "\n".join([cell + found.message, *found.notes, *advice])


def _region(location: Location, line: str, column: str, end_column: str) -> dict[str, int]:
    if location.cell:
        return {line: 1}
    numbers = {line: location.line, column: location.column, end_column: location.end_column}
    return {key: number for key, number in numbers.items() if number}


def as_github(outcome: Outcome) -> str:
    lines = []
    for found in outcome.diagnostics:
        properties: dict[str, object] = {}
        prose = _prose(found)
        if found.location:
            region = _region(found.location, "line", "col", "endColumn")
            properties = {"file": _repository_path(found.location.file), **region}
            prose += f"\nat {printable(str(found.location))}"  # The job's log shows no properties.
        properties["title"] = found.code
        listed = ",".join(f"{key}={annotation_property(str(v))}" for key, v in properties.items())
        level = _GITHUB_LEVELS[found.severity]
        lines.append(f"::{level} {listed}::{annotation_message(prose)}")
    return "\n".join([*lines, printable_lines(_closing(outcome))])


def as_sarif(outcome: Outcome) -> str:
    codes = sorted({found.code for found in outcome.diagnostics})
    driver = {"name": "spmd-types", "version": tool_version(), "rules": list(map(_rule, codes))}
    run = {
        "tool": {"driver": driver},
        "invocations": [{"executionSuccessful": not outcome.failed}],
        "columnKind": "unicodeCodePoints",
        "results": [_result(found, codes.index(found.code)) for found in outcome.diagnostics],
        "properties": {"summary": _summary(outcome)},
    }
    return json.dumps({"$schema": _SARIF_SCHEMA, "version": "2.1.0", "runs": [run]}, indent=2)


def _rule(code: str) -> dict[str, Any]:
    entry = CODES[code]
    return {
        "id": code,
        "name": entry.name.title().replace("_", ""),
        "shortDescription": {"text": entry.title},
        "help": {"text": f"`spmd-types explain {code}` shows a faulty and a fixed example."},
        "defaultConfiguration": {"level": _SARIF_LEVELS[entry.severity]},
    }


def _result(found: Diagnostic, rule_index: int) -> dict[str, Any]:
    result: dict[str, Any] = {
        "ruleId": found.code,
        "ruleIndex": rule_index,
        "level": _SARIF_LEVELS[found.severity],
        # In SARIF's plain text, `[text](target)` is a link, and `{0}` a placeholder.
        "message": {"text": re.sub("[{}]", r"\g<0>\g<0>", _prose(found).replace("](", "] ("))},
        "occurrenceCount": found.count,
    }
    if found.location:
        path = _repository_path(found.location.file)
        uri = Path(path).as_uri() if os.path.isabs(path) else quote(os.fsencode(path))
        region = _region(found.location, "startLine", "startColumn", "endColumn")
        place = {"artifactLocation": {"uri": uri}, "region": region or {"startLine": 1}}
        result["locations"] = [{"physicalLocation": place}]
    return result


FORMATS: Final[Mapping[str, Callable[[Outcome], str]]] = {
    "text": as_text,
    "json": as_json,
    "sarif": as_sarif,
    "github": as_github,
}
