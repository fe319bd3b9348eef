"""A seeded share of both sweeps, and proof that they notice a bad rule."""

import dataclasses
import random

import pytest

from spmd_types._ops import labels, registry
from tests.sweeps import partial, sharding
from tests.sweeps.samples import operations, two_ranks

EVERYDAY = """
    add mul where matmul einsum addmm sum mean softmax view reshape expand cat split gather
    __getitem__ index_put index_add scatter_add div.no_rounding_mode div.floor_rounding
    nn.functional.linear nn.functional.embedding nn.functional.layer_norm nn.functional.conv2d
    nn.functional.cross_entropy nn.functional.pad.constant
"""
OTHERS = random.Random(0).sample(sorted(op.full_name for op in operations()), 50)


def run(sweep, names, samples):
    with two_ranks():
        tallies = [sweep.sweep(op, samples) for op in operations(names)]
    return tallies, [line for t in tallies for line in t.lines["wrong"] + t.lines["crashed"]]


@pytest.mark.parametrize(
    ("sweep", "possible", "share"), [(partial, "linear", 0.9), (sharding, "valid", 0.9)]
)
def test_nothing_is_wrong_and_little_is_refused(sweep, possible, share):
    tallies, faults = run(sweep, EVERYDAY.split() + OTHERS, samples=3)
    assert faults == []
    refused, total = (sum(tally[key] for tally in tallies) for key in ("refused", possible))
    assert total > 50
    assert refused <= (1 - share) * total


@pytest.mark.parametrize(
    ("sweep", "name", "change"),
    [
        (partial, "tanh", {"linear": "input"}),
        (partial, "add", {"linear": "input | other"}),
        (sharding, "cumsum", {"dims": labels.elementwise}),
    ],
)
def test_a_broken_rule_is_found(sweep, name, change):
    def install(row):
        registry.ROWS[name] = row
        for callback in registry.on_change:
            callback()

    row = registry.ROWS[name]
    install(dataclasses.replace(row, **change))
    try:
        tallies, _ = run(sweep, [name], samples=5)
    finally:
        install(row)
    assert tallies[0]["wrong"]
