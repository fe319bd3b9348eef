"""Shards and stages, with Functions that nothing declares."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

from spmd_types import register_local_autograd_function
from tests.infer.inferring import doubts, finds, inferred, named, passes, shown
from tests.verify.steps import Block, Enter, Leave, average, batches, blocks, loss_of, mlp, train

GRID = {"dp": 2, "tp": 2}


def tensor_parallel(mesh, fault=None, call=lambda model, x: model(x), averages_on="dp"):
    model = blocks(mesh.get_group("tp"), fault)
    train(
        model,
        lambda: average(model.parameters(), mesh.get_group(averages_on)),
        loss=lambda x: loss_of(call(model, x)),
        data=batches(part=(mesh.get_local_rank("dp"), 2)),
    )


def test_a_correct_program_is_verified_with_its_biases_of_zeros():
    assert len(passes(tensor_parallel, mesh=GRID).parameters) == 16


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_hide_nothing(reentrant):
    def call(model, x):
        return checkpoint(model[1:], model[0](x), use_reentrant=reentrant)

    passes(tensor_parallel, None, call, mesh=GRID)
    finds(611, tensor_parallel, "no sum", call, mesh=GRID, says="`Enter.backward`")


@pytest.mark.parametrize(
    ("fault", "says", "at"),
    [
        ("no sum", "over `tp` in `Enter.backward`", "def backward"),
        ("no Function", "pass the input through a Function", "Leave.apply"),
        ("extra sum", "do not sum the gradient in `Leave.backward`", "def backward"),
    ],
)
def test_a_fault_in_backward_is_one_finding(fault, says, at):
    result = finds(611, tensor_parallel, fault, mesh=GRID, says=says, at=at)
    assert {"3.weight", "3.bias", "2.down_bias"} <= named(result, "VERIFIED")
    assert {"0.weight", "1.up", "2.norm.weight"} <= named(result, "WRONG")


def test_a_reduction_on_the_wrong_group_is_not_learnt():
    def step(mesh):
        tensor_parallel(mesh, averages_on="tp")

    result = inferred(step, mesh=GRID)
    assert {each.code for each in result.diagnostics} == {"SPMD611", "SPMD613"}
    assert not named(result, "VERIFIED")


def test_a_function_that_sums_on_the_wrong_group():
    def step(mesh):
        torch.manual_seed(0)
        first, block = nn.Linear(6, 6), Block(mesh.get_group("tp"))
        model = nn.Sequential(first, block)

        def loss(x):
            hidden = Enter.apply(first(x), mesh.get_group("dp"))
            return loss_of(Leave.apply(hidden @ block.up.T @ block.down.T, block.group))

        own = [*first.parameters(), block.up, block.down]
        train(
            model,
            lambda: average(own, mesh.get_group("dp")),
            loss=loss,
            optimizer=torch.optim.SGD(own),
            data=batches(part=(mesh.get_local_rank("dp"), 2)),
        )

    finds(611, step, mesh=GRID, says="over `dp`, where its input differs", wrong="0.weight 0.bias")


def test_shards_that_start_equal_are_known_by_their_use():
    result = finds(618, tensor_parallel, "equal shards", mesh=GRID, says="`2.up` and `2.down`")
    assert len(named(result, "VERIFIED")) == 16


@pytest.mark.parametrize("stages", [2, 3])
def test_a_tied_weight_in_a_pipeline(stages):
    def step(mesh, adds):
        stage, dp = mesh.get_local_rank("pp"), mesh.get_group("dp")
        torch.manual_seed(0)
        layers = [nn.Linear(6, 6) for _ in range(stages)]
        with torch.no_grad():
            layers[-1].weight.copy_(layers[0].weight)
        model, rank = layers[stage], dist.get_rank()
        ends = [dist.new_group([at, at + 2 * (stages - 1)]) for at in range(2)][rank % 2]
        optimizer = torch.optim.SGD(model.parameters())
        for x in batches(part=(mesh.get_local_rank("dp"), 2)):
            if stage:
                dist.recv(x := torch.zeros(4, 6), rank - 2)
            output = model(x.requires_grad_())
            if stage == stages - 1:
                loss_of(output).backward()
            else:
                dist.send(output.detach(), rank + 2)
                dist.recv(gradient := torch.zeros(4, 6), rank + 2)
                output.backward(gradient)
            if stage:
                dist.send(x.grad, rank - 2)
            if adds and stage in (0, stages - 1):
                dist.all_reduce(model.weight.grad, group=ends)
            average(model.parameters(), dp)
            optimizer.step()
            optimizer.zero_grad()

    mesh = {"pp": stages, "dp": 2}
    assert len(passes(step, True, mesh=mesh).parameters) == 2 * stages
    finds(611, step, False, mesh=mesh, says="tied to a weight of another pipeline stage")


def test_a_write_to_a_view_does_not_hide_what_a_function_did():
    def step(mesh):
        torch.manual_seed(dist.get_rank())
        model = nn.Linear(6, 6)

        def loss(x):
            partial = model(x).clone()
            partial[:, 1:] = 0
            return loss_of(Leave.apply(partial, mesh.get_group("dp")) * x)

        train(model, loss=loss)

    finds(611, step, says="use the result differently", wrong="weight bias")


@pytest.mark.parametrize("start", [[1.0], [1.0, 2, 3, 4, 5, 6]])
def test_a_scalar_or_a_loaded_vector_beside_a_shard_is_not_taken_for_one(start):
    def step(mesh):
        group = mesh.get_group("dp")
        torch.manual_seed(dist.get_rank())
        model = nn.Linear(6, 6, bias=False)
        model.gain = nn.Parameter(torch.tensor(start))

        def loss(x):
            return loss_of(Leave.apply(x @ (model.weight * model.gain), group))

        train(model, loss=loss, data=batches(part=(0, 1)))

    doubts(step, says="used as a shard might be", unknown="gain")


def test_a_gradient_passes_from_an_undeclared_function_to_a_declared_one():
    @register_local_autograd_function
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            return grad * 2

    def step(mesh):
        torch.manual_seed(dist.get_rank())
        model = nn.Linear(6, 6)
        group = mesh.get_group("dp")
        train(model, loss=lambda x: loss_of(Leave.apply(Double.apply(model(x)), group) * x))

    finds(611, step, says="use the result differently", wrong="weight bias")


def test_a_weight_that_gets_the_same_gradient_as_an_activation():
    def step(mesh):
        torch.manual_seed(0)
        model, group = nn.Linear(6, 6), mesh.get_group("dp")
        torch.manual_seed(1 + dist.get_rank())
        model.own = nn.Parameter(torch.randn(8, 6))

        def loss(x):
            hidden = Enter.apply(model(x), group) + model.own
            return loss_of(Leave.apply(hidden.tanh(), group))

        train(model, loss=loss, data=batches(part=(0, 1)))

    passes(step)


def test_a_sum_that_is_dropped_between_two_blocks_is_blamed_once():
    def step(mesh):
        group = mesh.get_group("dp")
        torch.manual_seed(dist.get_rank())
        model = nn.Sequential(*(nn.Linear(6, 6, bias=False) for _ in range(3)))

        def loss(x):
            for layer in model:
                x = Leave.apply(layer(Enter.apply(x, group, False)), group)
            return loss_of(x)

        train(model, loss=loss, data=batches(part=(0, 1)))

    finds(611, step, says="in `Enter.backward`", wrong="0.weight 1.weight")


def test_a_copy_is_not_taken_for_a_shard_when_fsdp_gathers_it_among_shards():
    def step(mesh):
        torch.manual_seed(0)
        heads = nn.Unflatten(-1, (-1, 4)), nn.RMSNorm(4), nn.Flatten()
        model = nn.Sequential(nn.Linear(6, 16), *heads, nn.Linear(16, 4))
        parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "4": RowwiseParallel()})
        fully_shard(model, mesh=mesh["dp"])
        optimizer = torch.optim.SGD(model.parameters(), foreach=False)
        train(model, optimizer=optimizer, data=batches(part=(mesh.get_local_rank("dp"), 2)))

    doubts(step, mesh=GRID, says="starts equal on `tp`", unknown="2.weight")


def test_a_parallel_loss_that_lacks_a_sum_in_forward():
    class Loss(torch.autograd.Function):
        @staticmethod
        def forward(ctx, logits, sums):
            picked, total = logits[:, 0].clone(), logits.exp().sum(1)
            for each in (picked, total) if sums else (picked,):
                dist.all_reduce(each)
            ctx.gradient = logits.exp() / total[:, None] - torch.eye(logits.shape[1])[0]
            return total.log() - picked

        @staticmethod
        def backward(ctx, grad):
            return ctx.gradient * grad[:, None], None

    def step(mesh, sums):
        torch.manual_seed(dist.get_rank())
        model = nn.Linear(6, 4, bias=False)
        train(model, loss=lambda x: Loss.apply(model(x), sums).mean(), data=batches(part=(0, 1)))

    passes(step, True)
    finds(611, step, False, says="a reduction that\nforward lacks", wrong="weight")


@pytest.mark.parametrize("masks", ["by filling", "by a product"])
def test_a_vocabulary_parallel_lookup_needs_one_batch(masks):
    def step(mesh, seeds):
        group, start = mesh.get_group("tp"), 4 * dist.get_rank()
        torch.manual_seed(0)
        model = nn.Embedding.from_pretrained(torch.randn(8, 6)[start : start + 4], freeze=False)
        generator = torch.Generator().manual_seed(seeds[dist.get_rank()])

        def loss(tokens):
            is_own = (tokens >= start) & (tokens < start + 4)
            own = tokens - start
            own = own.masked_fill(~is_own, 0) if masks == "by filling" else is_own * own
            return loss_of(Leave.apply(model(own) * is_own[:, None], group))

        train(model, loss=loss, data=[torch.randint(8, (5,), generator=generator) for _ in "ab"])

    passes(step, (1, 1), mesh={"tp": 2})
    finds(611, step, (1, 2), mesh={"tp": 2}, says="look up different batches", wrong="weight")


def two_stages(mesh, fault=None):
    stage = dist.get_rank()
    optimizer = torch.optim.SGD((model := mlp(6, 8, 6, seed=stage)).parameters())
    for x in batches(2, part=(0, 1)):
        if stage:
            dist.recv(x := torch.zeros(8, 6), 0)
            loss_of(model(x.requires_grad_())).backward()
            dist.send(x.detach() if fault == "activation" else x.grad, 0)
        else:
            dist.send((output := model(x)).detach(), 1)
            dist.recv(gradient := torch.zeros(8, 6), 1)
            output.backward(gradient)
        squares = sum(each.grad.norm() ** 2 for each in model.parameters())
        if fault != "own norm":
            dist.all_reduce(squares)
        for each in model.parameters():
            each.grad *= (1 / squares.sqrt()).clamp(max=1)
            each.grad *= (1 / each.grad.norm()).clamp(max=1)  # Its own is the same on any stage.
            each.grad /= 2 if fault == "halved" and stage else 1
        optimizer.step()
        optimizer.zero_grad()


def test_stages_clip_by_one_norm():
    passes(two_stages, mesh={"pp": 2})
    finds(611, two_stages, "own norm", mesh={"pp": 2}, says="over the stages", at="squares.sqrt")


@pytest.mark.parametrize(
    ("fault", "says", "count"),
    [("activation", "no backward has made", 4), ("halved", "by 2 times", 8)],
)
def test_stages_that_do_not_fit_together_are_not_verified(fault, says, count):
    result = inferred(two_stages, fault, mesh={"pp": 2})
    assert len(named(result, "UNKNOWN")) == count and says in shown(result)


class Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, returns=True):
        ctx.returns = returns
        dist.all_to_all_single(received := torch.empty_like(x), x.contiguous())
        return received

    @staticmethod
    def backward(ctx, grad):
        return Exchange.apply(grad) if ctx.returns else grad, None


def test_a_norm_inside_an_expert_is_not_taken_for_a_copy():
    def step(mesh, returns=True):
        model = nn.Sequential(nn.LayerNorm(6, bias=False), mlp(seed=dist.get_rank()))

        def loss(x):
            return loss_of(Exchange.apply(model(Exchange.apply(x.requires_grad_())), returns))

        train(model, lambda: [each.grad.div_(2) for each in model.parameters()], loss=loss)

    doubts(step, says="as a shard might be", unknown="0.weight")
    finds(611, step, False, says="make the opposite exchange")


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        dist.all_gather(parts := [torch.empty_like(x) for _ in range(2)], x)
        return torch.cat(parts)

    @staticmethod
    def backward(ctx, grad):
        dist.reduce_scatter(own := torch.empty_like(grad.chunk(2)[0]), list(grad.chunk(2)))
        return own


def test_shards_that_a_function_gathers_are_one_weight():
    def step(mesh):
        model = nn.Linear(6, 2, bias=False)
        train(model, loss=lambda x: loss_of(x @ Gather.apply(model.weight).T))

    passes(step)


def test_a_vector_that_meets_a_part_of_the_sequence_needs_a_sum_of_its_own():
    def step(mesh):
        model = nn.Linear(6, 6, bias=False)
        model.shift = nn.Parameter(torch.zeros(6))

        def loss(x):
            return loss_of(Leave.apply(model(Gather.apply(x + model.shift)), mesh.get_group("dp")))

        train(model, loss=loss)

    finds(611, step, says="the gradients over `dp` before the step", at="step()", wrong="shift")


def test_biases_of_zeros_are_still_known_for_shards_in_a_flat_buffer():
    def step(mesh):
        model = blocks(mesh.get_group("tp"))
        parameters = [*model.parameters()]
        nn.utils.vector_to_parameters(
            nn.utils.parameters_to_vector(parameters).detach(), parameters
        )
        parameters[-1].data.copy_(torch.randn(4))
        train(model, data=batches(part=(0, 1)))

    passes(step, mesh={"tp": 2})


@pytest.mark.parametrize("size", [6, 3])
def test_zeros_that_are_added_to_a_shards_output_are_its_bias_if_they_span_it(size):
    def step(mesh):
        torch.manual_seed(dist.get_rank())
        model = nn.Linear(6, 6, bias=False)
        model.shift = nn.Parameter(torch.zeros(size))

        def loss(x):
            heads = model(x).unflatten(1, (-1, size)) + model.shift
            return loss_of(Leave.apply(heads.tanh().sum(1), mesh.get_group("dp")))

        train(model, loss=loss, data=batches(part=(0, 1)))

    if size == 6:
        passes(step)
    else:
        doubts(step, says="used as a shard might be", unknown="shift")
