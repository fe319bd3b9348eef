"""A seeded share of the generated programs, with their declarations removed."""

import collections

from tests.fuzz.inferred import outcome_of
from tests.fuzz.verified import cases_for

# A gradient that some ranks replace by zeros; a weight whose `.data` was replaced.
HARD = (1009, 2239)


def test_inference_never_verifies_a_wrong_program():
    outcomes = collections.Counter()
    for case in cases_for([*range(60), *HARD]):
        outcome, said = outcome_of(case)
        assert outcome not in ("missed", "false alarm"), f"{outcome}\n{case.program}\n{said}"
        outcomes[outcome] += 1
    assert outcomes["found right"] >= 20 and outcomes["found wrong"] >= 8
