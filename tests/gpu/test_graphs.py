"""Types and the verdict under CUDA graphs."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn

import spmd_types as spmd
from spmd_types import P, R, V
from spmd_types.testing import fake_mesh
from tests.gpu.graphs import capture, make_graphed, side_stream


class Trainer:
    def __init__(self, group, device):
        self.group, self.device = group, device
        self.model = spmd.annotate(nn.Linear(4, 1, bias=False), {"*": {"dp": R}}).to(device)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1)
        self.x = spmd.assert_type(torch.randn(8, 4, device=device), {"dp": V})

    def backward(self):
        loss = spmd.reinterpret(self.model(self.x).sum(), "dp", src=V, dst=P)
        loss.backward()
        return loss.detach()

    def reduce(self):
        dist.all_reduce(self.model.weight.grad, group=self.group)

    def clear(self):
        self.optimizer.zero_grad(set_to_none=False)

    def warm_up(self):
        with side_stream(self.device):
            self.backward()
            self.reduce()
            self.optimizer.step()
            self.clear()


@pytest.fixture
def trainer(device):
    with fake_mesh(dp=2) as mesh:
        made = Trainer(mesh.get_group("dp"), device)
        with side_stream(device):  # Libraries set themselves up at their first call.
            made.model(made.x).sum().backward()
        made.optimizer.zero_grad()
        yield made


def outcome(found):
    (parameter,) = found.summary.parameters.parameters
    return [each.code for each in found.diagnostics], parameter.standing.name.lower()


def test_a_replay_computes_what_the_capture_did_not(trainer):
    with capture(trainer.device) as graph:
        trainer.model(trainer.x).sum().backward()
    gradient = trainer.model.weight.grad
    version = gradient._version
    for _ in range(2):
        trainer.x.normal_()
        graph.replay()
        torch.testing.assert_close(gradient[0], trainer.x.sum(0))
    assert gradient._version == version


@pytest.mark.parametrize("accumulates", [False, True])
@pytest.mark.parametrize(
    ("sums", "expected"),
    [
        ((1, 1, 1), ([], "verified")),
        ((1, 0, 1), (["SPMD201"], "wrong")),
        ((1, 2, 1), (["SPMD111"], "unknown")),
    ],
)
def test_each_replay_leaves_a_gradient_to_be_summed(trainer, accumulates, sums, expected):
    with spmd.typecheck(on_error="collect") as found:
        if accumulates:
            trainer.warm_up()
        with capture(trainer.device) as graph:
            loss = trainer.backward()
        for count in sums:
            for _ in range(1 + accumulates):
                graph.replay()
            dist.all_reduce(loss, group=trainer.group)
            for _ in range(count):
                trainer.reduce()
            trainer.optimizer.step()
            if accumulates:
                trainer.clear()
    assert outcome(found) == expected
    with spmd.typecheck(on_error="collect") as without_graphs:
        for count in sums:
            trainer.optimizer.zero_grad()
            trainer.backward()
            for _ in range(count):
                trainer.reduce()
            trainer.optimizer.step()
    assert outcome(without_graphs) == expected


def test_a_graph_outlasts_its_block(trainer):
    with spmd.typecheck(), capture(trainer.device) as graph:
        trainer.backward()
    for _ in range(2):
        with spmd.typecheck(on_error="collect") as found:
            graph.replay()
            trainer.reduce()
            trainer.optimizer.step()
        assert outcome(found) == ([], "verified")


def test_a_replay_that_adds_to_a_summed_gradient_is_not_verified(trainer):
    with spmd.typecheck(on_error="collect") as found:
        trainer.warm_up()
        with capture(trainer.device) as graph:
            trainer.backward()
        for _ in range(2):
            graph.replay()
            trainer.reduce()
            trainer.optimizer.step()
    assert outcome(found) == ([], "unknown")
    assert "types are not those that it was captured with" in str(found.summary)


@pytest.mark.parametrize("sums", [True, False])
@pytest.mark.parametrize("warms_up", [True, False])
def test_a_sum_between_two_graphs_is_not_missed_in_the_second_capture(trainer, sums, warms_up):
    with spmd.typecheck(on_error="collect") as found:
        if warms_up:
            trainer.warm_up()
        with capture(trainer.device) as backward:
            trainer.backward()
        with capture(trainer.device) as update:
            trainer.optimizer.step()
            trainer.clear()
        for _ in range(2):
            backward.replay()
            if sums:
                trainer.reduce()
            update.replay()
    assert outcome(found) == ([], "unknown")


@pytest.mark.parametrize("is_paused", [False, True])
def test_a_capture_that_was_not_checked_leaves_all_unknown(trainer, is_paused):
    with contextlib.ExitStack() as stack:
        if is_paused:
            stack.enter_context(spmd.typecheck())
            stack.enter_context(spmd.no_typecheck())
        with capture(trainer.device) as graph:
            loss = trainer.backward()
    with spmd.typecheck("permissive", on_error="collect") as found:
        for _ in range(3):
            graph.replay()
            dist.all_reduce(loss, group=trainer.group)
            dist.all_reduce(trainer.model.weight.grad.data, group=trainer.group)
            trainer.optimizer.step()
    assert outcome(found) == ([], "unknown")


@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.usefixtures("own_optimizers")
def test_coming_back_to_a_graph_raises_no_false_alarm(trainer, steps):
    with spmd.typecheck("permissive", on_error="collect", steps=steps, every=2) as found:
        for _ in range(2):
            trainer.warm_up()
        with capture(trainer.device) as graph:
            trainer.backward()
        for _ in range(6):
            graph.replay()
            trainer.reduce()
            trainer.optimizer.step()
            trainer.clear()
    assert outcome(found) == ([], "verified")
    assert any("a CUDA graph is replayed" in each.reason for each in found.summary.unverified)


def test_a_graphed_module_is_unknown_and_not_refused(trainer):
    with spmd.typecheck(on_error="collect") as found:
        trainer.model = make_graphed(trainer.model, trainer.x)
        for _ in range(2):
            trainer.optimizer.zero_grad()
            trainer.backward()
            trainer.reduce()
            trainer.optimizer.step()
    assert outcome(found) == ([], "unknown")
    assert "make_graphed_callables" in str(found.summary.parameters.warning())


def test_checking_may_end_during_a_capture(trainer):
    with contextlib.ExitStack() as checking:
        checking.enter_context(spmd.typecheck())
        with capture(trainer.device):
            trainer.backward()
            checking.close()
    assert not torch._C._len_torch_dispatch_stack()
    assert not hasattr(torch.cuda.CUDAGraph.replay, "__wrapped__")


@pytest.mark.usefixtures("own_optimizers")
def test_checking_does_not_leave_during_a_capture(trainer):
    with spmd.typecheck(on_error="collect", steps=2) as found:
        trainer.warm_up()
        with capture(trainer.device):
            trainer.backward()
            trainer.reduce()
            trainer.optimizer.step()
            assert spmd.is_type_checking()
        trainer.optimizer.zero_grad()
        trainer.warm_up()
        assert not spmd.is_type_checking()
    assert outcome(found) == ([], "verified")
