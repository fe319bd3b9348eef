"""Everyday training code, which must pass, beside the faults that look most like it."""

import linecache

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

import spmd_types as spmd
from spmd_types import I, P, R, S, V
from spmd_types.testing import fake_mesh
from tests.checker.helpers import on_tp, parameter, total, typed
from tests.helpers import refused


def test_a_model_is_built_inside_the_block(checking):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(4, 4, padding_idx=0)
            self.head = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
            self.position = nn.Parameter(torch.randn(4) * 0.02)

        def forward(self):
            return torch.randn(4) * self.position

    model = spmd.annotate(Model(), {"*": I})
    assert {on_tp(p) for p in model.parameters()} == {I}
    with refused(101):
        model()


def test_a_shard_is_initialised_by_rejection_sampling(checking_globally):
    assert on_tp(nn.init.trunc_normal_(parameter(S(0)))) == S(0)


def test_loading_by_assignment_keeps_types(checking):
    state = nn.BatchNorm1d(4).state_dict()
    with spmd.no_typecheck():
        state = {name: value.clone() for name, value in state.items()}
    with torch.device("meta"):
        model = spmd.annotate(nn.BatchNorm1d(4), {"*": I, "bias": {"tp": S(0)}})
    model.load_state_dict(state, assign=True)
    assert [on_tp(x) for x in (model.weight, model.bias, model.running_var)] == [I, S(0), I]


def test_an_undeclared_parameter_points_to_annotate(checking):
    with refused(101, "spmd.annotate"):
        nn.Linear(4, 4)(typed(V))


def test_zeros_that_were_declared_make_a_parameter_of_that_type(checking):
    bias = nn.Parameter(spmd.assert_type(torch.zeros(4), R), requires_grad=False)
    with refused(107):
        bias += typed(V, 4)


def test_broadcast_needs_no_annotation(checking, tp):
    noise = torch.randn(4)
    dist.broadcast(noise, 0, tp)
    assert on_tp(noise) is R


def test_a_list_of_zeros_accumulates_pending_sums(checking):
    sums = torch.tensor([0.0, 0.0])
    sums += typed(P, 2)
    assert on_tp(sums) is P
    with refused(104):
        torch.tensor([0.0, 1.0]) + typed(P, 2)


@pytest.mark.parametrize(
    "pack",
    [
        lambda loss: torch.tensor([loss, 4]),
        lambda loss: torch.stack([loss, torch.tensor(4.0)]),
        lambda loss: torch.stack([loss, typed(V).sum()]),
        lambda loss: torch.cat([loss.view(1), torch.ones(1)]),
    ],
)
def test_a_loss_and_a_count_share_one_all_reduce(checking, tp, pack):
    packed = pack(total(typed(V)))
    with pytest.raises(spmd.SpmdTypeError, match="only a part"):
        packed.sum()
    dist.all_reduce(packed, group=tp)
    assert on_tp(packed[0] / packed[1]) is R


def test_a_reduced_metric_is_not_packed_with_a_pending_one(checking):
    with refused(104):
        torch.stack([total(typed(V)), typed(R).sum()])


@pytest.mark.parametrize("kind", [R, I])
def test_a_term_times_zero_keeps_a_parameter_in_the_graph(checking, kind):
    loss, unused = total(parameter(V)), parameter(kind)
    (loss + 0 * unused.sum()).backward(retain_graph=True)
    assert on_tp(unused.grad) is kind.backward_type()
    loss += sum(x.sum() * 0 for x in (unused, unused))
    assert on_tp(loss + ((unused * 0.0).sum() + unused.mean() * 0)) is P
    for term in (2 * unused.sum(), 0 * unused.sum() + 1, unused.sum() * typed(R).sum().mul(0)):
        with pytest.raises(spmd.SpmdTypeError):
            loss + term


def test_stochastic_depth_on_a_sharded_batch(checking_globally):
    x = typed(S(0))
    assert on_tp(x * x.new_empty(4, 1).bernoulli_(0.9)) == S(0)


def test_noise_like_a_refused_result_causes_no_second_error(tp):
    with spmd.typecheck(on_error="collect") as findings:
        x = typed(P).relu()
        x + torch.empty_like(x).uniform_()
    assert [error.code for error in findings.errors] == ["SPMD103"]


def test_distributions_follow_a_sharded_batch(checking_globally):
    normal = torch.distributions.Normal(parameter(S(0)), typed(S(0)).exp())
    assert on_tp(normal.log_prob(normal.rsample())) == S(0)
    assert on_tp(torch.distributions.Categorical(logits=typed(S(0))).entropy()) == S(0)


def test_scattered_gradients_need_no_spec(checking_globally, tp):
    weight = parameter(R)
    (typed(S(0)) @ weight).sum().backward()
    like_shard, plain = torch.empty_like(typed(S(0), 2, 4)), torch.empty(2, 4)
    for buffer in (like_shard, plain):
        dist.reduce_scatter(buffer, list(weight.grad.chunk(2)), group=tp)
    assert on_tp(like_shard.square().sum()) is P
    assert on_tp(plain * 0.1) is V


def test_a_varying_scalar_needs_no_spec(checking_globally):
    offset = spmd.Scalar(1, {"tp": V})
    assert on_tp(typed(R).narrow(0, offset, 2)) is V
    assert on_tp(typed(S(1)) + offset) == S(1)


def test_new_tensor_may_be_declared_like_its_receiver(checking):
    assert on_tp(spmd.assert_type(typed(V).new_tensor([1.0]), V)) is V


def test_new_tensor_has_the_axes_of_its_receiver_without_a_mesh():
    types = {spmd.MeshAxis.of(2, 1): V}
    x = spmd.assert_type(torch.randn(4), types)
    with spmd.typecheck():
        assert spmd.get_local_type(x + x.new_tensor([1.0])) == types


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers_follow_the_batch_but_not_time(checking_globally, layer):
    model = spmd.annotate(layer(4, 4, batch_first=True), {"*": R})
    steps, state = model(typed(S(0), 2, 3, 4))
    assert on_tp(steps) == S(0)
    assert on_tp(state[0] if layer is nn.LSTM else state) == S(1)
    with refused(302):
        model(typed(S(1), 2, 3, 4))


def test_a_recurrent_cell_follows_the_batch(checking_globally):
    cell = spmd.annotate(nn.LSTMCell(4, 4), {"*": R})
    assert [on_tp(x) for x in cell(typed(S(0)))] == [S(0), S(0)]


@pytest.mark.parametrize("op", [dist.ReduceOp.SUM, dist.ReduceOp.AVG])
def test_the_gradient_of_a_shard_is_not_reduced(checking, tp, op):
    weight = parameter(S(0))
    total(weight).backward()
    dist.all_reduce(weight.grad, op, tp)
    with refused(107, "which `tp` shards"):
        torch.optim.SGD([weight]).step()


def test_a_sharded_parameter_is_not_broadcast(checking, tp):
    dist.broadcast(parameter(R).data, 0, tp)
    weight = parameter(S(0))
    with refused(107, "copies of each other"):
        dist.broadcast(weight.data, 0, tp)


def test_a_scale_that_depends_on_local_overflows_is_named(checking):
    weight, scaler = parameter(S(0)), torch.amp.GradScaler("cpu")
    scaler.scale(total(weight)).backward()
    scaler.step(torch.optim.SGD([weight]))
    scaler.update()
    with refused(105, "GradScaler multiplies the loss"):
        scaler.scale(total(weight))


def test_the_advice_on_scaling_shards_passes(checking, tp):
    weight, scaler = parameter(S(0)), ShardedGradScaler("cpu", process_group=tp)
    optimizer = torch.optim.SGD([weight])
    for _ in range(2):
        scaler.scale(total(weight)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert checking.errors == []


def test_a_loss_with_no_name_is_called_the_loss(checking):
    with refused(202, "starts from the loss"):
        parameter(R).sum().backward()


def test_a_value_that_is_only_guessed_to_be_replicated_may_meet_an_invariant_one():
    with fake_mesh(tp=2), spmd.typecheck("permissive", on_error="collect") as findings:
        x = typed(I, grad=True)
        undeclared = torch.randn(4, requires_grad=True)
        assert on_tp(x + undeclared * torch.ones(4)) is I
        assert not findings.errors and findings.summary.ops_unverified
        x + parameter(R)
    assert [each.code for each in findings.errors] == ["SPMD102"]


def test_a_residual_that_meets_an_unsummed_product_is_told_to_sum_it(checking):
    x = typed(I, grad=True)
    with refused(102, "sum it first"):
        x + typed(V)
    with refused(102) as caught:
        x @ typed(V)
    assert "sum it first" not in str(caught.value)


def test_a_finding_is_placed_at_the_call_and_not_in_a_mode_that_passes_it_on():
    class Passing(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func(*args, **(kwargs or {}))

    with fake_mesh(tp=2), Passing(), spmd.typecheck(), refused(202) as caught:
        typed(V, grad=True).sum().backward()
    location = caught.value.diagnostic.location
    assert ".backward()" in linecache.getline(location.file, location.line)
