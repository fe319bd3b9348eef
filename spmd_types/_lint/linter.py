"""All the checks, on one file."""

from __future__ import annotations

import re
from typing import Final

from .._core.diagnostics.codes import Code
from .._core.diagnostics.diagnostic import Diagnostic
from .._core.diagnostics.errors import diagnose
from .checks.divergence import check_divergence
from .checks.dropped_results import check_results
from .checks.functions import check_functions
from .checks.reach import Reach
from .source.program import Program
from .source.reading import Source, Unreadable, read_source
from .source.relevance import Relevance
from .source.scopes import LexicalScope
from .types.expressions import TooComplex
from .types.flow import Flow

OWN_CODES: Final = frozenset(
    code.id
    for code in (Code.DROPPED_RESULT, Code.SKIPPED_COLLECTIVE, Code.NEVER_WAITED, Code.TOO_COMPLEX)
)
"""Those that nothing else reports. The checker may find the others where the linter cannot."""

_COMMUNICATES: Final = re.compile(
    "all_reduce|reduce_scatter|gather|all_to_all|broadcast|barrier|isend|irecv|new_group"
    r"|permute_tensor|(?:reduce|scatter)\b|checkpoint\b"
)


def lint_file(file: str) -> list[Diagnostic]:
    try:
        source, errors = read_source(file).without_broken_cells()
        return sorted([*map(_unreadable, errors), *lint_source(source)], key=_position)
    except Unreadable as error:
        return [_unreadable(error)]


def _unreadable(error: Unreadable) -> Diagnostic:
    return diagnose(Code.UNREADABLE_SOURCE, f"cannot read: {error}", location=error.location)


def lint_source(source: Source) -> list[Diagnostic]:
    """The findings in `source`, in the order of its lines. Raises `Unreadable`."""
    tree, text = source.parse(), source.text
    if "spmd_types" not in text and not ("distributed" in text and _COMMUNICATES.search(text)):
        return []
    program = Program(source, tree)
    relevance = Relevance(program)
    for scope in program.scopes:
        if relevance.may_have_findings(scope):
            _follow_types(program, scope, relevance.giving)
    reach = Reach(program)
    check_results(program)
    check_divergence(program, reach)
    check_functions(program, reach)
    return sorted(program.findings.values(), key=_position)


def _follow_types(program: Program, scope: LexicalScope, giving: set[LexicalScope]) -> None:
    try:
        for found in Flow(program, scope, giving).findings():
            program.report(found)
    except TooComplex:
        program.give_up(scope, "types", "is too large")
    except RecursionError:
        program.give_up(scope, "types", "is nested too deeply")


def _position(found: Diagnostic) -> tuple[int, int, int, str]:
    where = found.location
    assert where
    return where.cell or 0, where.line, where.column or 0, found.code
