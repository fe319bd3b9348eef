"""`testing.run` on real ranks: what goes out, and what comes back."""

import dataclasses
import importlib.util
import os
import sys
import types

import pytest
import torch
import torch.distributed as dist

import spmd_types as spmd
from spmd_types._runtime.functions import registry
from spmd_types.testing import RankPool, run

DP_TP = {"dp": 2, "tp": 2}
TP = {"tp": 2}


def sum_of_ranks(mesh, axis):
    total = torch.tensor(dist.get_rank(), device=mesh.device_type)
    dist.all_reduce(total, group=mesh.get_group(axis))
    return total.item()


def test_results_come_in_rank_order(backend):
    assert run(sum_of_ranks, "tp", mesh=DP_TP, backend=backend) == [1, 1, 5, 5]
    assert run(sum_of_ranks, "dp", mesh=DP_TP, backend=backend) == [2, 4, 2, 4]


def test_one_pool_serves_every_mesh_of_its_size(spmd_pool):
    def look(mesh):
        return os.getpid(), {name: a.size() for name, a in spmd.current_mesh_names().items()}

    square, flat = run(look, mesh=DP_TP), spmd_pool(4).run(look, mesh={"cp": 4})
    assert [pid for pid, _ in square] == [pid for pid, _ in flat]
    assert (square[0][1], flat[0][1]) == (DP_TP, {"cp": 4})


@dataclasses.dataclass
class Pair:
    rank: int
    tensor: torch.Tensor


def test_closures_and_classes_of_a_test_module_travel_both_ways():
    offset = 10
    results = run(lambda mesh: Pair(dist.get_rank() + offset, torch.ones(2**20)), mesh=TP)
    assert [(type(pair), pair.rank) for pair in results] == [(Pair, 10), (Pair, 11)]
    assert results[1].tensor.sum() == 2**20


def test_a_function_may_use_modules_of_a_class_of_their_own():
    def add(mesh):
        return torch.ops.aten.add(torch.ones(()), 2).item(), torch.backends.mkldnn.enabled

    assert run(add, mesh=TP) == [(3, torch.backends.mkldnn.enabled)] * 2


def test_types_travel_with_results():
    def typed(mesh):
        return spmd.assert_type(torch.ones(2), {"tp": spmd.P})

    assert spmd.get_local_type(run(typed, mesh=TP)[0]) == {spmd.MeshAxis.of(2, 1): spmd.P}


@spmd.register_local_autograd_function
class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


def test_a_function_keeps_its_registration():
    def use(mesh):
        x = torch.ones((), requires_grad=True)
        Double.apply(x).backward()
        return Double in registry.local_functions, x.grad.item()

    assert run(use, mesh=TP) == [(True, 2.0)] * 2


@pytest.mark.parametrize("on_path", [True, False])
def test_a_module_is_imported_only_if_it_has_an_import_path(on_path, tmp_path, monkeypatch):
    name = f"travelling_{on_path}"
    file = tmp_path / f"{name}.py"
    file.write_text("import os\nPID = os.getpid()\ndef imported_in(mesh): return PID\n")
    spec = importlib.util.spec_from_file_location(name, file)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    monkeypatch.setitem(sys.modules, name, module)
    if on_path:
        monkeypatch.syspath_prepend(tmp_path)
    assert (run(module.imported_in, mesh=TP)[0] != os.getpid()) == on_path


def test_a_module_that_was_made_at_run_time_travels_by_value(monkeypatch):
    module = types.ModuleType("made_up")
    exec("def double(mesh, n): return 2 * n", vars(module))
    monkeypatch.setitem(sys.modules, "made_up", module)
    assert run(module.double, 3, mesh=TP) == [6, 6]


def test_warm_ranks_follow_the_callers_environment_and_output(tmp_path, monkeypatch, capfd):
    def look(mesh):
        print("hello from", dist.get_rank())
        return os.environ.get("SPMD_TEST_SETTING"), os.getcwd()

    assert run(look, mesh=TP)[0] == (None, os.getcwd())
    monkeypatch.setenv("SPMD_TEST_SETTING", "on")
    monkeypatch.chdir(tmp_path)
    assert run(look, mesh=TP)[0] == ("on", os.getcwd())
    assert capfd.readouterr().out.count("hello from") == 4


def test_generators_differ_by_rank_and_repeat_by_call():
    first, second = (run(lambda mesh: torch.rand(()).item(), mesh=TP) for _ in range(2))
    assert first == second
    assert first[0] != first[1]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda mesh: dist.destroy_process_group(),
        lambda mesh: torch.set_default_device("meta"),
        lambda mesh: torch.set_default_dtype(torch.float64),
        lambda mesh: torch.set_grad_enabled(False) and None,
    ],
)
def test_a_call_does_not_spoil_the_next(spoil):
    def look(mesh):
        return sum_of_ranks(mesh, "tp"), torch.ones(1).tolist(), torch.ones(1).dtype

    run(spoil, mesh=TP)
    assert run(look, mesh=TP)[0] == (1, [1.0], torch.float32)
    assert all(run(lambda mesh: torch.is_grad_enabled(), mesh=TP))


@pytest.mark.parametrize(
    ("fn", "options", "kind", "text"),
    [
        (3, {}, TypeError, "`fn` must be callable"),
        (print, {"mesh": 4}, TypeError, "`mesh` maps axis names"),
        (print, {"mesh": {}}, ValueError, "at least one axis"),
        (print, {"mesh": {"tp": 0}}, ValueError, "size of `tp`"),
        (print, {"mesh": {"tp": 4096}}, ValueError, "from 1 to 128"),
        (print, {"backend": "mpi"}, ValueError, "`backend` must be"),
        (print, {"timeout": 0}, ValueError, "`timeout` must be"),
        (print, {"timeout": float("nan")}, ValueError, "`timeout` must be"),
        (lambda mesh, items=(i for i in ()): 0, {}, TypeError, "cannot be pickled"),
        (lambda mesh: (i for i in ()), {}, TypeError, "the result of `fn` cannot be pickled"),
    ],
)
def test_bad_input_is_refused(fn, options, kind, text):
    with pytest.raises(kind, match=text):
        run(fn, **{"mesh": TP, **options})


def test_a_pool_refuses_a_mesh_of_another_size():
    with RankPool(2) as pool, pytest.raises(ValueError, match="4 ranks, but this pool has 2"):
        pool.run(print, mesh=DP_TP)
