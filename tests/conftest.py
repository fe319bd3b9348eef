"""Fixtures for the whole suite. Tests on real ranks call `spmd_types.testing.run`."""

import importlib.util
import os

import pytest
from hypothesis import settings

from spmd_types._cli.main import main
from spmd_types.testing import fake_mesh
from tests.helpers import ROOT, Ran

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")

# The entry point has this name too, so pytest loads it once, installed or not.
pytest_plugins = ["spmd_types._cli.pytest_plugin"]


def pytest_addoption(parser):
    meaning = "run backward on one of autograd's threads, as a GPU does"
    parser.addoption("--backward-thread", action="store_true", help=meaning)


def pytest_configure(config):
    startup = ROOT / "tests" / "gpu" / "startup"
    path = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    if config.getoption("--backward-thread") and str(startup) not in path:
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(startup), *path]))
        spec = importlib.util.spec_from_file_location("startup", startup / "sitecustomize.py")
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


@pytest.fixture(params=["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
def backend(request):
    """Each backend that can run four ranks here."""
    pools = importlib.import_module("spmd_types._launch.pool")
    if reason := pools.why_unavailable(request.param, 4):
        pytest.skip(reason)
    return request.param


@pytest.fixture
def mesh():
    with fake_mesh(dp=2, tp=2) as mesh:
        yield mesh


@pytest.fixture
def cli(tmp_path, monkeypatch, capfd):
    """Run `spmd-types` in an empty repository, after writing the files given."""
    (tmp_path / ".git").mkdir()
    monkeypatch.chdir(tmp_path)

    def run(*arguments, files=()):
        for name, text in dict(files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as stop:
            status = stop.code
        return Ran(status, *capfd.readouterr())

    return run


@pytest.fixture
def own_optimizers(monkeypatch):
    """Hide those that other tests have left alive, for which a first step would wait."""
    from torch.optim import Optimizer

    from spmd_types._checker.schedule import schedule

    made, make, find = set(), Optimizer.__init__, schedule.live_objects

    def note(optimizer, *args, **kwargs):
        made.add(id(optimizer))
        make(optimizer, *args, **kwargs)

    monkeypatch.setattr(Optimizer, "__init__", note)
    monkeypatch.setattr(
        schedule, "live_objects", lambda cls: [x for x in find(cls) if id(x) in made]
    )
