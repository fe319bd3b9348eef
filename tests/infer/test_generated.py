"""A seeded share of the generated programs, with their declarations removed."""

import collections

from tests.fuzz.inferred import outcome_of
from tests.fuzz.verified import cases_for, judge

# A gradient that some ranks replace by zeros; a replaced `.data`; a seed gradient that varies.
HARD = (1009, 2239, 5898)


# Weights that disagree on their multiple; equal ones that are only written into what is gathered.
WITH_WRONG_WEIGHTS = (4, 72, 151, 192, 2010, 2019, 2022, 2222, 3898, 5808, 5992)


def test_inference_verifies_no_parameter_that_verify_refuses():
    for case, _, _, wrong in judge(cases_for(WITH_WRONG_WEIGHTS)):
        outcome, said = outcome_of(case, wrong)
        assert wrong and outcome != "missed", f"{case.program}\n{said}"


def test_inference_never_verifies_a_wrong_program():
    outcomes = collections.Counter()
    for case in cases_for([*range(60), *HARD]):
        outcome, said = outcome_of(case)
        assert outcome not in ("missed", "false alarm"), f"{outcome}\n{case.program}\n{said}"
        outcomes[outcome] += 1
    assert outcomes["found right"] >= 20 and outcomes["found wrong"] >= 8
