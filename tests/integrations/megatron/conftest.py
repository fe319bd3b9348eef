import contextlib
import importlib
import warnings

import pytest

from spmd_types._runtime.mesh.fake import fake_process_group
from tests.helpers import ROOT

CLIENTS = ROOT / "clients"


@pytest.fixture(autouse=True)
def core(monkeypatch):
    """Imports a module of megatron-core. Doing so at collection would slow every run."""
    monkeypatch.syspath_prepend(CLIENTS)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That Apex and Transformer Engine are missing.
        pytest.importorskip("megatron.core", reason="megatron-core is not installed")
        yield lambda name: importlib.import_module(f"megatron.core.{name}")


@pytest.fixture
def gpt(core):
    return importlib.import_module("megatron_gpt")


@pytest.fixture
def world(core, gpt):
    """`world(size)` makes this process one rank of a fake group, with stand-ins for CUDA."""
    with contextlib.ExitStack() as stack:

        def start(size, rank=0):
            stack.enter_context(fake_process_group(rank, size))
            stack.enter_context(gpt.on_cpu())
            stack.callback(core("parallel_state").destroy_model_parallel)

        yield start


@pytest.fixture
def tp(core, world):
    world(2)
    core("parallel_state").initialize_model_parallel(2, create_gloo_process_groups=False)
    return core("parallel_state").get_tensor_model_parallel_group()
