"""Copies of one model: each fault beside its correct form."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard

from tests.infer.inferring import doubts, finds, named, passes
from tests.verify.steps import average, batches, ddp, loss_of, mlp, train

ALL = "0.weight 0.bias 2.weight 2.bias"


def by_hand(mesh, reduce=average, seed=lambda: 0, **options):
    model = mlp(seed=seed())
    train(model, lambda: reduce(list(model.parameters())), **options)


def in_one_bucket(parameters):
    flat = torch.cat([each.grad.flatten() for each in parameters]) / 2
    dist.all_reduce(flat)
    for each, part in zip(parameters, flat.split([x.numel() for x in parameters]), strict=True):
        each.grad.copy_(part.view_as(each))


@pytest.mark.parametrize("reduce", [average, in_one_bucket])
def test_reductions_by_hand(reduce):
    passes(by_hand, reduce)
    finds(611, by_hand, lambda own: reduce(own[:-1]), wrong="2.bias", says="`dp`", at=".step()")


def test_weights_that_start_unequal():
    finds(613, by_hand, average, dist.get_rank, wrong=ALL)
    finds(623, by_hand, lambda own: None, dist.get_rank)


def test_a_sum_among_means():
    def reduce(own):
        average(own[1:])
        dist.all_reduce(own[0].grad)

    finds(611, by_hand, reduce, wrong="0.weight", says="2 times the multiple")


@pytest.mark.parametrize("wrap", [ddp, fully_shard])
def test_a_parameter_outside_the_wrapper(wrap):
    def step(mesh, is_averaged):
        model, gain = wrap(mlp()), nn.Parameter(torch.ones(4))
        optimizer = torch.optim.AdamW([*model.parameters(), gain], foreach=False)
        train(
            model,
            lambda: average([gain] * is_averaged),
            loss=lambda x: loss_of(model(x) * gain),
            optimizer=optimizer,
        )

    passes(step, True)
    finds(611, step, False, wrong="gain", says="make it a parameter")


def test_gradients_that_are_never_cleared_or_are_summed_twice():
    def step(mesh, op, clears):
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters())
        for at, x in enumerate(batches(4)):
            loss_of(model(x)).backward()
            for each in model.parameters():
                dist.all_reduce(each.grad, op)
            if at % 2:
                optimizer.step()
                if clears:
                    optimizer.zero_grad(set_to_none=False)

    passes(step, dist.ReduceOp.AVG, True)
    finds(611, step, dist.ReduceOp.SUM, True, says="summed again", wrong=ALL)
    finds(611, step, dist.ReduceOp.AVG, False, says="zero_grad", wrong=ALL)


@pytest.mark.parametrize("as_number", [False, True])
def test_clipping_before_the_reduction(as_number):
    def clip(own):
        if as_number:
            norm = torch.cat([each.grad.flatten() for each in own]).norm().item()
            for each in own:
                each.grad.mul_(0.01 / norm)
        else:
            nn.utils.clip_grad_norm_(own, 0.01)

    passes(by_hand, lambda own: (average(own), clip(own)))
    finds(611, by_hand, lambda own: (clip(own), average(own)), says="factor that differs")


def test_an_owner_that_updates_its_rows_by_hand():
    def step(mesh, gathers):
        torch.manual_seed(0)
        model = nn.Linear(6, 4, bias=False)
        for x in batches():
            loss_of(model(x)).backward()
            with torch.no_grad():
                mine, share = model.weight.chunk(2)[dist.get_rank()], torch.empty(2, 6)
                dist.reduce_scatter(share, list(model.weight.grad.chunk(2)))
                mine.sub_(0.1 * share)
                if gathers:
                    dist.all_gather(list(model.weight.chunk(2)), mine.clone())
            model.zero_grad()

    passes(step, True)
    finds(612, step, False, wrong="weight", at="mine.sub_")


def test_ranks_that_read_the_same_data():
    finds(615, lambda mesh: by_hand(mesh, data=batches(part=(0, 2))))


@pytest.mark.parametrize(
    ("noisy", "code"), [(lambda x: x + torch.randn_like(x), 616), (F.dropout, 617)]
)
def test_ranks_that_draw_the_same_noise(noisy, code):
    def step(mesh, offset):
        model = ddp(mlp())
        torch.manual_seed(5 + offset * dist.get_rank())
        train(model, loss=lambda x: loss_of(model(noisy(x))))

    passes(step, 1)
    finds(code, step, 0)


def test_a_buffer_that_each_rank_updates():
    def step(mesh, is_averaged):
        inner = nn.Sequential(mlp(), nn.BatchNorm1d(4))
        inner.register_buffer("centre", torch.zeros(4))
        model = ddp(inner)

        def loss(x):
            output = model(x)
            value, mean = loss_of(output - inner.centre), output.detach().mean(0)
            if is_averaged:
                dist.all_reduce(mean)
            inner.centre.lerp_(mean, 0.1)
            return value

        train(model, loss=loss)

    passes(step, True)
    finds(614, step, False, says="`centre` would", at="lerp_")


def test_a_step_or_a_rate_that_depends_on_a_ranks_own_loss():
    def step(mesh, use, is_averaged):
        model = ddp(mlp())
        optimizer = torch.optim.SGD(model.parameters())
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
        for x in batches():
            optimizer.zero_grad()
            loss = loss_of(model(x))
            loss.backward()
            seen = loss.detach().clone()
            if is_averaged:
                dist.all_reduce(seen)
            value = seen.item()
            if use == "condition" and value > 1e9:
                continue
            optimizer.step()
            if use == "rate":
                plateau.step(value)

    for use in ("condition", "rate"):
        passes(step, use, True)
    doubts(step, "condition", False, says="whether the step is made", unknown=ALL)
    finds(612, step, "rate", False, says="learning rate", wrong=ALL)


def test_a_gather_that_autograd_does_not_see():
    def step(mesh, keeps_own):
        model = mlp()

        def loss(x):
            mine, gain = model(x), torch.ones(4, requires_grad=True)
            parts = [torch.zeros_like(mine) for _ in range(2)]
            dist.all_gather(parts, mine)
            return loss_of((mine if keeps_own else gain) @ torch.cat(parts).T)

        train(model, lambda: average(model.parameters() if keeps_own else ()), loss=loss)

    doubts(step, True, says="autograd does not see", unknown=ALL)
    finds(611, step, False, says="no gradient", at="all_gather", wrong=ALL)


@pytest.mark.parametrize("momentum", [0, 0.9])
def test_an_update_by_hand_whose_gradients_are_not_cleared(momentum):
    def step(mesh, clears):
        model = mlp()
        speeds = [torch.zeros_like(each) for each in model.parameters()]
        for x in batches():
            loss_of(model(x)).backward()
            average(model.parameters())
            with torch.no_grad():
                for each, speed in zip(model.parameters(), speeds, strict=True):
                    each -= 0.1 * (speed.mul_(momentum).add_(each.grad) if momentum else each.grad)
            if clears:
                model.zero_grad()

    passes(step, True)
    finds(611, step, False, wrong=ALL, says="gradient of the last update")


def test_an_accumulator_of_another_dtype_that_is_not_cleared():
    def step(mesh, clears):
        model = mlp()
        totals = [torch.zeros_like(each, dtype=torch.float64) for each in model.parameters()]

        def accumulate():
            for each, total in zip(model.parameters(), totals, strict=True):
                (total.zero_() if clears else total).add_(each.grad)
                each.grad = total.float()
            average(model.parameters())

        train(model, accumulate)

    passes(step, True)
    finds(611, step, False, wrong=ALL, says="gradient of the last update")


def test_an_activation_that_is_reduced_behind_the_back_of_autograd():
    def step(mesh, copy):
        model = mlp()

        def loss(x):
            hidden = model[0](x)
            dist.all_reduce(copy(hidden.data))
            return loss_of(model[1:](hidden))

        train(model, lambda: average(model.parameters()), loss=loss)

    passes(step, torch.clone)
    doubts(step, lambda x: x, says="autograd does not see", unknown="0.weight 0.bias")


def test_a_loss_that_is_averaged_in_place_for_the_log():
    def step(mesh):
        model = ddp(mlp())

        def loss(x):
            dist.all_reduce((own := loss_of(model(x))).detach(), dist.ReduceOp.AVG)
            return own

        train(model, loss=loss)

    passes(step)


def test_two_models_with_the_same_names_and_one_wrapper_bypassed():
    def step(mesh):
        first, critic = ddp(mlp(6, 8, 6)), ddp(mlp(6, 8, 4))
        optimizer = torch.optim.SGD([*first.parameters(), *critic.parameters()])
        train(None, loss=lambda x: loss_of(critic(first.module(x))), optimizer=optimizer)

    result = finds(611, step, wrong=ALL, says="not its `.module`")
    verified = named(result, "VERIFIED")
    assert len(verified) == 4 and {name.split(".", 1)[1] for name in verified} == set(ALL.split())


@pytest.mark.parametrize("start", ["equal", "unequal", "drawn once sharded"])
def test_the_replicas_of_a_sharded_model(start):
    def step(mesh):
        model = fully_shard(mlp(seed=0 if start == "equal" else dist.get_rank()), mesh=mesh)
        for each in model.parameters() if start == "drawn once sharded" else ():
            nn.init.normal_(each)
        train(model)

    mesh = {"replicas": 2, "shards": 2}
    if start == "unequal":
        finds(613, step, mesh=mesh, wrong=ALL, says="`replicas`")
    else:
        passes(step, mesh=mesh)


def test_clipping_is_not_blamed_for_a_sum_that_is_missing():
    def reduce(own):
        average(own[:-1])
        nn.utils.clip_grad_norm_(own, 1.0)

    result = finds(611, by_hand, reduce, wrong="2.bias", says="only their own share")
    assert not named(result, "VERIFIED")


def test_a_learning_rate_that_is_set_from_a_loss():
    def step(mesh, is_averaged):
        model = ddp(mlp())
        optimizer = torch.optim.SGD(model.parameters())
        for x in batches():
            loss = loss_of(model(x))
            loss.backward()
            if is_averaged:
                dist.all_reduce(loss.detach(), dist.ReduceOp.AVG)
            for group in optimizer.param_groups:
                group["lr"] = min(loss.item(), 1e-3)
            optimizer.step()
            optimizer.zero_grad()

    passes(step, True)
    finds(612, step, False, wrong=ALL, at='group["lr"]')


@pytest.mark.parametrize("how", ["each", "flat", "as a step", "not at all"])
def test_weights_that_are_averaged_in_place_of_gradients(how):
    def step(mesh):
        model = mlp()
        for x in batches():
            before = nn.utils.parameters_to_vector(model.parameters()).detach()
            train(model, data=[x])
            for each in model.parameters() if how == "each" else ():
                dist.all_reduce(each.data, dist.ReduceOp.AVG)
            flat = nn.utils.parameters_to_vector(model.parameters()).detach()
            flat = flat - before if how == "as a step" else flat
            dist.all_reduce(flat, dist.ReduceOp.AVG)
            if how in ("flat", "as a step"):
                flat = before + flat if how == "as a step" else flat
                nn.utils.vector_to_parameters(flat, model.parameters())

    if how == "not at all":
        finds(611, step, says="--steps of more than N", wrong=ALL)
    else:
        doubts(step, says="the weights are averaged here", unknown=ALL)


def test_a_sum_in_the_first_step_does_not_excuse_the_later_ones():
    def step(mesh):
        model = mlp()
        train(model, lambda: average(model.parameters()), data=batches(1))
        train(model)

    finds(611, step, wrong=ALL)


def test_microbatches_whose_gradients_are_cleared():
    def step(mesh, clears_each):
        optimizer = torch.optim.SGD((model := mlp()).parameters())
        for number, x in enumerate(batches(4)):
            if clears_each or number % 2 == 0:
                optimizer.zero_grad()
            loss_of(model(x)).backward()
            if number % 2:
                average(model.parameters())
                optimizer.step()

    passes(step, False)
    finds(624, step, True, says="1 of 2 backward passes", at="backward()")


def test_a_sum_of_a_copy_that_is_not_written_back():
    def step(mesh):
        model = mlp()
        train(model, lambda: [dist.all_reduce(each.grad.half()) for each in model.parameters()])

    finds(611, step, says="write that back", wrong=ALL)


def test_a_reduction_of_what_fsdp_has_scattered():
    def step(mesh):
        model = fully_shard(mlp(), mesh=mesh)
        train(model, lambda: [dist.all_reduce(x.grad.to_local()) for x in model.parameters()])

    finds(611, step, says="adds up different parts", at="all_reduce", wrong=ALL)


def test_weights_that_their_owners_update():
    def step(mesh, fault=None):
        parameters = list((model := mlp()).parameters())
        optimizer = torch.optim.SGD(parameters[dist.get_rank() :: 2])
        for x in batches():
            loss_of(model(x)).backward()
            average(parameters)
            optimizer.step()
            (optimizer if fault == "clears its own" else model).zero_grad()
            for at, each in enumerate(parameters):
                dist.broadcast(each.data, 0 if fault == "wrong root" else at % 2)

    assert named(passes(step), "VERIFIED") == set(ALL.split())
    finds(611, step, "clears its own", says="model.zero_grad()", wrong="0.bias 2.bias")
    finds(625, step, "wrong root", says="would never reach", wrong="0.bias 2.bias")


def test_a_master_shard_that_is_not_gathered():
    def step(mesh, gathers):
        parameters = list((model := mlp()).parameters())
        flat = nn.utils.parameters_to_vector(parameters).detach()
        master = flat.chunk(2)[dist.get_rank()].clone().requires_grad_()
        optimizer = torch.optim.SGD([master])
        for x in batches():
            loss_of(model(x)).backward()
            master.grad = torch.empty_like(master)
            gradients = torch.cat([each.grad.flatten() for each in parameters])
            dist.reduce_scatter(master.grad, list(gradients.chunk(2)), dist.ReduceOp.AVG)
            optimizer.step()
            model.zero_grad()
            if gathers:
                dist.all_gather(list(flat.chunk(2)), master.detach())
            nn.utils.vector_to_parameters(flat.clone(), parameters)

    passes(step, True)
    finds(625, step, False, says="would never reach", wrong=ALL)


def test_weights_whose_masters_are_on_other_ranks_are_counted():
    def step(mesh, summed):
        parameters = list((model := mlp()).parameters())
        halves = parameters[:2], parameters[2:]
        own = halves[dist.get_rank()]
        master = nn.utils.parameters_to_vector(own).detach().requires_grad_()
        optimizer = torch.optim.SGD([master])
        for x in batches():
            loss_of(model(x)).backward()
            average(parameters[:summed])
            master.grad = torch.cat([each.grad.flatten() for each in own])
            optimizer.step()
            model.zero_grad()
            for each, part in zip(
                own, master.detach().split([x.numel() for x in own]), strict=True
            ):
                each.data.copy_(part.view_as(each))
            for owner, half in enumerate(halves):
                for each in half:
                    dist.broadcast(each.data, owner)

    assert named(passes(step, 4), "VERIFIED") == set(ALL.split())
    doubts(step, 3, says="neither reduces", unknown="2.bias")
