"""A seeded share of the generated programs, whose truth is known from arithmetic."""

import collections

from tests.fuzz.verified import DISAGREEMENTS, cases_for, judge

# A Function straight after a raw collective; a slice of a gradient that a hook has summed.
HARD = (597, 880)


def test_verify_agrees_with_the_truth_both_ways():
    cases = [
        case for case in cases_for([*range(150), *HARD]) if case.program.mesh in ((2,), (2, 2))
    ]
    outcomes = collections.Counter()
    for case, outcome, said, _ in judge(cases):
        assert outcome not in (*DISAGREEMENTS, "invalid"), f"{outcome}\n{case.program}\n{said}"
        outcomes[outcome] += 1
    assert outcomes["found right"] >= 30 and outcomes["found wrong"] >= 10
