"""An owner's update, as under ZeRO: it is right only if the other ranks then get it."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch import nn

import spmd_types as spmd
from spmd_types import P, R, S, V
from spmd_types.testing import run
from tests.helpers import refused

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def own_rows(weight):
    mine, share = weight.chunk(2)[dist.get_rank()], torch.empty(2, 4)
    dist.reduce_scatter_tensor(share, weight.grad)
    return mine.mul_(0.99).sub_(0.1 * share)


def in_place(weight, shares):
    mine = own_rows(weight)
    if shares:
        dist.all_gather_into_tensor(weight, mine.clone())


def into_views(weight, shares):
    mine = own_rows(weight)
    if shares:
        dist.all_gather(list(weight.data.chunk(2)), mine.clone())


def copied_back(weight, shares):
    whole = funcol.all_gather_tensor(own_rows(weight), 0, dist.group.WORLD)
    if shares:
        weight.copy_(whole)


def typed_calls(weight, shares):
    mine = weight.data.chunk(2)[dist.get_rank()]
    mine -= 0.1 * spmd.reduce_scatter(weight.grad, "tp", src=P, dst=S(0))
    if shares:
        weight.data = spmd.all_gather(mine, "tp", src=S(0), dst=R)


def by_an_optimizer(weight, shares):
    dist.reduce(weight.grad, dst=0)
    if dist.get_rank() == 0:
        torch.optim.AdamW([weight]).step()
    if shares:
        dist.broadcast(weight, src=0)


def through_a_parameter(weight, shares):
    mine = spmd.assert_type(nn.Parameter(weight.data.chunk(2)[dist.get_rank()]), {"tp": S(0)})
    mine.grad = spmd.reduce_scatter(weight.grad, "tp", src=P, dst=S(0))
    torch.optim.SGD([mine], lr=0.1).step()
    if shares:
        dist.all_gather_into_tensor(weight.data, mine.detach().clone())


UPDATES = [in_place, into_views, copied_back, typed_calls, by_an_optimizer, through_a_parameter]


def train(update, shares, steps):
    torch.manual_seed(0)
    model = spmd.annotate(nn.Linear(4, 4, bias=False), {"*": R})
    for _ in range(steps):
        x = spmd.assert_type(torch.randn(3, 4) + dist.get_rank(), V)
        spmd.reinterpret(model(x).square().mean(), "tp", src=V, dst=P).backward()
        with torch.no_grad():
            update(model.weight, shares)
        model.zero_grad()
    return model.weight


def test_it_is_refused_exactly_when_real_copies_part():
    def each_form(mesh):
        found = []
        for update in UPDATES:
            for shares in (True, False):
                checking = spmd.typecheck("permissive", on_error="collect")
                with spmd.set_current_mesh(mesh), checking as findings:
                    weight = train(update, shares, 2)
                found.append((weight.tolist(), {each.code for each in findings.diagnostics}))
        return found

    first, second = run(each_form, mesh={"tp": 2})
    assert [a[0] == b[0] for a, b in zip(first, second, strict=True)] == [True, False] * 6
    assert [codes for _, codes in first] == [set(), {"SPMD107"}] * 6


@pytest.mark.parametrize(("steps", "when"), [(1, "checking ends"), (2, "it is used at")])
def test_the_error_is_at_the_write_and_says_when_it_was_due(tp, steps, when):
    with refused("SPMD107", when) as caught, spmd.typecheck("permissive"):
        train(in_place, False, steps)
    assert caught.value.diagnostic.location.line == own_rows.__code__.co_firstlineno + 3


def test_a_shard_that_is_cut_from_a_trained_weight_and_trains_alone_owes_nothing(tp):
    with spmd.typecheck("permissive", on_error="collect") as findings:
        whole = train(in_place, True, 1)
        shard = spmd.assert_type(nn.Parameter(whole.data.chunk(2)[0]), {"tp": S(0)})
        for _ in range(2):
            spmd.reinterpret(shard.square().sum(), "tp", src=V, dst=P).backward()
            torch.optim.SGD([shard]).step()
    assert (findings.diagnostics, findings.summary.parameters.verified) == ([], 2)


def averaged_into_a_copy(weight):
    spmd.assert_type(nn.Parameter(torch.ones(4, 4)), R).data.lerp_(weight.data, 0.1)
    dist.broadcast(weight, src=0)


@pytest.mark.parametrize(
    "then",
    [
        lambda weight: weight.copy_(weight.clamp(-1, 1)),
        lambda weight: torch.clamp(weight.data, -1, 1, out=weight.data),
        lambda weight: setattr(weight, "data", weight.data.float()),
        averaged_into_a_copy,
    ],
)
def test_what_is_made_from_the_rank_s_own_values_shares_nothing(tp, then):
    with refused("SPMD107"), spmd.typecheck("permissive"):
        train(lambda weight, _: (own_rows(weight), then(weight)), False, 1)


def test_a_run_that_stops_before_the_first_gather_verifies_nothing(tp):
    def stops(weight, shares):
        own_rows(weight)
        raise KeyboardInterrupt

    checking = spmd.typecheck("permissive", on_error="collect")
    with pytest.raises(KeyboardInterrupt), checking as findings:
        train(stops, True, 1)
    assert (findings.summary.parameters.verified, findings.summary.parameters.unknown) == (0, 1)
