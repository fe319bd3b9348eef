"""Updates that never reach the model, and scripts that only look as if theirs did not."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.verify.steps import average, batches, finds, loss_of, mlp, named, passes


def gradients_of(model):
    """Each time, the model has the averaged gradient of another batch."""
    for at, x in enumerate(batches(4)):
        model.zero_grad()
        loss_of(model(x)).backward()
        average(model.parameters())
        yield at


def values_of(model):
    return [p.detach().clone() for p in model.parameters()]


def assign(model, values):
    for p, value in zip(model.parameters(), values, strict=True):
        p.data.copy_(value)


@pytest.mark.parametrize("when", ["after the step", "in the step", "by hand"])
def test_weights_that_are_broadcast_from_a_rank_that_does_not_update_them(when):
    def step(mesh, sources):
        model = mlp()
        own = list(model.parameters())[dist.get_rank() :: 2]

        def share():
            for p, source in zip(model.parameters(), sources, strict=True):
                dist.broadcast(p.data, source)

        optimizer = None if when == "by hand" else torch.optim.AdamW(own)
        if when == "in the step":
            optimizer.register_step_post_hook(lambda *_: share())
        for _ in gradients_of(model):
            for p in () if optimizer else own:
                p.data.sub_(p.grad, alpha=0.1)
            if optimizer:
                optimizer.step()
            if when != "in the step":
                own[0].data.norm()
                share()

    passes(step, [0, 1, 0, 1])
    finds(625, step, [0] * 4, says="on rank 1", at="dist.broadcast", wrong="0.bias 2.bias")


@pytest.mark.parametrize("starts_from_master", [False, True])
def test_a_master_copy_that_is_never_copied_back(starts_from_master):
    def step(mesh):
        model = mlp()
        masters = [nn.Parameter(each) for each in values_of(model)]
        if starts_from_master:
            assign(model, [each.data for each in masters])
        optimizer = torch.optim.Adam(masters)
        for _ in gradients_of(model):
            for master, p in zip(masters, model.parameters(), strict=True):
                master.grad = p.grad.clone()
            optimizer.step()

    result = finds(625, step, says=("never reach the model", "`0.weight`"))
    assert result.parameters.counts() == {"trained": 4, "verified": 0, "wrong": 4, "unknown": 0}


@pytest.mark.parametrize("how", ["no rate", "restored once", "swapped", "lookahead", "clamped"])
def test_updates_that_are_undone_on_purpose(how):
    def step(mesh):
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1 * (how != "no rate"))
        slow = values_of(model)
        for at in gradients_of(model):
            optimizer.step()
            if how == "restored once" and at == 0:
                assign(model, slow)
            elif how == "swapped":
                fast = values_of(model)
                assign(model, slow)
                assign(model, fast)
            for p, old in zip(model.parameters(), slow, strict=True):
                if how == "lookahead":
                    p.data.copy_(old.lerp_(p.data, 0.5))
                elif how == "clamped":
                    p.data.clamp_(old, old)

    passes(step)


def test_an_ascent_that_a_forward_reads_before_it_is_undone():
    def step(mesh):
        model = mlp()
        ascent = torch.optim.SGD(model.parameters(), lr=0.01, maximize=True)
        descent = torch.optim.SGD(model.parameters(), lr=0.1)
        kept = None
        for at in gradients_of(model):
            if at % 2:
                assign(model, kept)
                descent.step()
            else:
                kept = values_of(model)
                ascent.step()

    passes(step)


def test_updates_that_are_too_small_for_the_models_dtype():
    def step(mesh):
        model = mlp().bfloat16()
        model.register_forward_pre_hook(lambda module, args: args[0].bfloat16())
        masters = [nn.Parameter(each.float()) for each in values_of(model)]
        optimizer = torch.optim.Adam(masters, lr=1e-7)
        for _ in gradients_of(model):
            for master, p in zip(masters, model.parameters(), strict=True):
                master.grad = p.grad.float()
            optimizer.step()
            assign(model, [each.data for each in masters])

    passes(step, widen=False)


def test_updates_that_are_read_and_then_undone_are_unknown():
    def step(mesh):
        model = mlp()
        optimizer, start, moves = torch.optim.SGD(model.parameters()), values_of(model), []
        for _ in gradients_of(model):
            optimizer.step()
            moves.append(values_of(model))
            assign(model, start)

    assert len(named(finds(706, step, says="read, and then undone"), "UNKNOWN")) == 4


@pytest.mark.parametrize("period", [1, 2])
def test_an_outer_optimizer_is_unknown_for_what_it_is(period):
    def step(mesh):
        model = mlp()
        copies = [each.requires_grad_() for each in values_of(model)]
        inner, outer = torch.optim.Adam(model.parameters()), torch.optim.SGD(copies, 0.7)
        for at in gradients_of(model):
            inner.step()
            if (at + 1) % period == 0:
                for copy, p in zip(copies, model.parameters(), strict=True):
                    copy.grad = copy.data - p.data
                outer.step()
                assign(model, [each.data for each in copies])

    result = finds(706, step, says="a rule of its own")
    assert result.parameters.counts() == {"trained": 8, "verified": 4, "wrong": 0, "unknown": 4}
