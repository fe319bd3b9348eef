"""What should be equal across ranks, what should differ, and the comparison with one rank."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import spmd_types as spmd
from spmd_types.testing import verify
from tests.verify.steps import (
    TP,
    average,
    batches,
    blocks,
    ddp,
    finds,
    loss_of,
    mlp,
    passes,
    train,
    whole_batches,
)


def test_every_rank_reads_the_same_data():
    finds(615, lambda mesh: train(ddp(mlp()), data=whole_batches()), says="DistributedSampler")


def test_noise():
    def step(mesh, how):
        model = ddp(mlp())
        torch.manual_seed(dist.get_rank() if how == "own" else 0)

        def loss(x):
            if how == "sliced":
                return loss_of(model(x + torch.randn(8, 6).chunk(2)[dist.get_rank()]))
            return loss_of(model(x + torch.randn_like(x)))

        train(model, loss=loss)

    passes(step, "own")
    passes(step, "sliced")
    finds(616, step, "shared", at="randn_like")


def test_the_same_dropout_is_a_hint():
    passes(lambda mesh: train(ddp(mlp().insert(2, nn.Dropout(0.3)))), hints=[617])


@pytest.mark.parametrize("how", ["mean", "tensor", "number", "reweighted", "global"])
def test_divisors(how):
    def step(mesh):
        model = ddp(mlp())
        labels = torch.tensor([[0, 1, 2, 3], [1, -100, -100, -100]])[dist.get_rank()]
        count = (labels >= 0).sum()

        def loss(x):
            if how in ("mean", "reweighted"):
                return F.cross_entropy(model(x), labels) * (count / 2.5 if how != "mean" else 1)
            total = F.cross_entropy(model(x), labels, reduction="sum")
            return total / {"tensor": count, "number": int(count), "global": 2.5}[how]

        train(model, loss=loss)

    if how in ("reweighted", "global"):
        passes(step, reference=False)
    else:
        finds(
            619, step, says="divide by 4 and 1", at="cross_entropy" if how == "mean" else "total /"
        )


@pytest.mark.parametrize("kind", ["buffer", "rebound buffer", "parameter"])
def test_state_that_the_loss_reads(kind):
    class Centred(nn.Module):
        def __init__(self, reduces):
            super().__init__()
            self.body, self.reduces = mlp(), reduces
            zeros = torch.zeros(4)
            self.center = nn.Parameter(zeros, False) if kind == "parameter" else nn.Buffer(zeros)
            self.seen = nn.Buffer(torch.zeros(4))

        def forward(self, x):
            out = self.body(x) - self.center * 2
            mean = out.detach().mean(0)
            self.seen += mean
            if self.reduces:
                dist.all_reduce(mean)
            if kind == "rebound buffer":
                self.center = self.center.lerp(mean, 0.1)
            else:
                self.center.lerp_(mean, 0.1)
            return out

    step = lambda mesh, reduces: train(ddp(Centred(reduces)))  # noqa: E731
    passes(step, True)
    finds(612 if kind == "parameter" else 614, step, False, says=" `center` drift", at="lerp")


class TestReference:
    def test_what_matches(self):
        passes(lambda mesh: train(ddp(mlp())), reference=True)
        step = lambda mesh: train(blocks(mesh.get_group()), data=whole_batches())  # noqa: E731
        passes(step, mesh=TP, reference=True)

    def test_a_sum_where_a_mean_belongs(self):
        def step(mesh):
            model = mlp()
            train(model, lambda: [dist.all_reduce(p.grad) for p in model.parameters()])

        passes(step)
        finds(621, step, reference=True, says="is 2 times what it is on one rank")

    def test_a_softmax_over_each_shard(self):
        def step(mesh):
            model = blocks(mesh.get_group(), activation=lambda x: x.softmax(-1))
            train(model, data=whole_batches())

        passes(step, mesh=TP)
        says = ("another loss", "agrees is that of `1.norm`", "the output of `1` differs")
        finds(621, step, mesh=TP, reference=True, says=says, at="backward()")

    def test_a_scheduler_that_runs_ahead(self):
        def step(mesh, times):
            model = ddp(mlp())
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1 * mesh.size())
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
            for x in batches():
                train(model, optimizer=optimizer, data=[x])
                for _ in range(times or mesh.size()):
                    scheduler.step()

        passes(step, 1, reference=True)
        finds(621, step, None, reference=True, says="at update 2, `lr`")

    def test_weights_are_carried_across(self):
        def step(mesh, factor):
            model = mlp(seed=mesh.size())
            loss = lambda x: loss_of(model(x)) * factor ** (mesh.size() - 1)  # noqa: E731
            train(model, lambda: average(model.parameters()), loss=loss)

        passes(step, 1, reference=True)
        finds(621, step, 3, reference=True, says="3 times")

    @pytest.mark.parametrize("differs", ["data", "labels", "dropout", "batch norm"])
    def test_runs_that_cannot_be_compared_give_a_hint(self, differs):
        def step(mesh):
            extra = {"dropout": nn.Dropout(0.3), "batch norm": nn.BatchNorm1d(8)}
            model = ddp(mlp().insert(2, extra.get(differs, nn.Identity())))
            torch.manual_seed(dist.get_rank() + 1)
            data = [torch.randn(4, 6) for _ in range(2)] if differs == "data" else None
            noise = lambda x: torch.randn(len(x), 4) if differs == "labels" else 0  # noqa: E731
            train(model, loss=lambda x: loss_of(model(x) + noise(x)), data=data)

        passes(step, reference=True, hints=[622])


def test_by_default_errors_are_raised_and_warnings_shown():
    with pytest.raises(
        spmd.SpmdTypeError, match="4 trained parameters on 2 ranks: 4 wrong"
    ) as caught:
        verify(lambda mesh: train(mlp()), mesh={"dp": 2})
    assert caught.value.diagnostic.code == "SPMD611" and isinstance(caught.value, AssertionError)
    with pytest.warns(spmd.SpmdTypeWarning, match="SPMD615"):
        verify(lambda mesh: train(ddp(mlp()), data=whole_batches()), mesh={"dp": 2})


def test_the_step_computes_the_same_bits(tmp_path):
    def step(mesh, name):
        model = ddp(mlp().insert(2, nn.Dropout(0.3)))
        train(model, optimizer=torch.optim.AdamW(model.parameters()))
        torch.save(model.state_dict(), tmp_path / f"{name}{dist.get_rank()}")

    spmd.testing.run(step, "plain", mesh={"dp": 2})
    verify(step, "taped", mesh={"dp": 2})
    plain, taped = (torch.load(tmp_path / f"{name}1") for name in ("plain", "taped"))
    torch.testing.assert_close(taped, plain, rtol=0, atol=0)


def with_own_offset(mesh, scale, is_declared=False):
    model = ddp(mlp())
    torch.manual_seed(dist.get_rank())
    offset = nn.Parameter(torch.randn(4))
    offset.register_hook(lambda grad: grad * scale)
    if is_declared:
        spmd.assert_type(offset, {mesh.get_group(): spmd.V})
    optimizer = torch.optim.SGD([*model.parameters(), offset], lr=0.1)
    train(model, loss=lambda x: loss_of(model(x) + offset), optimizer=optimizer)


def test_a_parameter_that_each_rank_draws_and_trains_for_itself():
    finds(611, with_own_offset, 1, says=["inside DDP", "divide its gradient by 2"], wrong="offset")
    finds(623, with_own_offset, 0.5, says="their own `offset`", at="torch.randn(4)")
    passes(with_own_offset, 0.5, True)
