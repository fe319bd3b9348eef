"""Ordinary recipes, with the slips that people make in them."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.nn.functional as F
from torch import nn

from tests.verify.steps import average, batches, blocks, ddp, finds, loss_of, mlp, passes, train

MEAN = "the gradient of the mean of the ranks' losses"


@pytest.mark.parametrize("how", ["copied back", "assigned", "factor first", "each its own"])
def test_clipping_out_of_place(how):
    def step(mesh):
        model = mlp()

        def clip():
            average(model.parameters())
            norm = torch.cat([p.grad.flatten() for p in model.parameters()]).norm()
            for p in model.parameters():
                if how == "copied back":
                    p.grad.copy_(p.grad * (0.1 / torch.tensor([norm]).item()))
                elif how == "factor first":
                    p.grad = (0.1 / norm).clamp(max=1) * p.grad
                else:
                    p.grad = p.grad * (0.1 / (norm if how == "assigned" else p.grad.norm()))

        train(model, clip)

    assert passes(step).multiple == f"{MEAN}, apart from clipping"


def test_clamping_out_of_place_is_meant_only_after_the_sum():
    def step(mesh, is_early):
        model = mlp()

        def clamp():
            average(() if is_early else model.parameters())
            for p in model.parameters():
                p.grad = p.grad.clamp(-0.01, 0.01)
            average(model.parameters() if is_early else ())

        train(model, clamp)

    passes(step, False, hints=[620])
    finds(611, step, True, says="before anything that is not linear")


def accumulating(mesh, how):
    model, data = mlp(), batches(4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        for is_last in (False, True):
            if not is_last or how.startswith("cleared"):
                optimizer.zero_grad()
            loss_of(model(next(data))).backward()
            for p in model.parameters():
                if is_last or how == "summed each time":
                    dist.all_reduce(p.grad)
                    p.grad /= 2 + dist.get_rank() * (how == "own count")
                    p.grad *= 1 + (how == "summed each time")
                elif how == "cleared after use":
                    p.grad.norm()
        optimizer.step()


def test_slips_in_accumulation():
    passes(accumulating, "right")
    passes(accumulating, "cleared after use")
    finds(624, accumulating, "cleared", says="1 of 2 backward passes", at="backward()")
    finds(611, accumulating, "summed each time", says=["away from", "after each microbatch"])
    finds(611, accumulating, "own count", says="a number of its own")


def test_ranks_that_skip_different_layers_and_reduce_what_they_have():
    def step(mesh):
        torch.manual_seed(0)
        layers = nn.ModuleList(nn.Linear(6, 6) for _ in range(3))
        train(
            layers,
            lambda: average(p for p in layers.parameters() if p.grad is not None),
            loss=lambda x: loss_of(layers[2](layers[dist.get_rank()](x))),
        )

    finds(611, step, says=["has no gradient on rank", "with zeros"])


def adversarial(mesh, how):
    maker, critic = mlp(3, 8, 6), ddp(mlp(6, 8, 1, seed=1))
    maker = maker if how == "unwrapped" else ddp(maker)
    torch.manual_seed(0 if how == "same noise" else dist.get_rank())
    for_maker, for_critic = (torch.optim.SGD(each.parameters(), 0.1) for each in (maker, critic))
    for x in batches(2):
        fake = maker(torch.randn(4, 3))
        if how != "cleared early":
            for_critic.zero_grad()
        (F.softplus(critic(fake.detach())) + F.softplus(-critic(x))).mean().backward()
        for_critic.step()
        for_critic.zero_grad()
        for_maker.zero_grad()
        F.softplus(-critic(fake)).mean().backward()
        for_maker.step()


def test_a_gan():
    passes(adversarial, "right")
    assert (
        "also receives" in passes(adversarial, "cleared early", hints=[620]).diagnostics[0].message
    )
    finds(616, adversarial, "same noise", at="randn(4, 3)")
    finds(611, adversarial, "unwrapped", says="wrap its model")


def test_a_teacher_that_is_copied_before_the_student_is_broadcast():
    def step(mesh, is_early):
        student = mlp(seed=dist.get_rank())
        early, wrapped = copy.deepcopy(student), ddp(student)
        teacher = (early if is_early else copy.deepcopy(student)).requires_grad_(False)
        train(wrapped, loss=lambda x: F.mse_loss(wrapped(x), teacher(x.flip(1))))

    passes(step, False)
    finds(614, step, True, says="after DDP has wrapped")


@pytest.mark.parametrize("labels", ["same", "own", "cyclic"])
def test_the_same_samples_with_each_ranks_own_augmentation(labels):
    def step(mesh):
        model, targets = ddp(mlp()), torch.Generator()
        targets.manual_seed(dist.get_rank() if labels == "own" else 0)
        starts = iter(range(3))

        def loss(x):
            drawn = torch.randint(4, (16,), generator=targets)
            cyclic = (torch.arange(16) + next(starts)) % 4
            return F.cross_entropy(model(x), cyclic if labels == "cyclic" else drawn)

        train(model, loss=loss, data=batches(rows=32))

    finds(615, step) if labels == "same" else passes(step)


class Routed(nn.Module):
    """One expert on each rank. The bias only decides which tokens go to the first."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.router = nn.Linear(6, 6)
        self.register_buffer("bias", torch.zeros(6))
        self.expert = mlp(6, 8, 6, seed=1 + dist.get_rank())

    def forward(self, x):
        def exchanged(x):
            return funcol.all_to_all_single_autograd(x, None, None, dist.group.WORLD)

        hidden = self.router(x)
        order = (hidden + self.bias).amax(1).argsort()
        return exchanged(self.expert(exchanged(hidden[order])))


def test_a_routers_bias_that_is_balanced_by_each_ranks_own_load():
    def step(mesh, reduces):
        model = Routed()

        def before_step():
            average(model.router.parameters())
            for p in model.expert.parameters():
                p.grad /= 2
            load = torch.arange(6.0) * (dist.get_rank() + 1)
            if reduces:
                dist.all_reduce(load)
            model.bias -= 0.01 * load

        train(model, before_step)

    passes(step, True)
    finds(614, step, False, says="`bias`")


def test_a_constant_gradient_that_is_never_cleared():
    def step(mesh):
        model = ddp(mlp())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for x in batches(2):
            model(x).sum().backward()
            optimizer.step()

    assert (
        finds(611, step, says="zero_grad", wrong="0.weight 0.bias 2.weight 2.bias").multiple is None
    )


def test_shards_that_start_equal_are_not_blamed_for_a_missing_average():
    def step(mesh):
        data = batches(2, part=(mesh.get_local_rank("dp"), 2))
        train(blocks(mesh.get_group("tp"), "equal shards"), data=data)

    finds(611, step, mesh={"dp": 2, "tp": 2}, says="average its gradient", at="optimizer.step")
