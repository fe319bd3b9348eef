import pytest

import spmd_types as spmd
from spmd_types.testing import fake_mesh


@pytest.fixture
def axes():
    """A current mesh with names but no process groups."""
    named = {"dp": (2, 2), "tp": (2, 1), "one": (1, 1)}
    with spmd.set_current_mesh({name: spmd.MeshAxis.of(*of) for name, of in named.items()}):
        yield


@pytest.fixture
def mesh():
    with fake_mesh(dp=2, tp=2, one=1) as mesh:
        yield mesh
