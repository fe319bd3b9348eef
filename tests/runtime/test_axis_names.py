import pytest

from spmd_types._core import mesh_axis
from spmd_types._core.mesh_axis import axis_from_ranks, axis_name, claim_name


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
