"""Wrappers, reductions by hand, clipping and optimizers: each fault beside its correct form."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from tests.verify.steps import (
    average,
    batches,
    ddp,
    finds,
    judged,
    loss_of,
    mlp,
    named,
    passes,
    train,
)

ALL = "0.weight 0.bias 2.weight 2.bias"


@pytest.mark.parametrize("options", [{}, {"gradient_as_bucket_view": True}, {"static_graph": True}])
def test_ddp(options):
    result = passes(lambda mesh: train(ddp(mlp(), **options)))
    assert result.multiple == "the gradient of the mean of the ranks' losses"
    assert [each.name for each in result.parameters.parameters][:2] in (
        ["2.weight", "2.bias"],
        ["2.bias", "2.weight"],
    )
    assert max(each.distance for each in result.parameters.parameters) < 1e-5


@pytest.mark.parametrize(
    ("factor", "words"),
    [(1, "the gradient of the sum of"), (0.125, "0.25 times the gradient of the mean of")],
)
def test_the_multiple_is_said(factor, words):
    def step(mesh):
        model = mlp()
        train(model, lambda: [dist.all_reduce(p.grad.mul_(factor)) for p in model.parameters()])

    assert passes(step).multiple.startswith(words)


def test_a_parameter_outside_the_wrapper():
    def step(mesh, verb):
        model, temperature = ddp(mlp()), nn.Parameter(torch.ones(()))
        optimizer = torch.optim.AdamW([*model.parameters(), temperature])
        reduce = lambda: average([temperature] * (verb == "average"))  # noqa: E731
        train(model, reduce, loss=lambda x: loss_of(model(x) * temperature), optimizer=optimizer)

    says = ("outside DistributedDataParallel", "their mean is right", "average its gradient")
    finds(611, step, None, says=says, wrong="temperature", at="optimizer.step()")
    passes(step, "average")


def test_a_wrapper_that_is_bypassed():
    def step(mesh):
        model = ddp(mlp())
        train(model, loss=lambda x: loss_of(model.module(x)))

    finds(611, step, says="call the wrapper", wrong=ALL)


@pytest.mark.parametrize("syncs", [True, False])
def test_accumulation(syncs):
    def step(mesh):
        model = ddp(mlp())
        optimizer = torch.optim.Adam(model.parameters())
        for x in batches():
            for at, part in enumerate(x.chunk(2)):
                with contextlib.nullcontext() if at and syncs else model.no_sync():
                    (loss_of(model(part)) / 2).backward()
            optimizer.step()
            optimizer.zero_grad()

    passes(step) if syncs else finds(611, step, says="no_sync", wrong=ALL)


def test_gradients_that_are_never_cleared_or_cleared_too_soon():
    def step(mesh, clears):
        model = ddp(mlp())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for x in batches():
            loss_of(model(x)).backward()
            if clears:
                optimizer.zero_grad()
            optimizer.step()

    finds(611, step, False, says=("zero_grad", "update 2"), wrong=ALL)
    finds(611, step, True, says="cleared before the step", wrong=ALL)


def test_a_reduction_on_the_wrong_group():
    def step(mesh, axes):
        model = mlp()
        train(model, lambda: [average(model.parameters(), mesh.get_group(a)) for a in axes])

    passes(step, ["dp", "cp"], mesh={"dp": 2, "cp": 2})
    finds(611, step, ["cp"], mesh={"dp": 2, "cp": 2}, says="a sum over ranks 0-1 alone", wrong=ALL)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_an_error_of_one_percent_under_autocast(dtype):
    def step(mesh, factor):
        model = ddp(mlp())

        def loss(x):
            with torch.autocast("cpu", dtype):
                return loss_of(model(x))

        train(model, lambda: model.module[0].bias.grad.mul_(factor), loss=loss)

    passes(step, 1.0)
    finds(611, step, 1.01, says="1.01 times", wrong="0.bias")


@pytest.mark.parametrize("widen", [True, False])
def test_weights_in_16_bits(widen):
    def step(mesh, reduces):
        model = mlp(32, 64, 32).bfloat16()
        data = (x.bfloat16() for x in batches(width=32))
        train(model, lambda: reduces and average(model.parameters()), data=data)

    passes(step, True, widen=widen)
    finds(611, step, False, widen=widen, wrong=ALL)


def test_a_script_that_fails_when_widened_is_run_as_written():
    def step(mesh):
        model = ddp(mlp(32, 64, 32).bfloat16())
        assert model.module[0].weight.dtype is torch.bfloat16
        train(model, data=(x.bfloat16() for x in batches(width=32)))

    passes(step)


def test_loss_scaling_and_clipping_are_taken_out():
    def step(mesh):
        model, scaler = ddp(mlp()), torch.amp.GradScaler("cpu")
        optimizer = torch.optim.AdamW(model.parameters())
        for x in batches():
            with torch.autocast("cpu", torch.float16):
                loss = loss_of(model(x))
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

    assert passes(step).multiple == (
        "the gradient of the mean of the ranks' losses, apart from loss scaling and clipping"
    )


def test_clipping_some_parameters_is_meant_and_clipping_before_the_sum_is_not():
    def step(mesh, is_early):
        model = mlp()

        def finish():
            for action in ("clip", "reduce") if is_early else ("reduce", "clip"):
                if action == "clip":
                    nn.utils.clip_grad_norm_(model[0].parameters(), 0.01)
                else:
                    average(model.parameters())

        train(model, finish)

    passes(step, False)
    finds(611, step, True, says="reduce the gradients first", at="clip_grad_norm_")


def test_clamping_is_meant_only_after_the_sum():
    def step(mesh, is_early):
        model = mlp()
        clamp = lambda: nn.utils.clip_grad_value_(model.parameters(), 0.02)  # noqa: E731
        reduce = lambda: average(model.parameters())  # noqa: E731
        train(model, lambda: [act() for act in ((clamp, reduce) if is_early else (reduce, clamp))])

    passes(step, False, hints=[620])
    finds(611, step, True, says="before anything that is not linear")


@pytest.mark.parametrize("policy", [{}, {"param_dtype": torch.bfloat16}])
@pytest.mark.parametrize("reshards", [True, False])
def test_fsdp(policy, reshards):
    def step(mesh):
        model = mlp(6, 7, 3)
        for part in (model[0], model):
            mp_policy = MixedPrecisionPolicy(**policy)
            fully_shard(part, mesh=mesh, mp_policy=mp_policy, reshard_after_forward=reshards)
        train(model, lambda: nn.utils.clip_grad_norm_(model.parameters(), 0.01))

    assert named(passes(step), "VERIFIED") == set(ALL.split())


def test_hybrid_sharding():
    passes(lambda mesh: train(fully_shard(mlp(), mesh=mesh)), mesh={"copies": 2, "shards": 2})


@pytest.mark.parametrize("how", ["tensor", "number"])
def test_shards_that_are_clipped_by_their_own_norm(how):
    def step(mesh, is_local):
        model = fully_shard(mlp(), mesh=mesh)

        def clip():
            shards = [each.grad.to_local() for each in model.parameters()]
            squares = sum(each.square().sum() for each in shards)
            if not is_local:
                dist.all_reduce(squares)
            factor = 0.01 / squares.sqrt()
            for each in shards:
                each.mul_(factor if how == "tensor" else factor.item())

        train(model, clip)

    assert "mean of the ranks' losses, apart from clipping" in passes(step, False).multiple
    finds(611, step, True, says="a norm of its own", at="each.mul_", wrong=ALL)


def test_a_root_that_is_not_sharded():
    def step(mesh):
        model = mlp()
        fully_shard(model[0], mesh=mesh)
        train(model, optimizer=torch.optim.SGD(model.parameters(), foreach=False))

    finds(611, step, says="fully_shard", wrong="2.weight 2.bias")


def test_replicas_that_start_apart():
    def step(mesh):
        model = mlp(seed=dist.get_rank())
        train(model, lambda: average(model.parameters()))

    finds(613, step, says="broadcast", wrong=ALL)


def test_weights_that_start_at_zero_are_judged_later_or_not_at_all():
    def step(mesh, count):
        model = mlp()
        nn.init.zeros_(model[2].weight)
        train(model, lambda: average(model[2].parameters()), data=batches(count))

    result = finds(706, step, 1, says="was zero at every update")
    assert named(result, "UNKNOWN") == {"0.weight", "0.bias"}
    finds(611, step, 2, says="update 2", wrong="0.weight 0.bias")


def test_a_gradient_that_is_zero_on_paper():
    def step(mesh):
        torch.manual_seed(0)
        model = ddp(nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 4)))
        train(model, data=batches(rows=16))

    passes(step)


def test_a_parameter_that_is_never_used_is_unknown():
    def step(mesh):
        model = mlp()
        model.spare = nn.Parameter(torch.ones(3))
        train(ddp(model, find_unused_parameters=True))

    assert named(finds(706, step, says="no loss depended on it"), "UNKNOWN") == {"spare"}


def test_a_branch_that_only_one_rank_takes():
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.heads = nn.ModuleList(mlp(seed=seed) for seed in range(2))
            nn.init.zeros_(self.heads[1][0].bias)

        def forward(self, x):
            return self.heads[dist.get_rank()](x)

    passes(lambda mesh: train(ddp(Branches(), find_unused_parameters=True)))


def test_sparse_gradients():
    def step(mesh):
        torch.manual_seed(0)
        model = ddp(nn.Sequential(nn.Embedding(9, 6, sparse=True), nn.Linear(6, 4)))
        train(model, data=((x.abs() * 3).long().clamp(max=8) for x in batches()))

    passes(step)


def test_local_sgd():
    def step(mesh, sync):
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for at, x in enumerate(batches(5)):
            train(model, optimizer=optimizer, data=[x])
            for parameter in model.parameters() if at % 2 else ():
                sync(parameter.data)

    passes(step, lambda x: dist.all_reduce(x, dist.ReduceOp.AVG), hints=[620])
    finds(611, step, lambda x: dist.broadcast(x, 0), wrong=ALL)


def test_nothing_that_trains_is_an_error():
    assert [each.code for each in judged(lambda mesh: mlp()(torch.ones(6))).errors] == ["SPMD701"]


def test_a_tied_weight_has_one_name_whichever_layer_reads_it_first():
    def step(mesh):
        torch.manual_seed(0)
        model = nn.ModuleDict({"first": nn.Linear(6, 6), "last": nn.Linear(6, 6)})
        model.last.weight = model.first.weight
        order = [model.first, model.last][:: 1 if dist.get_rank() else -1]
        train(
            model,
            lambda: average(model.parameters()),
            loss=lambda x: loss_of(order[0](x)) + loss_of(order[1](x).tanh()),
        )

    assert named(passes(step), "VERIFIED") == {"first.weight", "first.bias", "last.bias"}


def test_a_shard_that_is_read_for_the_log_is_no_weight_of_its_own():
    def step(mesh):
        model = fully_shard(mlp(), mesh=mesh)

        def log():
            dist.all_reduce(sum(each.to_local().square().sum() for each in model.parameters()))

        train(model, log)

    assert passes(step).parameters.counts()["trained"] == 4


class Trainer:
    def __init__(self):
        self.model, self.gain = ddp(mlp()), nn.Parameter(torch.ones(4))

    def fit(self):
        optimizer = torch.optim.SGD([*self.model.parameters(), self.gain], lr=0.1)
        train(self.model, loss=lambda x: loss_of(self.model(x) * self.gain), optimizer=optimizer)


def test_a_parameter_is_named_by_the_attribute_that_holds_it():
    finds(611, lambda mesh: Trainer().fit(), wrong="gain")


def test_a_loss_that_is_reduced_in_place_for_the_log_keeps_its_gradient():
    def step(mesh, op):
        model = ddp(mlp())

        def loss(x):
            value = loss_of(model(x))
            dist.all_reduce(value.detach(), op)
            return value

        train(model, loss=loss)

    for op in (dist.ReduceOp.SUM, dist.ReduceOp.MAX):
        assert passes(step, op).multiple == "the gradient of the mean of the ranks' losses"


def test_a_constant_that_overwrites_an_activation_cuts_its_gradient():
    def step(mesh):
        model = ddp(mlp())

        def loss(x):
            output = model(x)
            output[1:] = torch.full((3, 4), 0.5)
            return loss_of(output)

        train(model, loss=loss)

    passes(step)


def test_a_loss_that_all_ranks_hold_counts_once_beside_one_in_shares():
    def step(mesh):
        model = mlp()

        def add_penalty():
            for each in model.parameters():
                dist.all_reduce(each.grad)
            sum(each.square().sum() for each in model.parameters()).backward()

        train(model, add_penalty)

    passes(step)


def test_a_stale_gradient_of_a_weight_whose_data_was_replaced():
    def step(mesh, clears):
        model = mlp()
        for x, used in zip(batches(2), (model, model[0]), strict=True):
            loss_of(used(x)).backward()
            trained = [each for each in model.parameters() if each.grad is not None]
            average(trained)
            for each in trained:
                if used is model:
                    each.data = each.data - 0.1 * each.grad
                else:
                    with torch.no_grad():
                        each -= 0.1 * each.grad
            (model if clears else model[0]).zero_grad()

    passes(step, True)
    finds(611, step, False, wrong="2.weight 2.bias")


def test_clipping_is_not_blamed_for_a_sum_that_is_missing():
    def step(mesh):
        model = mlp()
        train(model, lambda: nn.utils.clip_grad_norm_(model.parameters(), 0.01))

    finds(611, step, says=("only their own share", "average its gradient"))
