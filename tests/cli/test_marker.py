"""The `spmd` marker and the `spmd_mesh` fixture."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import spmd_types as spmd
from tests.helpers import ROOT


@pytest.mark.spmd(tp=2)
def test_the_marker_alone_turns_checking_on():
    with pytest.raises(spmd.SpmdTypeError, match="SPMD103"):
        spmd.assert_type(torch.randn(4), {"tp": spmd.P}).exp()


@pytest.mark.spmd(dp=2, tp=4, rank=6)
def test_the_fixture_is_the_mesh(spmd_mesh):
    assert spmd_mesh.mesh_dim_names == ("dp", "tp")
    assert tuple(spmd_mesh.get_coordinate()) == (1, 2)


@pytest.mark.spmd(tp=2, local=False)
def test_options_reach_the_checker():
    with pytest.raises(spmd.SpmdTypeError, match="SPMD301"):
        spmd.assert_type(torch.randn(4), {"tp": spmd.V}).exp()


@pytest.mark.parametrize(
    ("spmd_mesh", "size"), [({"tp": 2}, 2), ({"tp": 8}, 8)], indirect=["spmd_mesh"]
)
def test_one_test_for_several_layouts(spmd_mesh, size):
    assert spmd_mesh.size() == size
    assert spmd.is_type_checking()


def test_nothing_is_left_behind():
    assert not spmd.is_type_checking()
    assert not dist.is_initialized()


def test_the_plugin_does_not_import_torch():
    code = "import sys, spmd_types._cli.pytest_plugin; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


@pytest.mark.parametrize("marked", [False, pytest.param(True, marks=pytest.mark.spmd(tp=2)), False])
def test_one_case_may_be_marked(marked):
    assert spmd.is_type_checking() == marked
