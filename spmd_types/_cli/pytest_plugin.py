"""The pytest plugin. Every pytest run loads it, so torch is imported only by a test that asks."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

    from .._launch.pool import RankPool

_USAGE = "spmd(dp=2, tp=4, rank=0, local=True, strict_mode='strict')"
_CHECKER_OPTIONS = ("local", "strict_mode", "backward")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", f"{_USAGE}: run the test under typecheck(), as one rank of a fake mesh"
    )


def pytest_itemcollected(item: pytest.Item) -> None:
    names = getattr(item, "fixturenames", None)
    if names is not None and "spmd_mesh" not in names and item.get_closest_marker("spmd"):
        # The cases of one function share the list.
        item.fixturenames = [*names, "spmd_mesh"]  # type: ignore[attr-defined]


@pytest.fixture
def spmd_mesh(request: pytest.FixtureRequest) -> Iterator[DeviceMesh]:
    """The fake mesh of the test's `spmd` marker, made current, with checking on."""
    marker = request.node.get_closest_marker("spmd")
    options: dict[str, Any] = {**(marker.kwargs if marker else {}), **getattr(request, "param", {})}
    if not options or (marker and marker.args):
        pytest.fail(f"give the mesh's axes as keywords: @pytest.mark.{_USAGE}", pytrace=False)
    checking = {name: options.pop(name) for name in _CHECKER_OPTIONS if name in options}
    spmd = importlib.import_module("spmd_types")
    with spmd.testing.fake_mesh(**options) as mesh, spmd.typecheck(**checking):
        yield mesh


@pytest.fixture(scope="session")
def spmd_pool() -> Iterator[Callable[..., RankPool]]:
    """`spmd_pool(world_size, backend="gloo")` is the warm pool that `testing.run` uses too.

    It skips the test if this machine cannot run the backend.
    """
    pools = importlib.import_module("spmd_types._launch.pool")

    def get(world_size: int, backend: str = "gloo") -> RankPool:
        if backend == "nccl" and (reason := pools.why_unavailable(backend, world_size)):
            pytest.skip(reason)
        pool: RankPool = pools.shared_pool(world_size, backend)
        return pool

    yield get
    pools.close_shared_pools()
