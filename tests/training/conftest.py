import contextlib

import pytest

import spmd_types as spmd
from spmd_types.testing import fake_mesh


@pytest.fixture
def mesh():
    with fake_mesh(dp=2, tp=2) as device_mesh:
        yield device_mesh


@pytest.fixture
def refused():
    """`with refused(code):` expects that error, or none if `code` is None."""

    @contextlib.contextmanager
    def expecting(code, match=None):
        if code is None:
            yield
            return
        with pytest.raises(spmd.SpmdTypeError, match=match) as caught:
            yield
        assert caught.value.diagnostic.code == code, str(caught.value)

    return expecting
