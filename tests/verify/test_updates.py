"""Optimizers that are not plain: closures, shards, several at once, and updates by hand."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer

from tests.verify.steps import average, batches, ddp, finds, loss_of, mlp, passes, train

ALL = "0.weight 0.bias 2.weight 2.bias"


@pytest.mark.parametrize("kind", [torch.optim.LBFGS, torch.optim.AdamW])
def test_a_closure(kind):
    def step(mesh, reduces):
        model = mlp()
        optimizer = kind(model.parameters(), **{"max_iter": 2} if kind is torch.optim.LBFGS else {})
        for x in batches(2):

            def closure(x=x):
                optimizer.zero_grad()
                loss = loss_of(model(x))
                loss.backward()
                average(model.parameters() if reduces else model[0].parameters())
                return loss

            optimizer.step(closure)

    passes(step, True)
    finds(611, step, False, wrong="2.weight 2.bias")


class Sharding(torch.optim.Optimizer):
    """Each rank keeps momentum for its rows, or with `by_owner` for whole weights."""

    def __init__(self, parameters, by_owner, fault):
        super().__init__(parameters, {})
        self.by_owner, self.fault = by_owner, fault

    @torch.no_grad()
    def step(self):
        rank, world = dist.get_rank(), dist.get_world_size()
        for at, p in enumerate(self.param_groups[0]["params"]):
            op = dist.ReduceOp.SUM if self.fault == "sum" and at == 0 else dist.ReduceOp.AVG
            if self.by_owner:
                dist.reduce(p.grad, at % world, op)
                own, grad = (p, p.grad) if rank == at % world else (None, None)
            else:
                own = p.chunk(world)[rank]
                grad = torch.empty_like(own)
                dist.reduce_scatter_tensor(grad, p.grad, op)
            if own is not None:
                momentum = self.state[p].setdefault("momentum", torch.zeros_like(own))
                own.sub_(momentum.lerp_(grad, 0.5), alpha=0.1)
            if self.by_owner:
                dist.broadcast(p, at % world)
            elif self.fault != "no gather":
                dist.all_gather_into_tensor(p, own.clone())


@pytest.mark.parametrize("by_owner", [False, True])
def test_an_optimizer_that_reduces(by_owner):
    def step(mesh, fault):
        model = mlp()
        train(model, optimizer=Sharding(model.parameters(), by_owner, fault))

    assert passes(step, None).multiple == "the gradient of the mean of the ranks' losses"
    finds(611, step, "sum", says="2 times", wrong="0.weight")
    if not by_owner:
        finds(612, step, "no gather", says="gather", wrong=ALL)


def test_zero_redundancy():
    def step(mesh, wraps):
        model = ddp(mlp()) if wraps else mlp()
        train(model, optimizer=ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam))

    passes(step, True)
    finds(611, step, False, wrong=ALL)


def test_a_flat_master_copy():
    def step(mesh, offset):
        model, rank = mlp(), dist.get_rank()
        flat = nn.utils.parameters_to_vector(model.parameters()).detach()
        master = nn.Parameter(flat.chunk(2)[rank].clone())
        optimizer = torch.optim.Adam([master])
        for x in batches():
            model.zero_grad()
            loss_of(model(x)).backward()
            grads = torch.cat([p.grad.flatten() for p in model.parameters()])
            dist.all_reduce(grads)
            master.grad = grads.chunk(2)[(rank + offset) % 2].clone()
            optimizer.step()
            dist.all_gather_into_tensor(flat, master.detach())
            nn.utils.vector_to_parameters(flat.clone(), model.parameters())

    assert len(passes(step, 0).parameters.parameters) == 4
    finds(611, step, 1, wrong=ALL)


@pytest.mark.parametrize("how", ["in place", "data", "momentum", "functional"])
def test_an_update_by_hand(how):
    def step(mesh, reduces):
        model = mlp()
        parameters = list(model.parameters())
        momenta = [torch.zeros_like(each) for each in parameters]
        for x in batches():
            if how == "functional":
                grads = torch.autograd.grad(loss_of(model(x)), parameters)
            else:
                model.zero_grad()
                loss_of(model(x)).backward()
                grads = [each.grad for each in parameters]
            for at, (p, grad, momentum) in enumerate(zip(parameters, grads, momenta, strict=True)):
                if reduces or at:
                    dist.all_reduce(grad)
                if how == "data":
                    p.data = p.data - 0.1 * grad
                    continue
                with torch.no_grad():
                    p -= 0.1 / (at + 1) * (momentum.lerp_(grad, 0.5) if how == "momentum" else grad)

    assert passes(step, True).multiple == "the gradient of the sum of the ranks' losses"
    finds(611, step, False, wrong="0.weight")


def test_a_sharded_update_by_hand():
    def step(mesh, gathers):
        model = mlp()
        for x in batches():
            loss_of(model(x)).backward()
            with torch.no_grad():
                for p in model.parameters():
                    mine = p.chunk(2)[dist.get_rank()]
                    share = torch.empty(mine.shape)
                    dist.reduce_scatter_tensor(share, p.grad, dist.ReduceOp.AVG)
                    mine.sub_(0.1 * share)
                    if gathers:
                        dist.all_gather_into_tensor(p, mine.clone())
            model.zero_grad()

    passes(step, True)
    finds(612, step, False, at="mine.sub_", wrong=ALL)


def test_only_one_rank_updates():
    def step(mesh):
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters())
        for x in batches():
            model.zero_grad()
            loss_of(model(x)).backward()
            for p in model.parameters():
                dist.reduce(p.grad, 0)
            if dist.get_rank() == 0:
                optimizer.step()
            for p in model.parameters():
                dist.broadcast(p.data, 0)

    passes(step)


def test_an_optimizer_for_each_parameter_in_backward():
    def step(mesh):
        model = mlp()
        optimizers = {p: torch.optim.Adam([p]) for p in model.parameters()}

        def update(p):
            average([p])
            optimizers[p].step()
            optimizers[p].zero_grad()

        for p in model.parameters():
            p.register_post_accumulate_grad_hook(update)
        for x in batches():
            loss_of(model(x)).backward()

    passes(step)


def test_two_optimizers_for_two_losses_with_a_gradient_penalty():
    def step(mesh, reduces):
        generator, critic = mlp(6, 8, 6), mlp(6, 8, 2, seed=1)
        optimizers = [torch.optim.Adam(each.parameters()) for each in (generator, critic)]
        for real in batches():
            fake = generator(real.cos())
            optimizers[1].zero_grad()
            mixed = (real + fake.detach()).requires_grad_()
            (slope,) = torch.autograd.grad(critic(mixed).square().sum(), mixed, create_graph=True)
            F.softplus(-critic(real)).mean().backward()
            (F.softplus(critic(fake.detach())).mean() + slope.norm(dim=1).mean()).backward()
            average(critic.parameters())
            optimizers[1].step()
            optimizers[0].zero_grad()
            loss = F.softplus(-critic(fake)).mean()
            torch.autograd.grad(loss, generator[2].weight, retain_graph=True)[0].norm().item()
            loss.backward()
            average(generator.parameters() if reduces else generator[2].parameters())
            optimizers[0].step()

    assert len(passes(step, True).parameters.parameters) == 8
    assert finds(611, step, False).parameters.counts()["wrong"] == 2


def test_a_scheduler_that_sees_the_local_loss():
    def step(mesh, reduces):
        model = ddp(mlp())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        for at, x in enumerate(batches(4)):
            train(model, optimizer=optimizer, data=[x])
            metric = torch.tensor(1.0 + at * (dist.get_rank() - 0.4))
            if reduces:
                dist.all_reduce(metric)
            scheduler.step(metric)

    passes(step, True)
    finds(612, step, False, says=("`lr`", "scheduler"), wrong=ALL)


def test_state_that_is_loaded_on_one_rank():
    def step(mesh):
        model = ddp(mlp())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        for p in model.parameters() if dist.get_rank() == 0 else ():
            optimizer.state[p]["momentum_buffer"] = torch.ones_like(p)
        train(model, optimizer=optimizer, data=batches(1))

    finds(612, step, says="load the optimizer's state on every rank", wrong=ALL)


@pytest.mark.parametrize("skipped", [1, 2])
def test_an_update_that_one_rank_skips(skipped):
    def step(mesh, ranks):
        model = ddp(mlp())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for at, x in enumerate(batches()):
            loss_of(model(x)).backward()
            if at != skipped or dist.get_rank() not in ranks:
                optimizer.step()
            optimizer.zero_grad()

    passes(step, [0, 1])
    finds(612, step, [1], says=f"update {skipped + 1}", wrong=ALL)
