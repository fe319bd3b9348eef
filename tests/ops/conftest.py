import pytest
import torch

import spmd_types as spmd
from spmd_types.testing import fake_mesh


@pytest.fixture
def tp():
    with fake_mesh(tp=2) as mesh:
        yield mesh


@pytest.fixture
def typed():
    """Makes a tensor, of a given shape or given values, with a type on `tp`."""

    def make(value, typ):
        with spmd.no_typecheck():
            tensor = value.clone() if isinstance(value, torch.Tensor) else torch.rand(value)
        spmd.assert_type(tensor, {"tp": typ})
        return tensor

    return make


@pytest.fixture
def type_on():
    """Gives S(dim) where the spec has the axis, and the local type elsewhere."""

    def read(tensor, axis="tp"):
        wanted = spmd.current_mesh_names()[axis]
        for dim, entry in enumerate(spmd.get_partition_spec(tensor) or ()):
            if wanted in (entry if isinstance(entry, tuple) else (entry,)):
                return spmd.S(dim)
        return spmd.maybe_get_axis_local_type(tensor, axis)

    return read
