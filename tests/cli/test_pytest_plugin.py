"""The pytest plugin, in a project of a user's."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import spmd_types as spmd

UNUSED = """
import sys

def test_nothing_is_loaded():
    assert "torch" not in sys.modules
    assert not [name for name in sys.modules if name.startswith("spmd_types._core")]
"""
USED = """
import sys
import pytest

@pytest.mark.spmd(tp=2)
def test_marker():
    import spmd_types as spmd
    assert spmd.is_type_checking()
    assert "cloudpickle" not in sys.modules or "torch._dynamo" in sys.modules

def test_nothing_is_left():
    import torch, spmd_types as spmd
    assert not spmd.is_type_checking() and not torch.distributed.is_initialized()

def test_no_marker(spmd_mesh):
    pass
"""


def test_a_project_pays_only_for_what_it_uses(tmp_path):
    (tmp_path / "test_project.py").write_text(UNUSED + USED)
    environment = {
        **os.environ,
        "PYTHONPATH": str(Path(spmd.__file__).parents[1]),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    command = [sys.executable, "-m", "pytest", "-p", "spmd_types._cli.pytest_plugin", "-q"]
    output = subprocess.run(
        command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300
    ).stdout
    assert "3 passed, 1 error" in output, output
    assert "give the mesh's axes as keywords" in output


@pytest.mark.spmd(dp=2, tp=4, rank=5)
def test_the_fixture_is_the_markers_mesh(spmd_mesh):
    assert spmd_mesh.mesh_dim_names == ("dp", "tp")
    assert tuple(spmd_mesh.get_coordinate()) == (1, 1)
    with pytest.raises(spmd.SpmdTypeError):
        spmd.assert_type(torch.randn(2), spmd.P).exp()


@pytest.mark.spmd(tp=2, local=False)
def test_the_marker_passes_options_to_the_checker():
    x = spmd.assert_type(torch.randn(2, 2), {"tp": spmd.S(1)})
    assert spmd.get_axis_local_type(x.sum(), "tp") is spmd.P


@pytest.mark.parametrize(
    "size", [pytest.param(size, marks=pytest.mark.spmd(tp=size)) for size in (2, 8)]
)
def test_each_parameter_may_have_its_own_mesh(size):
    assert spmd.normalize_axis("tp").size() == size
