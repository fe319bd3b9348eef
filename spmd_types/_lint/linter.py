"""All the checks, on one file."""

from __future__ import annotations

import re
from typing import Final

from .._core.diagnostics.codes import Code
from .._core.diagnostics.diagnostic import Diagnostic
from .._core.diagnostics.errors import diagnose
from .._core.diagnostics.locations import Location
from .checks.divergence import check_divergence
from .checks.dropped_results import check_results
from .checks.functions import check_functions
from .checks.reach import Reach
from .source.program import Program
from .source.reading import MOST_TOKENS, Source, Unreadable, read_source
from .source.relevance import Relevance
from .source.scopes import LexicalScope
from .types.expressions import MOST_STEPS_IN_A_FILE, TooComplex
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
        source = read_source(file)
        if source.has_too_many_tokens():
            if not _is_relevant(source.text):  # Such as a generated table.
                return []
            reason = f"it has more than {MOST_TOKENS:,} words and signs; move data to another file"
            raise Unreadable(reason, Location(file, 1, text=" "))
        source, errors = source.without_broken_cells()
        return sorted([*map(_unreadable, errors), *lint_source(source)], key=_position)
    except Unreadable as error:
        return [_unreadable(error)]


def _is_relevant(text: str) -> bool:
    return "spmd_types" in text or bool("distributed" in text and _COMMUNICATES.search(text))


def _unreadable(error: Unreadable) -> Diagnostic:
    return diagnose(Code.UNREADABLE_SOURCE, f"cannot read: {error}", location=error.location)


def lint_source(source: Source) -> list[Diagnostic]:
    """The findings in `source`, in the order of its lines. Raises `Unreadable`."""
    tree = source.parse()
    if not _is_relevant(source.text):
        return []
    program = Program(source, tree)
    relevance = Relevance(program)
    steps = 0
    for scope in filter(relevance.may_have_findings, program.scopes):
        if steps >= MOST_STEPS_IN_A_FILE:
            program.give_up_on_file(scope)
            break
        steps += _follow_types(program, scope, relevance.giving)
    reach = Reach(program)
    check_results(program)
    check_divergence(program, reach)
    check_functions(program, reach)
    return sorted(program.findings.values(), key=_position)


def _follow_types(program: Program, scope: LexicalScope, giving: set[LexicalScope]) -> int:
    """Returns the steps taken."""
    flow = Flow(program, scope, giving)
    try:
        for found in flow.findings():
            program.report(found)
    except TooComplex:
        program.give_up(scope, "types", "is too large")
    except RecursionError:
        program.give_up(scope, "types", "is nested too deeply")
    return flow.steps


def _position(found: Diagnostic) -> tuple[int, int, int, str]:
    where = found.location
    assert where
    return where.cell or 0, where.line, where.column or 0, found.code
