"""Fixtures for the whole suite. Tests on real ranks call `spmd_types.testing.run`."""

import importlib

import pytest
from hypothesis import settings

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")

# The entry point has this name too, so pytest loads it once, installed or not.
pytest_plugins = ["spmd_types._cli.pytest_plugin"]


@pytest.fixture(params=["gloo", "nccl"])
def backend(request):
    """Each backend that can run four ranks here."""
    pools = importlib.import_module("spmd_types._ranks.pool")
    if reason := pools.why_unavailable(request.param, 4):
        pytest.skip(reason)
    return request.param
