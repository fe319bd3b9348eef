import re

import pytest
import torch
import torch.distributed as dist

import spmd_types as spmd
from spmd_types._core import mesh_axis
from spmd_types._core.mesh_axis import (
    axis_argument,
    axis_from_ranks,
    axis_label,
    axis_name,
    claim_name,
    group_argument,
)
from spmd_types._runtime.scope import Scope, current_scope, enter
from spmd_types.testing import fake_mesh


def test_names_in_the_current_mesh(mesh):
    assert [axis_name(ranks) for ranks in ([0, 1], [1, 3], [0, 1, 2, 3])] == [
        "tp",
        "dp",
        "(dp, tp)",
    ]


@pytest.mark.parametrize(
    ("claims", "wanted"),
    [
        ({}, None),
        ({"default_pg": [0, 1, 2, 3]}, None),
        ({"default_pg": [0, 1, 2, 3], "experts": [0, 1, 2, 3]}, "experts"),
        ({"rows": [0, 2], "columns": [0, 1]}, "{rows,columns}"),
    ],
)
def test_names_of_groups(monkeypatch, claims, wanted):
    monkeypatch.setattr(mesh_axis, "_claims", {})
    for name, ranks in claims.items():
        claim_name(axis_from_ranks(ranks), name)
    assert axis_name([0, 1, 2, 3]) == wanted
    assert axis_name([0, 1, 3]) is None


@pytest.mark.parametrize(
    ("claims", "ranks", "label", "group"),
    [
        ({"default_pg": [0, 1]}, [0, 1], "world", "dist.group.WORLD"),
        ({"default_pg": [0, 1], "experts": [0, 1]}, [0, 1], "experts", "dist.group.WORLD"),
        ({"rows": [0, 2], "columns": [0, 1]}, [0, 1, 2, 3], "(rows, columns)", "group"),
        ({}, [1, 3], "ranks (0, 2)", "group"),
        ({}, [0, 1, 4, 5], "ranks (0, 1, 4, 5)", "group"),
        ({}, range(0, 64, 8), "ranks (0, 8, 16, ..., 56)", "group"),
    ],
)
def test_an_axis_that_no_mesh_names(monkeypatch, claims, ranks, label, group):
    monkeypatch.setattr(mesh_axis, "_claims", {})
    for name, members in claims.items():
        claim_name(axis_from_ranks(members), name)
    axis = axis_from_ranks(ranks)
    assert (axis_label(axis), axis_argument(axis), group_argument(axis)) == (label, group, group)


@pytest.mark.parametrize("is_named", [True, False])
def test_the_advice_to_sum_a_gradient_runs_as_it_is_written(is_named, monkeypatch):
    monkeypatch.setattr(mesh_axis, "_claims", {})

    def step(call):
        with spmd.typecheck(on_error="collect") as found:
            p = spmd.assert_type(torch.nn.Parameter(torch.ones(2)), {dist.group.WORLD: spmd.R})
            spmd.convert(p.sum(), dist.group.WORLD, src=spmd.R, dst=spmd.P).backward()
            eval(call, {"dist": dist, "mesh": mesh, "p": p})
            torch.optim.SGD([p]).step()
        return found.diagnostics

    with fake_mesh(dp=2) as mesh, enter(current_scope() if is_named else Scope()):
        (error,) = step("None")
        assert ('convert(weight, "dp"' in error.help) == is_named and "default_pg" not in str(error)
        assert error.axis == ("dp" if is_named else repr(spmd.MeshAxis.of(dist.group.WORLD)))
        assert not step(re.search(r"call (.*) before", error.help)[1])
