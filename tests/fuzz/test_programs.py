"""A seeded share of the generated programs, and proof that they notice a broken rule."""

import ast
import collections
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from tests.fuzz.mutants import MUTANTS, expose
from tests.fuzz.verdicts import FAULTS, shrink, try_seed

# Where to start each search, to save time. `python -m tests.fuzz --mutants` finds these afresh.
FIRST_SEEDS = {
    "R and V give R": 1,
    "I with a gradient mixes with anything": 509,
    "P passes a nonlinear op": 313,
    "P plus R is P": 53,
    "P with V is P": 119,
    "a collective ignores src": 106,
    "a raw sum takes R": 350,
    "a raw maximum takes P": 50,
    "a raw reduce-scatter gives R": 18,
    "any loss will do": 11,
    "any seed will do": 33,
    "a share fits a whole gradient": 33,
    "a whole gradient fits a share": 107,
    "a hook may reduce": 107,
    "a reduced gradient takes new shares": 1820,
    "aliases do not see writes": 1,
    "relabelled aliases do not": 41,
    "parameters take any write": 101,
    "raw collectives are differentiable": 1647,
    "writes through .data are too": 236,
    "a sum over a sharded dim is whole": 6,
    "a sharding lands on another dim": 0,
    "a gather ignores the sharded dim": 540,
}


def test_the_numbers_agree_with_every_accepted_program():
    outcomes = collections.Counter()

    # A smaller seed is no smaller a program, so programs are shrunk by their statements.
    @settings(max_examples=800, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    @given(st.integers(0, 2**32))
    def agrees(seed):
        verdict = try_seed(seed)
        outcomes[verdict.outcome] += 1
        assert verdict.outcome not in FAULTS, str(shrink(verdict))

    agrees()
    total = sum(outcomes.values())
    assert outcomes["accepted"] >= total / 3
    assert outcomes["refused"] >= total / 5
    assert outcomes["unverified"] + outcomes["invalid"] <= total / 20


@pytest.mark.parametrize("name", MUTANTS)
def test_a_broken_rule_is_found(name):
    first = FIRST_SEEDS[name]
    seed = expose(name, range(first, first + 10_000))
    assert seed is not None
    assert try_seed(seed).outcome not in FAULTS


@pytest.mark.parametrize("module", ["oracle", "simulation", "arithmetic", "program", "truth"])
def test_the_oracle_shares_no_code_with_the_checker(module):
    nodes = list(ast.walk(ast.parse(Path(__file__).with_name(f"{module}.py").read_text())))
    imported = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    imported |= {a.name for node in nodes if isinstance(node, ast.Import) for a in node.names}
    ours = {name for name in imported if name.startswith(("tests", "spmd_types"))}
    assert ours <= {
        "tests.fuzz",
        *(f"tests.fuzz.{m}" for m in ("oracle", "simulation", "arithmetic", "program")),
    }
