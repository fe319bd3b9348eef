"""Explain a diagnostic's code, with a faulty and a fixed example."""

from __future__ import annotations

import argparse
import textwrap
from typing import Final

from ..._core.diagnostics.codes import CODES, Code
from ..catalogue import IMPORTS, Explanation, explanation
from ..usage import EXIT_CLEAN, UsageError

_PAGE: Final = f"""\
<!-- Written by `spmd-types explain --markdown` from spmd_types/_cli/explanations/. -->

# Diagnostics

Every finding has a code, and a code never changes its meaning. `spmd-types explain CODE` prints
the entries of this page. The test suite runs each example: the faulty one must give its code, and
the fixed one must give no finding.

An example that starts with `with` needs no devices, and follows these imports:

```python
{IMPORTS}```
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "code", nargs="?", metavar="CODE", help="such as SPMD103 or 103 (default: list all codes)"
    )
    parser.add_argument("--markdown", action="store_true", help="write Markdown")


def main(options: argparse.Namespace) -> int:
    if options.code is None:
        print(page() if options.markdown else "\n".join(map(_headline, _in_order())))
        return EXIT_CLEAN
    code = CODES.get("SPMD" + options.code.strip().upper().removeprefix("SPMD").zfill(3))
    if code is None:
        raise UsageError(f"there is no code `{options.code}`; `spmd-types explain` lists them")
    print(_section(code) if options.markdown else _text(code))
    return EXIT_CLEAN


def page() -> str:
    rows = (f"| [{c.id}](#{c.id.lower()}) | {c.severity} | {c.title} |" for c in _in_order())
    table = "\n".join(["| Code | Severity | Meaning |", "|---|---|---|", *rows])
    return "\n\n".join([f"{_PAGE}\n{table}", *map(_section, _in_order())])


def _in_order() -> list[Code]:
    return sorted(Code, key=lambda code: code.id)


def _headline(code: Code) -> str:
    return f"{code.id}  {code.severity:7}  {code.title}"


def _examples(entry: Explanation) -> list[tuple[str, str]]:
    under = f", under `{entry.command}`" if entry.command else ""
    return [(f"Faulty{under}:", entry.faulty), ("Fixed:", entry.fixed)]


def _text(code: Code) -> str:
    parts = [f"{code.severity}[{code.id}]: {code.title}"]
    if entry := explanation(code):
        imports = [] if entry.command else [("Both examples start with:", IMPORTS)]
        parts.append(entry.prose)
        for label, example in (*_examples(entry), *imports):
            parts += [label, textwrap.indent(example, "    ").rstrip()]
    return "\n\n".join(parts)


def _section(code: Code) -> str:
    parts = [f"## {code.id}", f"**{code.severity.capitalize()}: {code.title}.**"]
    if entry := explanation(code):
        parts.append(entry.prose)
        for label, example in _examples(entry):
            parts += [label, f"<!-- no-run -->\n```python\n{example}```"]
    return "\n\n".join(parts)
