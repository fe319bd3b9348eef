import pytest

import spmd_types as spmd
from spmd_types.testing import fake_mesh


@pytest.fixture
def tp():
    """The group of a current mesh with one axis."""
    with fake_mesh(tp=2) as mesh:
        yield mesh.get_group("tp")


@pytest.fixture
def checking(tp):
    with spmd.typecheck(on_error="raise") as findings:
        yield findings


@pytest.fixture
def checking_globally(tp):
    with spmd.typecheck(local=False, on_error="raise") as findings:
        yield findings
