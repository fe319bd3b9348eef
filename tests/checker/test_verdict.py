"""Each trained parameter of a block is verified, wrong or unknown, for the true reason."""

import contextlib
import copy
import gc
import pickle
import warnings
import weakref
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

import spmd_types as spmd
from spmd_types import I, P, R, V
from spmd_types._checker.context import Checking
from spmd_types._checker.events import Observer
from spmd_types._checker.verdict import doubts
from spmd_types._core.diagnostics.verdict import ParameterVerdict, Standing, Verdict
from spmd_types._script.merge import merge_verdicts
from spmd_types.testing import fake_mesh

ALL = ("first.weight", "first.bias", "last.weight", "last.bias")
FIRST, LAST = ALL[:2], ALL[2:]


class Net(nn.Module):
    def __init__(self, between=torch.tanh):
        super().__init__()
        self.first, self.last, self.between = nn.Linear(4, 4), nn.Linear(4, 2), between

    def forward(self, x):
        return self.last(self.between(self.first(x)))


class Opaque(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


@pytest.fixture
def dp():
    with fake_mesh(dp=2) as mesh:
        yield mesh.get_group("dp")


def declared(model):
    spmd.assert_type(list(model.parameters()), {"dp": R})
    return model


def backward(model):
    loss = model(spmd.assert_type(torch.randn(2, 4), {"dp": V})).sum()
    spmd.assert_type(loss, {"dp": P}).backward()


def reduce(model, group, but=None):
    for name, parameter in model.named_parameters():
        if name != but:
            dist.all_reduce(parameter.grad, group=group)


def sgd(model):
    torch.optim.SGD(model.parameters()).step()


def collecting(**options):
    return spmd.typecheck("permissive", on_error="collect", **options)


def as_a_command():
    return Checking("permissive", on_error="collect", ambient=True)


def having(findings, standing):
    parameters = findings.summary.parameters.parameters
    return tuple(each.name for each in parameters if each.standing is standing)


def assert_verified(findings, names=ALL):
    assert findings.diagnostics == []
    assert set(having(findings, Standing.VERIFIED)) == set(names)
    assert findings.summary.parameters.trained == len(names)


def assert_unknown(findings, names, doubt):
    unknown = [x for x in findings.summary.parameters.parameters if x.standing is Standing.UNKNOWN]
    assert {each.name for each in unknown} == set(names)
    assert {each.doubt[:2] for each in unknown} == {doubt[:2]}
    assert {each.doubt.location.file for each in unknown} == {__file__}


class Plain(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.sub_(parameter.grad.sign(), alpha=0.1)


def in_place(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= 0.1 * parameter.grad


def through_data(model):
    for parameter in model.parameters():
        parameter.data.view(-1).add_(parameter.grad.view(-1), alpha=-0.1)


def by_assignment(model):
    for parameter in model.parameters():
        parameter.data = parameter.data - parameter.grad


def on_lists(model):
    with torch.no_grad():
        torch._foreach_sub_(list(model.parameters()), [each.grad for each in model.parameters()])


UPDATES = {
    "SGD": sgd,
    "fused": lambda model: torch.optim.AdamW(model.parameters(), fused=True).step(),
    "closure": lambda model: torch.optim.Adam(model.parameters()).step(lambda: None),
    "subclass": lambda model: Plain(model.parameters()).step(),
    **{each.__name__: each for each in (in_place, through_data, by_assignment, on_lists)},
}


@pytest.mark.parametrize("update", UPDATES.values(), ids=UPDATES)
def test_every_kind_of_update_is_judged(dp, update):
    for _ in range(2):  # The second time, the memo knows every op.
        with collecting() as findings:
            backward(model := declared(Net()))
            reduce(model, dp)
            update(model)
        assert_verified(findings)
    with collecting() as findings:
        backward(model := declared(Net()))
        reduce(model, dp, but="last.bias")
        update(model)
    verdict = findings.summary.parameters
    assert "last.bias" not in having(findings, Standing.VERIFIED) and verdict.trained == 4
    assert {x.code for x in verdict.parameters if x.name == "last.bias"} <= {
        each.code for each in findings.errors
    }
    assert verdict.warning() is None  # The error says it all.


def test_counts_and_text(dp):
    with collecting() as findings:
        backward(model := declared(Net()))
        reduce(model, dp, but="first.bias")
        sgd(model)
    verdict = findings.summary.parameters
    assert (verdict.trained, verdict.verified, verdict.wrong, verdict.unknown) == (4, 3, 1, 0)
    assert str(findings).endswith("\n4 trained parameters: 3 verified, 1 wrong.")
    assert pickle.loads(pickle.dumps(findings.summary)).parameters == verdict


def test_a_block_neither_warns_nor_raises_for_what_is_unknown(dp):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with spmd.typecheck("permissive", on_error="warn") as findings:
            (model := Net())(torch.randn(2, 4)).sum().backward()
            sgd(model)
    assert findings.diagnostics == []
    assert_unknown(findings, ALL, doubts.untyped_parameter(["dp"], False))


def paused(function):
    return spmd.no_typecheck(function)


def vouched_for(x):
    return spmd.assert_type(paused(torch.tanh)(x), {"dp": V})


def hides_a_collective(x):
    with spmd.no_typecheck():
        x = x.tanh() / (count := torch.ones(()))
        dist.all_reduce(count.clone())
    return spmd.assert_type(x, {"dp": V})


def summed_in_a_pause(x):
    with spmd.no_typecheck():
        dist.all_reduce(x)
    return spmd.assert_type(x, {"dp": V})


def loses_its_gradient(x):
    x.register_hook(lambda grad: paused(torch.clone)(grad))
    return x


def gathered_without_gradient(x):
    dist.all_gather([torch.empty_like(x), torch.empty_like(x)], x)
    return x


def declared_after_opaque(x):
    return spmd.assert_type(Opaque.apply(x), {"dp": V})


def recomputed(x):
    return checkpoint(declared_after_opaque, x, use_reentrant=True)


@pytest.mark.parametrize(
    ("between", "doubt"),
    [
        (declared_after_opaque, doubts.undeclared_function("Opaque")),
        (recomputed, doubts.undeclared_function("Opaque")),
        (hides_a_collective, doubts.UNSEEN_FORWARD),
        (summed_in_a_pause, doubts.UNSEEN_FORWARD),
        (loses_its_gradient, doubts.unknown_backward("<lambda>")),
        (gathered_without_gradient, doubts.cut("all_gather")),
    ],
)
def test_a_gap_reaches_only_the_parameters_behind_it(dp, between, doubt):
    with collecting() as findings:
        backward(model := declared(Net(between)))
        reduce(model, dp)
        sgd(model)
    assert_unknown(findings, FIRST, doubt)
    assert having(findings, Standing.VERIFIED) == LAST


def test_an_opaque_gradient_reaches_only_its_own_input(dp):
    @spmd.register_local_autograd_function
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, factor, gain):
            return x * factor * gain

        @staticmethod
        def backward(ctx, grad):
            return grad, None, torch.empty(4)

    with collecting() as findings:
        model = Net(lambda x: Scale.apply(x, 2, model.gain))
        model.gain = nn.Parameter(torch.ones(4))
        backward(declared(model))
        reduce(model, dp)
        sgd(model)
    assert_unknown(findings, ["gain"], doubts.unknown_backward("Scale.backward"))


def test_a_kernel_whose_result_is_declared_is_taken_on_trust(dp):
    with collecting() as findings:
        backward(model := declared(Net(vouched_for)))
        reduce(model, dp)
        sgd(model)
    assert_verified(findings)


@pytest.mark.parametrize(
    ("part", "doubt"),
    [
        ("forward", doubts.UNSEEN_FORWARD),
        ("backward", doubts.UNSEEN_BACKWARD),
        ("update", doubts.UNSEEN_UPDATE),
    ],
)
def test_a_part_of_the_step_that_is_paused(dp, part, doubt):
    def running(name):
        return spmd.no_typecheck() if name == part else contextlib.nullcontext()

    with collecting() as findings:
        model, x = declared(Net()), spmd.assert_type(torch.randn(2, 4), {"dp": V})
        with running("forward"):
            loss = model(x).sum()
        spmd.assert_type(loss, {"dp": P})
        with running("backward"):
            loss.backward()
        reduce(model, dp)
        with running("update"):
            sgd(model)
    assert_unknown(findings, ALL, doubt)


def test_an_update_by_hand_that_is_paused(dp):
    with collecting() as findings:
        model = declared(Net())
        for _ in range(2):
            backward(model)
            paused(in_place)(model)
    assert_unknown(findings, ALL, doubts.UNSEEN_UPDATE)


def test_the_parts_of_a_step_may_be_in_different_blocks(dp):
    with spmd.typecheck("permissive"):
        backward(model := declared(Net(declared_after_opaque)))
    with collecting() as outer:
        reduce(model, dp)
        with collecting() as inner:
            sgd(model)
    for findings in (inner, outer):
        assert_unknown(findings, FIRST, doubts.undeclared_function("Opaque"))


def test_a_pass_that_goes_on_from_another_inherits_its_gaps(dp):
    with collecting() as findings:
        model = declared(Net())
        hidden = model.first(spmd.assert_type(torch.randn(2, 4), {"dp": V}))
        cut = hidden.detach().requires_grad_()
        spmd.assert_type(model.last(declared_after_opaque(cut)).sum(), {"dp": P}).backward()
        hidden.backward(spmd.assert_type(cut.grad, {"dp": V}))
        reduce(model, dp)
        sgd(model)
    assert_unknown(findings, FIRST, doubts.undeclared_function("Opaque"))


def test_an_optimizer_that_never_steps(dp):
    with collecting() as findings:
        model = declared(Net())
        model.first.bias.requires_grad_(False)
        torch.optim.SGD(model.first.parameters())
        backward(model)
        reduce(model.last, dp)
        sgd(model.last)
    assert_unknown(findings, ["first.weight"], doubts.NO_STEP)
    assert having(findings, Standing.VERIFIED) == LAST


def test_a_parameter_needs_a_gradient_at_some_step(dp):
    with collecting() as findings:
        model = declared(Net())
        optimizer = torch.optim.SGD(model.parameters())
        optimizer.step()
        backward(model.first)
        reduce(model.first, dp)
        optimizer.step()
    assert_unknown(findings, LAST, doubts.NO_GRADIENT)
    assert having(findings, Standing.VERIFIED) == FIRST


def test_every_axis_of_the_job_counts():
    with fake_mesh(dp=2, tp=2) as mesh, spmd.set_current_mesh(mesh["dp"]), collecting() as findings:
        backward(model := declared(Net()))
        reduce(model, mesh.get_group("dp"))
        sgd(model)
    assert_unknown(findings, ALL, doubts.untyped_parameter([], False))


def own_loss(y):
    return spmd.assert_type(y.sum(), {"dp": P})


@pytest.mark.parametrize(
    ("loss_of", "matters"),
    [(torch.sum, True), (own_loss, False), (lambda y: own_loss(y) * torch.randn(()), True)],
)
def test_an_input_without_a_type(dp, loss_of, matters):
    with collecting() as findings:
        loss_of((model := declared(Net()))(torch.randn(2, 4))).backward()
        reduce(model, dp)
        sgd(model)
    if matters:
        assert_unknown(findings, ALL, doubts.untyped_value(["dp"]))
    else:
        assert_verified(findings)


@pytest.mark.parametrize("wrap", [DDP, fully_shard])
def test_what_a_wrapper_reduces_needs_no_annotation(dp, wrap):
    with as_a_command() as findings:
        model, scale = wrap(Net()), nn.Parameter(torch.ones(()))
        optimizers = [torch.optim.Adam(each) for each in (model.parameters(), [scale])]
        for _ in range(2):
            (model(torch.randn(2, 4)) * scale).sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    assert_unknown(findings, ["scale"], doubts.untyped_parameter(["dp"], True))
    assert having(findings, Standing.VERIFIED) == ALL


@pytest.mark.parametrize(
    ("between", "doubt"),
    [
        (Opaque.apply, doubts.undeclared_function("Opaque")),
        (paused(torch.tanh), doubts.UNSEEN_FORWARD),
        (gathered_without_gradient, doubts.cut("all_gather")),
    ],
)
def test_a_wrapper_excuses_only_what_is_local(dp, between, doubt):
    with as_a_command() as findings:
        (model := DDP(Net(between)))(torch.randn(2, 4)).sum().backward()
        sgd(model)
    assert_unknown(findings, FIRST, doubt)


def test_a_wrapper_that_does_not_reduce(dp):
    with as_a_command() as findings:
        with (model := DDP(Net())).no_sync():
            model(torch.randn(2, 4)).sum().backward()
        sgd(model)
    assert having(findings, Standing.WRONG) == ALL and len(findings.diagnostics) == 1


@pytest.mark.parametrize("update", [sgd, in_place])
def test_dtensors_follow_their_own_rules(update):
    with fake_mesh(tp=2) as mesh, collecting() as findings:
        layer = nn.Linear(4, 4, bias=False)
        layer.weight = nn.Parameter(distribute_tensor(layer.weight.detach(), mesh, [Shard(0)]))
        x = DTensor.from_local(torch.randn(2, 4), mesh, [Replicate()])
        layer(x).full_tensor().sum().backward()
        update(layer)
    assert_verified(findings, ["weight"])


def test_an_error_in_forward_is_the_only_finding(dp):
    with collecting() as findings:
        model = declared(Net(lambda x: spmd.reinterpret(x, "dp", src=V, dst=P).tanh()))
        backward(model)
        reduce(model, dp)
        sgd(model)
    assert having(findings, Standing.WRONG) == FIRST
    assert {each.code for each in findings.summary.parameters.parameters} == {"SPMD103"}
    assert findings.summary.parameters.warning() is None


def test_an_error_that_is_off_the_way_spoils_nothing(dp):
    with collecting() as findings:
        backward(model := declared(Net()))
        spmd.assert_type(torch.randn(2), {"dp": P}).exp()
        reduce(model, dp)
        sgd(model)
    assert len(findings.errors) == 1 and having(findings, Standing.VERIFIED) == ALL


def test_an_error_that_cannot_be_traced_spoils_everything(dp):
    with collecting() as findings:
        backward(model := declared(Net(lambda x: spmd.assert_type(x, {"dp": I}))))
        reduce(model, dp)
        sgd(model)
    assert findings.errors and having(findings, Standing.VERIFIED) == ()


def test_names_of_several_models_and_of_bare_tensors(dp):
    with collecting() as findings:
        actor, critic = declared(nn.Linear(4, 4, False)), declared(nn.Linear(4, 4, False))
        gains = [spmd.assert_type(torch.randn(4, requires_grad=True), {"dp": V})]
        trainer = SimpleNamespace(scale=spmd.assert_type(nn.Parameter(torch.randn(4)), {"dp": V}))
        backward(lambda x: critic(actor(x)) * gains[0] * trainer.scale)
        reduce(actor, dp), reduce(critic, dp)
        torch.optim.SGD([actor.weight, critic.weight, *gains, trainer.scale]).step()
    assert_verified(findings, ["actor.weight", "critic.weight", "gains[0]", "scale"])


def test_an_observer_hears_of_each_update(dp):
    class Listener(Observer):
        def on_update(self, update):
            heard.append((update.tensor, update.verdict))

    heard = []
    with Checking(observers=lambda: [Listener()]):
        backward(layer := declared(nn.Linear(4, 4, bias=False)))
        reduce(layer, dp)
        sgd(layer)
    assert heard == [(layer.weight, ParameterVerdict("weight", Standing.VERIFIED))]


def test_nothing_is_kept_alive_or_carried_into_copies(dp):
    with collecting() as findings:
        backward(model := declared(Net(declared_after_opaque)))
        reduce(model, dp)
        sgd(model)
        twin, reference = copy.deepcopy(model), weakref.ref(model.first.weight)
        twin.between = torch.tanh
        del model
        gc.collect()
        assert reference() is None
        twin.zero_grad()
        backward(twin)
        reduce(twin, dp)
        sgd(twin)
    assert {f"{name} #2" for name in ALL} <= set(having(findings, Standing.VERIFIED))


def test_ranks_merge_by_stage_and_the_gravest_holds():
    def rank(stage, **standings):
        return Verdict(tuple(ParameterVerdict(*each) for each in standings.items()), stage=stage)

    good, bad = Standing.VERIFIED, Standing.WRONG
    merged = merge_verdicts([rank(0, w=good, a=good), rank(1, w=good), rank(0, w=bad)], 3)
    found = {each.name: each.standing for each in merged.parameters}
    assert found == {"w (stage 0)": bad, "a": good, "w (stage 1)": good}


@pytest.mark.parametrize("fused", [False, True])
def test_master_weights_stay_verified_once_their_update_is_remembered(dp, fused):
    class Own(torch.optim.AdamW):
        pass

    with spmd.typecheck(on_error="collect") as found:
        model = declared(Net())
        masters = [each.detach().clone() for each in model.parameters()]
        optimizer = Own(masters, fused=fused)
        for _ in range(4):
            backward(model)
            reduce(model, dp)
            for master, parameter in zip(masters, model.parameters(), strict=True):
                master.grad, parameter.grad = parameter.grad, None
            optimizer.step()
    parameters = found.summary.parameters
    assert (parameters.verified, parameters.unknown, parameters.wrong) == (4, 0, 0)


@pytest.mark.parametrize("waits", [True, False])
def test_a_sum_that_is_not_waited_for_verifies_nothing(dp, waits):
    with collecting() as findings:
        backward(model := declared(Net()))
        works = [dist.all_reduce(x.grad, group=dp, async_op=True) for x in model.parameters()]
        for work in works if waits else works[1:]:
            work.wait()
        sgd(model)
    assert [each.code for each in findings.diagnostics] == ["SPMD210"] * (not waits)
    assert having(findings, Standing.VERIFIED if waits else Standing.UNKNOWN) == ALL
