"""Putting the checker's answer beside the oracle's."""

import random
from typing import NamedTuple

from spmd_types import SpmdTypeError
from tests.fuzz.checked import CheckedRun
from tests.fuzz.oracle import Oracle
from tests.fuzz.program import Program
from tests.fuzz.simulation import Counterexample
from tests.fuzz.training import TrainingWriter, draw_header

FAULTS = ("unsound", "crashed")


class Verdict(NamedTuple):
    outcome: str
    """accepted, refused, unverified, invalid (PyTorch itself objects), unsound or crashed."""
    program: Program
    reason: str = ""

    def __str__(self):
        return f"{self.outcome}: {self.reason}\n{self.program}"


def try_seed(seed):
    rng = random.Random(seed)
    run = CheckedRun(draw_header(rng))
    return _judge(run.drive(lambda run: TrainingWriter(run, rng).write_program()))


def try_program(program):
    return _judge(CheckedRun(program).drive(lambda run: list(map(run.emit, program.lines))))


def _judge(run):
    """Of a refused program, the statements before the refusal must still hold."""
    program, error = run.program, run.error
    summary = run.findings.summary
    is_refused = isinstance(error, SpmdTypeError)
    doubts = summary.unverified or (not is_refused and summary.ops_unverified)
    doubts = doubts or any(found.severity != "error" for found in run.findings.diagnostics)
    if doubts and (error is None or is_refused):
        return Verdict("unverified", program, str(run.findings))
    oracle = Oracle(program)
    for at, claims in enumerate(run.claims):
        try:
            oracle.run(program.lines[at], claims)
        except Counterexample as found:
            return Verdict("unsound", program._replace(lines=program.lines[: at + 1]), str(found))
        except RuntimeError as objection:
            if "inplace" not in str(objection).replace("in-place", "inplace"):
                raise
            return Verdict("invalid", program, str(objection))
    if error is None:
        return Verdict("accepted", program)
    if is_refused:
        return Verdict("refused", program, error.diagnostic.code)
    try:
        oracle.run(program.lines[-1], {})
    except Counterexample:
        pass
    except (RuntimeError, KeyError):
        return Verdict("invalid", program, str(error))
    return Verdict("crashed", program, repr(error))


def shrink(verdict):
    """Drop statements for as long as the same fault remains."""
    for at in reversed(range(len(verdict.program.lines) - 1)):
        lines = verdict.program.lines
        try:
            smaller = try_program(verdict.program._replace(lines=lines[:at] + lines[at + 1 :]))
        except (RuntimeError, KeyError, TypeError, AttributeError):
            continue  # A later statement needed that one.
        if (smaller.outcome, smaller.reason) == (verdict.outcome, verdict.reason):
            verdict = smaller
    return verdict
