"""What an observer hears of modules, and the names that it can give them."""

import gc
import threading

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

import spmd_types as spmd
from spmd_types import V
from spmd_types._checker.context import Checking
from spmd_types._checker.events import Observer
from spmd_types._checker.modules import ModuleTree, model_around, running_module
from spmd_types._checker.session import CheckingSession
from spmd_types._runtime.scope import current_scope
from tests.checker.helpers import on_tp, typed


class Listener(Observer):
    def __init__(self):
        self.tree, self.events = ModuleTree(), []

    def before_module(self, call):
        if call.module not in self.tree:
            self.tree.add(model_around(call.module))
        self.events.append(("enter", self.tree.path_of(call.module)))

    def after_module(self, call):
        self.events.append(("leave", self.tree.path_of(call.module)))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.Tanh())

    def forward(self, x):
        return self.layers(x)


ONE_CALL = [
    *(("enter", ""), ("enter", "layers"), ("enter", "layers.0"), ("leave", "layers.0")),
    *(("enter", "layers.1"), ("leave", "layers.1"), ("leave", "layers"), ("leave", "")),
]


def heard_by(*observers):
    return Checking("permissive", observers=lambda: observers)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_each_call_is_entered_and_left(tp, is_compiled):
    model, listener = Model(), Listener()
    if is_compiled:
        model.compile(backend="eager")
    with heard_by(listener):
        model(torch.ones(4))
    assert listener.events == ONE_CALL
    assert (model._compiled_call_impl is not None) == is_compiled


def test_a_model_is_found_from_a_method_other_than_its_call(tp):
    model, listener = Model(), Listener()
    with heard_by(listener):
        model.forward(torch.ones(4))
    assert listener.events == ONE_CALL[1:-1]
    assert listener.tree.roots == [model]


def test_a_call_that_raises_is_left(tp):
    model, listener = Model(), Listener()
    with heard_by(listener), pytest.raises(RuntimeError, match="shapes"):
        model(torch.ones(2, 5))
    assert listener.events == ONE_CALL[:4] + ONE_CALL[-2:]
    assert running_module() is None


def test_another_thread_is_not_heard(tp):
    listener = Listener()
    with heard_by(listener):
        thread = threading.Thread(target=Model(), args=(torch.ones(4),))
        thread.start()
        thread.join()
    assert listener.events == []


def test_inputs_are_prepared_before_any_observer_sees_them(tp):
    seen = []

    class Reads(Observer):
        def before_module(self, call):
            seen.append(on_tp(call.args[0]))

    class Prepares(Observer):
        def prepare_module(self, call):
            call.args = [typed(V)]

    with heard_by(Reads(), Prepares()):
        assert on_tp(nn.Tanh()(torch.ones(4))) is V
    assert seen == [V]


def test_modules_are_patched_only_while_someone_listens(tp):
    before = nn.Module._call_impl
    with heard_by(Observer()):
        outside = nn.Module._call_impl  # An integration that is loaded may listen.
        with heard_by(Listener()):
            assert nn.Module._call_impl is not before
        assert nn.Module._call_impl is outside
    assert nn.Module._call_impl is before


WRAPPERS = {
    "ddp": DistributedDataParallel,
    "compile": torch.compile,
    "checkpoint": checkpoint_wrapper,
    "compile of ddp": lambda model: torch.compile(DistributedDataParallel(model)),
    "fsdp1": lambda model: FullyShardedDataParallel(model, device_id=torch.device("cpu")),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_names_are_free_of_wrappers(tp, wrap):
    found = []

    class Namer(Listener):
        def on_op(self, name, operands, outputs):
            if name == "linear":
                found.append(self.tree.path_of(running_module()))
                found.extend(map(self.tree.path_of_tensor, operands))

    model = Model()
    model.layers[0] = checkpoint_wrapper(model.layers[0])
    with heard_by(Namer()):
        wrap(model)(torch.ones(4))
    assert found == ["layers.0", None, "layers.0.weight", "layers.0.bias"]


def test_a_child_that_happens_to_be_called_module_keeps_its_name():
    model, tree = nn.ModuleDict({"module": nn.Linear(2, 2)}), ModuleTree()
    tree.add(model)
    assert tree.path_of_tensor(model["module"].weight) == "module.weight"


def test_a_part_stops_being_a_root_and_nothing_is_kept_alive():
    model, tree = Model(), ModuleTree()
    layers = model.layers
    tree.add(layers)
    tree.add(model)
    assert (tree.roots, tree.name_of(layers[0])) == ([model], "layers.0")
    del model
    gc.collect()
    assert tree.roots == [] and layers not in tree


def test_only_those_who_listen_to_collectives_turn_off_their_shortcut(tp, monkeypatch):

    class Counter(Observer):
        calls = 0

        def before_collective(self, collective):
            self.calls += 1

    def slow_calls(observer):
        with heard_by(observer):
            spmd.all_reduce(typed(spmd.P), "tp", dst=spmd.R)
            slow.clear()
            spmd.all_reduce(typed(spmd.P), "tp", dst=spmd.R)
        return len(slow)

    slow, check = [], CheckingSession._check_move
    monkeypatch.setattr(CheckingSession, "_check_move", lambda *a: slow.append(a) or check(*a))
    counter = Counter()
    assert (slow_calls(Listener()), slow_calls(counter), counter.calls) == (0, 1, 2)

    class HearsOnce(Counter):
        def wants(self, event):
            return not self.calls and super().wants(event)

        def before_collective(self, collective):
            self.calls += 1
            current_scope().session.ask_again()

    once = HearsOnce()
    with heard_by(once):
        for _ in range(3):
            slow.clear()
            spmd.all_reduce(typed(spmd.P), "tp", dst=spmd.R)
    assert (len(slow), once.calls) == (0, 1)


def test_a_body_that_dynamo_traces_may_call_a_module(tp):
    model, x = Model(), torch.ones(4)
    with heard_by(Listener()):
        y = torch.cond(torch.tensor(True), model, torch.sin, (x,))
    assert torch.allclose(y, model(x))
