import subprocess
import sys
import threading

import pytest
import torch

import spmd_types as spmd
from spmd_types import P, V
from tests.helpers import refused


class Counting:
    """A backend that counts the graphs it is given, and their runs."""

    def __init__(self):
        self.graphs = self.runs = 0

    def __call__(self, graph, inputs):
        self.graphs += 1

        def run(*args):
            self.runs += 1
            return graph(*args)

        return run


@pytest.fixture
def backend():
    torch.compiler.reset()
    return Counting()


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("when", ["before", "inside", "in place"])
def test_a_compiled_model_is_checked(mesh, typed, types, backend, fullgraph, when):
    model, options = torch.nn.Sequential(torch.nn.Tanh()), {"fullgraph": fullgraph}
    x = typed(3, dp=V)
    if when == "before":
        model = torch.compile(model, backend=backend, **options)
        model(x)
    elif when == "in place":
        model = type("Model", (torch.nn.Module,), {"forward": lambda self, x: x.tanh()})()
        model.compile(backend=backend, **options)
    runs = backend.runs
    with spmd.typecheck():
        if when == "inside":
            model = torch.compile(model, backend=backend, **options)
        assert types(model(x)) == "V R"
        with refused("SPMD103"):
            model(typed(3, tp=P))
        with spmd.no_typecheck():
            model(typed(3, tp=P))
    assert backend.runs == runs
    torch.testing.assert_close(model(x), x.tanh())
    assert (backend.graphs, backend.runs) == (1, runs + 1)


def test_other_threads_go_on_compiling(local, backend):
    @torch.compile(backend=backend, fullgraph=True)
    def work(x):
        return torch.vmap(torch.func.grad(lambda row: row.sin().sum()))(x)

    results = []
    thread = threading.Thread(target=lambda: results.append(work(torch.zeros(2, 3)).tolist()))
    thread.start()
    thread.join()
    assert results == [[[1.0] * 3] * 2]
    assert backend.runs == 1


def test_a_stance_set_inside_the_block_outlasts_it(mesh, backend):
    work = torch.compile(lambda x: x + 1, backend=backend)
    try:
        with spmd.typecheck():
            torch.compiler.set_stance("force_eager")
        work(torch.ones(1))
        assert backend.runs == 0
    finally:
        torch.compiler.set_stance("default")
    work(torch.ones(1))
    assert backend.runs == 1


def test_cond_in_a_compiled_function(local, typed, types, backend):
    @torch.compile(backend=backend, fullgraph=True)
    def work(x):
        return torch.cond(torch.tensor(True), lambda: x * 2, lambda: x.exp())

    assert types(work(typed(3, dp=V))) == "V R"
    with refused("SPMD103"):
        work(typed(3, dp=P))


FIRST_IMPORT = """
import sys, torch, spmd_types as spmd

def work(x):
    return torch.vmap(torch.func.grad(lambda row: (row * row).sum()))(x)

x = torch.ones(2, 3)
with spmd.set_current_mesh({"tp": spmd.MeshAxis.of(2, 1)}), spmd.typecheck():
    spmd.assert_type(x, {"tp": spmd.P})
    x * 2
    assert "torch._dynamo" not in sys.modules
    try:
        torch.compile(lambda x: x.exp(), backend="eager", fullgraph=True)(x)
    except spmd.SpmdTypeError as error:
        print(error.diagnostic.code)
    torch.cond(torch.tensor(True), lambda: x * 2, lambda: x * 3)
print(torch.compile(work, backend="eager", fullgraph=True)(x).sum().item())
"""


def test_dynamo_may_first_be_imported_inside_the_block():
    done = subprocess.run([sys.executable, "-c", FIRST_IMPORT], capture_output=True, text=True)
    assert done.stdout.split() == ["SPMD103", "12.0"], done.stderr
