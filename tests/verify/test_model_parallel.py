"""Tensor, expert and pipeline parallelism, by hand and by PyTorch."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
import torch.nn.functional as F
from torch import nn
from torch.distributed import pipelining
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Partial, Replicate, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from spmd_types import R, assert_type
from tests.verify.steps import (
    TP,
    Block,
    average,
    batches,
    blocks,
    ddp,
    finds,
    loss_of,
    mlp,
    named,
    passes,
    train,
    whole_batches,
)


def tensor_parallel(mesh, fault=None):
    train(blocks(mesh.get_group("tp"), fault), data=whole_batches())


def test_tensor_parallelism():
    assert len(passes(tensor_parallel, mesh=TP).parameters.parameters) == 16


@pytest.mark.parametrize(
    ("fault", "says", "at", "last_wrong"),
    [
        ("no sum", "all-reduce the gradient in `Enter.backward`", "def backward", "2.norm.weight"),
        ("extra sum", "`Leave.backward`\nmust not sum", "def backward", "2.down"),
        ("no Function", "shards of `2.up` to one input", "F.linear(hidden, self.up", "2.norm.bias"),
    ],
)
def test_the_cause_of_many_wrong_gradients_is_one_finding(fault, says, at, last_wrong):
    result = finds(611, tensor_parallel, fault, mesh=TP, says=says, at=at)
    assert {last_wrong, "1.up", "0.weight"} <= named(result, "WRONG")
    assert {"3.weight", "2.down_bias"} <= named(result, "VERIFIED")


def test_shards_that_start_equal():
    finds(618, tensor_parallel, "equal shards", mesh=TP, says="`2.up` and `2.down`", wrong="")


@pytest.mark.parametrize("summed", ["up", "up_bias"])
def test_the_gradients_of_shards_are_added_together(summed):
    def step(mesh):
        model = blocks(mesh.get_group())
        train(model, lambda: dist.all_reduce(getattr(model[1], summed).grad), data=whole_batches())

    finds(611, step, mesh=TP, says="different shards", wrong=f"1.{summed}")


def test_tensor_by_data_parallelism():
    def step(mesh, reduces):
        model, group = blocks(mesh.get_group("tp")), mesh.get_group("dp")
        chosen = [p for name, p in model.named_parameters() if reduces or "up_bias" not in name]
        train(model, lambda: average(chosen, group), data=batches(part=(group.rank(), 2)))

    mesh = {"dp": 2, "tp": 2}
    passes(step, True, mesh=mesh)
    finds(611, step, False, mesh=mesh, says="ranks 0, 2", wrong="1.up_bias 2.up_bias")


def test_generators_that_are_out_of_step():
    def step(mesh, offset):
        model = blocks(mesh.get_group()).insert(3, nn.Dropout(0.3))
        torch.manual_seed(offset * dist.get_rank())
        train(model, data=whole_batches())

    passes(step, 0, mesh=TP)
    finds(611, step, 1, mesh=TP, says="draw different masks")


def test_a_norm_within_each_head_is_a_copy():
    def step(mesh, sums):
        norm = nn.RMSNorm(2)
        torch.manual_seed(0)
        block = Block(mesh.get_group(), activation=lambda x: norm(x.view(8, 2, 2)).flatten(1))
        model = nn.ModuleDict({"block": block, "norm": norm})
        finish = lambda: sums and dist.all_reduce(norm.weight.grad)  # noqa: E731
        train(model, finish, loss=lambda x: loss_of(block(x)), data=whole_batches())

    passes(step, True, mesh=TP)
    assert finds(611, step, False, mesh=TP).parameters.counts()["wrong"] == 1


def test_a_vocabulary_parallel_loss_by_raw_collectives():
    def step(mesh):
        torch.manual_seed(0)
        head = nn.Parameter(torch.randn(8, 6).chunk(2)[dist.get_rank()].clone())

        def loss(x):
            logits = x @ head.T
            largest = logits.amax(1, keepdim=True).clone()
            dist.all_reduce(largest, dist.ReduceOp.MAX)
            total = (logits - largest.detach()).exp().sum(1)
            dist.all_reduce(total)
            return total.log().mean()

        train(None, loss=loss, optimizer=torch.optim.SGD([head]), data=whole_batches())

    passes(step, mesh=TP)


@pytest.mark.parametrize("form", ["differentiable", "own put back", "raw"])
def test_a_contrastive_loss(form):
    def step(mesh):
        model = ddp(mlp())

        def loss(x):
            mine = model(x)
            if form == "differentiable":
                return (mine @ torch.cat(differentiable.all_gather(mine)).T).logsumexp(1).mean()
            parts = [torch.empty_like(mine) for _ in range(2)]
            dist.all_gather(parts, mine)
            if form == "own put back":
                parts[dist.get_rank()] = mine
                mine = torch.cat(parts)
            return (mine @ torch.cat(parts).T).logsumexp(1).mean()

        train(model, loss=loss)

    if form == "raw":
        finds(611, step, says="autograd does not see", at="dist.all_gather")
    else:
        assert passes(step).multiple.startswith("0.5 times" if form == "own put back" else "the")


def test_experts():
    def step(mesh, fault):
        rank = dist.get_rank()
        model = nn.ModuleDict({"router": mlp(6, 8, 6), "expert": mlp(6, 8, 6, seed=1 + rank)})
        sent, received = [[1, 3], [2, 2]][rank], [[1, 2], [3, 2]][rank]

        def exchange(x, sent, received):
            return differentiable.all_to_all_single(
                torch.empty(sum(received), 6), x, received, sent
            )

        def loss(x):
            routed = exchange(model.router(x), sent, received)
            return loss_of(x + exchange(model.expert(routed), received, sent))

        def finish():
            average((model if fault == "averaged" else model.router).parameters())
            for p in model.expert.parameters() if fault is None else ():
                p.grad /= 2

        train(model, finish, loss=loss)

    passes(step, None)
    for fault, says in (("unscaled", "gets 2 times"), ("averaged", "different shards")):
        result = finds(611, step, fault, says=says)
        assert result.parameters.counts() == {"trained": 8, "verified": 4, "wrong": 4, "unknown": 0}


def test_dtensors():
    def step(mesh, placements):
        model = parallelize_module(mlp(), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
        model.gain = nn.Parameter(distribute_tensor(torch.ones(()), mesh, [Replicate()]))
        scale = lambda module, args, out: out * model.gain.to_local(grad_placements=placements)  # noqa: E731
        model[1].register_forward_hook(scale)
        train(model, data=whole_batches())

    passes(step, [Partial()], mesh=TP)
    finds(611, step, None, mesh=TP, says="grad_placements=[Partial()]", wrong="gain")


@pytest.mark.parametrize("schedule", ["ScheduleGPipe", "Schedule1F1B"])
def test_a_pipeline_with_tensor_parallelism(schedule):
    def step(mesh, fault):
        index = mesh.get_local_rank("pp")
        torch.manual_seed(index)
        model = nn.Sequential(
            nn.Linear(6, 6), Block(mesh.get_group("tp"), fault if index else None)
        )
        stage = pipelining.PipelineStage(model, index, 2, "cpu", group=mesh.get_group("pp"))
        runner = getattr(pipelining, schedule)(stage, 2, loss_fn=F.mse_loss)
        optimizer = torch.optim.AdamW(model.parameters())
        for x in whole_batches():
            runner.step(target=x.cos()) if index else runner.step(x)
            optimizer.step()
            optimizer.zero_grad()

    mesh = {"pp": 2, "tp": 2}
    result = passes(step, None, mesh=mesh)
    assert len(result.parameters.parameters) == 16 and "microbatches" in result.multiple
    result = finds(611, step, "no sum", mesh=mesh, says="`Enter.backward`")
    assert "1.up of stage 0" in named(result, "WRONG")
    assert "1.up of stage 1" in named(result, "VERIFIED")


def test_a_schedule_that_splits_backward():
    def step(mesh):
        rank = dist.get_rank()
        models = [mlp(6, 8, 6, seed=index) for index in (rank, rank + 2)]
        stages = [pipelining.PipelineStage(m, rank + 2 * i, 4, "cpu") for i, m in enumerate(models)]
        runner = pipelining.ScheduleInterleavedZeroBubble(stages, 4, loss_fn=F.mse_loss)
        optimizer = torch.optim.SGD(nn.ModuleList(models).parameters())
        for x in whole_batches():
            runner.step(target=x.cos()) if rank else runner.step(x)
            optimizer.step()
            optimizer.zero_grad()

    assert len(passes(step, mesh={"pp": 2}).parameters.parameters) == 16


def by_hand(mesh, tie, sums, scale=1.0):
    first = dist.get_rank() == 0
    model = mlp(6, 6, 6, seed=0 if tie == "seed" else dist.get_rank())
    if tie == "broadcast":
        dist.broadcast(model[0].weight.data, 0)
    optimizer = torch.optim.SGD(model.parameters())
    for x in whole_batches():
        buffer = torch.empty(8, 6)
        if first:
            hidden = model(x)
            dist.send(hidden.detach(), 1)
            dist.recv(buffer, 1)
            hidden.backward(buffer * scale)
        else:
            dist.recv(buffer, 0)
            loss_of(model(buffer.requires_grad_())).backward()
            dist.send(buffer.grad, 0)
        if sums:
            dist.all_reduce(model[0].weight.grad)
        optimizer.step()
        optimizer.zero_grad()


def test_weights_that_stages_share():
    passes(by_hand, None, False)
    passes(by_hand, "broadcast", True)
    assert finds(611, by_hand, "broadcast", False, says="tied").parameters.counts()["wrong"] == 2


def test_stages_that_are_seeded_alike_get_both_readings():
    finds(618, by_hand, "seed", False, says=("if they are tied", "seed each stage"), wrong="")


def test_a_stage_that_scales_what_it_receives():
    assert finds(611, by_hand, None, False, 0.5, says="0.5 times").parameters.counts()["wrong"] == 4


def test_the_advice_on_a_norm_within_each_head_is_right_under_fsdp():
    def step(mesh, sums):
        torch.manual_seed(0)
        heads = nn.Unflatten(-1, (-1, 4)), nn.RMSNorm(4), nn.Flatten()
        model = nn.Sequential(nn.Linear(6, 16), *heads, nn.Linear(16, 4))
        parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "4": RowwiseParallel()})
        fully_shard(model, mesh=mesh["dp"])

        def reduce():
            if sums:
                dist.all_reduce(model[2].weight.grad.to_local(), group=mesh.get_group("tp"))

        optimizer = torch.optim.SGD(model.parameters(), foreach=False)
        train(model, reduce, optimizer=optimizer, data=batches(part=(mesh.get_local_rank("dp"), 2)))

    finds(611, step, False, mesh={"dp": 2, "tp": 2}, wrong="2.weight", says="sum its gradient")
    passes(step, True, mesh={"dp": 2, "tp": 2})


def test_a_weight_that_is_declared_a_copy_stays_one_when_it_is_gathered():
    def step(mesh):
        model = mlp()
        weight = assert_type(model[0].weight, {mesh.get_group(): R})

        def loss(x):
            whole = torch.cat(differentiable.all_gather(weight))
            return loss_of(F.linear(x, whole) * torch.arange(16))

        train(model, lambda: average([weight]), loss=loss, optimizer=torch.optim.SGD([weight]))

    passes(step)


@pytest.mark.parametrize("bias", ["zeros", "random", "gathered"])
def test_the_bias_of_a_gathered_matrix_spans_all_of_it(bias):
    def step(mesh, reduces):
        torch.manual_seed(0)
        whole, values = torch.randn(8, 6), torch.randn(8) * (bias == "random")
        model = nn.ParameterDict({"w": whole.chunk(2)[dist.get_rank()].clone()})
        model["b"] = values[:4].clone() if bias == "gathered" else values
        gathered = lambda x: torch.cat(differentiable.all_gather(x))  # noqa: E731

        def loss(x):
            b = gathered(model.b) if bias == "gathered" else model.b
            return loss_of(F.linear(x, gathered(model.w), b))

        train(model, lambda: reduces and dist.all_reduce(model.b.grad), loss=loss)

    passes(step, bias != "gathered")
    says = "different shards" if bias == "gathered" else "its gradient over ranks 0-1"
    finds(611, step, bias == "gathered", says=says, wrong="b")


def exchanged(x):
    return differentiable.all_to_all_single(torch.empty_like(x), x)


@pytest.mark.parametrize("routing", ["all-to-all", "picked"])
def test_the_norm_of_an_expert_is_its_own_unless_it_is_summed(routing):
    def step(mesh, summed):
        rank, first = dist.get_rank(), mlp(6, 8, 6)
        expert = nn.Sequential(nn.LayerNorm(6), *mlp(6, 8, 6, seed=1 + rank), nn.PReLU())
        model = nn.ModuleDict({"first": first, "expert": expert})

        def loss(x):
            hidden, own = first(x), torch.arange(rank, 4, 2)
            if routing == "all-to-all":
                return loss_of(exchanged(expert(exchanged(hidden))))
            shares = torch.zeros(4, 6).index_add(0, own, expert[:-1](hidden[own]))
            return loss_of(differentiable.all_reduce(shares))

        def finish():
            for p in (*first.parameters(), *(expert[0].parameters() if summed else ())):
                dist.all_reduce(p.grad)

        if routing == "picked":
            expert[-1].requires_grad_(False)
        train(model, finish, loss=loss)

    passes(step, False)
    passes(step, True)


@pytest.mark.parametrize("before", ["another exchange", "a sum of shares", "a gather"])
def test_a_norm_behind_an_all_to_all_is_a_copy_if_no_expert_holds_it(before):
    def step(mesh):
        first, norm = mlp(6, 8, 6), nn.RMSNorm(6)
        own = nn.Parameter(torch.randn(2, 6, 6)[dist.get_rank()].clone())
        model = nn.ModuleDict({"first": first, "norm": norm, "own": nn.ParameterList([own])})

        def loss(x):
            hidden = norm(exchanged(first(x)))
            if before == "another exchange":
                return loss_of(exchanged(hidden) @ own)
            if before == "a gather":
                return loss_of(torch.cat(differentiable.all_gather(hidden)) @ own)
            return loss_of(differentiable.all_reduce(hidden @ own))

        train(model, lambda: [dist.all_reduce(p.grad) for p in first.parameters()], loss=loss)

    finds(611, step, says="sum its gradient over ranks 0-1", wrong="norm.weight")


@pytest.mark.parametrize(("dp", "ranks"), [(1, "0-1 before"), (2, "0-1 (and each")])
def test_ddp_is_not_blamed_for_a_sum_over_another_group(dp, ranks):
    def step(mesh):
        model = ddp(mlp(), process_group=mesh.get_group("dp"))

        def finish():
            for p in list(model.parameters())[:-1]:
                dist.all_reduce(p.grad, group=mesh.get_group("tp"))

        train(model, finish)

    result = finds(611, step, mesh={"dp": dp, "tp": 2}, wrong="2.bias")
    assert result.errors[0].help.startswith(f"sum its gradient over ranks {ranks}")


def test_a_copy_that_is_both_gathered_and_applied_as_it_is():
    def step(mesh):
        model = mlp()

        def loss(x):
            both = torch.cat(differentiable.all_gather(model[2].weight.T.contiguous()))
            return loss_of(model(x)) + (both[:8] + 2 * both[8:]).sin().sum()

        train(model, lambda: average(model.parameters()), loss=loss)

    passes(step)
