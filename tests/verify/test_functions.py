"""Gradients that are not plain derivatives, recomputation, and what cannot be differentiated."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.nn.functional import all_reduce
from torch.utils.checkpoint import checkpoint

from tests.verify.steps import (
    TP,
    average,
    batches,
    blocks,
    ddp,
    finds,
    loss_of,
    mlp,
    named,
    passes,
    summed,
    train,
    whole_batches,
)


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return (x * 4).round() / 4

    @staticmethod
    def backward(ctx, grad):
        return grad


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -0.3 * grad


class AddLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, extra):
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad, torch.tensor(0.7)


class Kernel(torch.autograd.Function):
    """As an extension does, it fills a buffer where no op is seen."""

    @staticmethod
    def forward(ctx, x, group=None):
        ctx.save_for_backward(x)
        out = torch.empty_like(x)
        out.numpy()[:] = x.detach().numpy() ** 3
        return out if group is None else summed(out, group)

    @staticmethod
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0] ** 2 * grad, None


MEANT = {
    "straight-through": (StraightThrough.apply, [620]),
    "straight-through by detach": (lambda x: x + (x.round() - x).detach(), []),
    "reversal beside a direct use": (lambda x: x.sin() + Reversal.apply(x).cos(), [620]),
    "an added loss": (lambda x: AddLoss.apply(x, x.square().mean()), [620]),
    "a kernel": (Kernel.apply, []),
    "reversal, bound early": (Reversal.apply, [620]),
    "a leaf that cuts": (lambda x: x + x.detach().requires_grad_().sin(), []),
}


@pytest.mark.parametrize("name", MEANT)
def test_a_gradient_that_is_meant(name):
    function, hints = MEANT[name]

    def step(mesh, reduces):
        model = mlp()
        loss = lambda x: loss_of(model[2](function(model[0](x))))  # noqa: E731
        train(model, lambda: average((model if reduces else model[2]).parameters()), loss=loss)

    passes(step, True, hints=hints)
    finds(611, step, False, wrong="0.weight 0.bias")


@pytest.mark.parametrize("name", list(MEANT)[:5])
def test_it_is_meant_where_ranks_share_the_gradient(name):
    function, hints = MEANT[name]

    def step(mesh):
        model = blocks(mesh.get_group())
        model[2].norm.register_forward_hook(lambda module, args, out: function(out))
        train(model, data=whole_batches())

    passes(step, mesh=TP, hints=hints)


def test_a_function_that_is_its_forwards_derivative_is_not_remarked_on():
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x**3

        @staticmethod
        def backward(ctx, grad):
            return 3 * ctx.saved_tensors[0] ** 2 * grad

    def step(mesh):
        model = ddp(mlp())
        train(model, loss=lambda x: loss_of(Cube.apply(model(x))))

    passes(step)


def test_a_kernel_beside_a_collective_makes_what_is_behind_it_unknown():
    def step(mesh):
        model = mlp()
        loss = lambda x: loss_of(model[2](Kernel.apply(model[0](x), mesh.get_group())) + x[:, :4])  # noqa: E731
        train(model, lambda: average(model.parameters()), loss=loss)

    result = finds(706, step, says="`Kernel` runs a kernel that cannot be seen into")
    assert named(result, "UNKNOWN") == {"0.weight", "0.bias"}


def test_an_op_with_no_derivative_makes_what_is_behind_it_unknown():
    class Zeta(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, group):
            return summed(torch.special.zeta(x.abs() + 2, 2.0), group)

        @staticmethod
        def backward(ctx, grad):
            return grad, None

    def step(mesh):
        model = mlp()
        loss = lambda x: loss_of(model[2](Zeta.apply(model[0](x), mesh.get_group())) + x[:, :4])  # noqa: E731
        train(model, lambda: average(model.parameters()), loss=loss)

    result = finds(706, step, says="`special_zeta` has no derivative", at="special.zeta")
    assert named(result, "UNKNOWN") == {"0.weight", "0.bias"}


@pytest.mark.parametrize("reentrant", [True, False])
class TestCheckpointing:
    def test_with_tensor_parallelism(self, reentrant):
        def step(mesh, fault):
            model = blocks(mesh.get_group(), fault)
            loss = lambda x: loss_of(checkpoint(model[1:], model[0](x), use_reentrant=reentrant))  # noqa: E731
            train(model, loss=loss, data=whole_batches())

        passes(step, None, mesh=TP)
        finds(611, step, "no sum", mesh=TP, says="`Enter.backward`")

    def test_cuts_inside_it_are_meant(self, reentrant):
        def step(mesh):
            model = mlp()

            def body(x):
                with torch.no_grad():
                    scale = x.std()
                hidden = x.sin()
                return model[2](StraightThrough.apply(hidden) / scale + hidden.detach())

            loss = lambda x: loss_of(checkpoint(body, model[0](x), use_reentrant=reentrant))  # noqa: E731
            train(model, lambda: average(model.parameters()), loss=loss)

        passes(step, hints=[620])

    def test_a_recomputation_that_draws_anew(self, reentrant):
        def step(mesh, keeps):
            model = mlp()
            torch.manual_seed(mesh.get_rank())
            body = lambda x: F.dropout(x, 0.5).tanh()  # noqa: E731
            options = {"use_reentrant": reentrant, "preserve_rng_state": keeps}
            loss = lambda x: loss_of(model[2](checkpoint(body, model[0](x), **options)))  # noqa: E731
            train(model, lambda: average(model.parameters()), loss=loss)

        passes(step, True)
        finds(611, step, False, says="recomputation", wrong="0.weight 0.bias")


LAYERS = {
    "attention": lambda: nn.TransformerEncoderLayer(6, 2, 8, dropout=0.1),
    "recurrent": lambda: nn.LSTM(6, 5, 2),
    "convolution": lambda: nn.Sequential(
        nn.Unflatten(1, (2, 3)), nn.Conv1d(2, 4, 2), nn.ReLU(inplace=True), nn.MaxPool1d(2)
    ),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(6, 4)),
    "random slopes": lambda: nn.Sequential(nn.Linear(6, 4), nn.RReLU()),
}
TRICKS = {
    "complex": lambda x: (torch.fft.rfft(x) * torch.fft.rfft(x.sin()).conj()).imag + x[:, :3],
    "windows": lambda x: x.unfold(1, 3, 1).prod(-1) + x[:1, :2].expand(4, 2),
    "writes": lambda x: torch.zeros(4, 6).index_add(1, torch.tensor([0, 0, 2, 5]), x).mul_(2),
    "slices": lambda x: F.pad(x, (1, -1)).clone().index_put_((torch.tensor([0]),), x[1]),
    "vmap": torch.vmap(lambda row: row.softmax(0) * row),
}


@pytest.mark.parametrize("name", [*LAYERS, *TRICKS])
def test_ordinary_layers(name):
    def step(mesh):
        torch.manual_seed(0)
        model = ddp(LAYERS[name]() if name in LAYERS else mlp())
        torch.manual_seed(mesh.get_rank())
        finish = TRICKS.get(name, lambda out: out[0] if isinstance(out, tuple) else out)
        train(model, loss=lambda x: loss_of(finish(model(x))), data=batches(2))

    passes(step)


def test_a_buffer_that_a_product_ignores_is_no_hidden_kernel():
    def step(mesh):
        model = mlp()

        def forward(x):
            scores = torch.addmm(torch.empty(len(x), 8), x, model[0].weight.T, beta=0)
            return model[1:](all_reduce(scores + model[0].bias))

        def loss(x):
            return loss_of(checkpoint(forward, x.requires_grad_(), use_reentrant=True))

        train(model, lambda: average(model.parameters()), loss=loss)

    passes(step)


def test_a_function_may_be_given_a_placeholder():
    class Ignoring(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x, placeholder: x * 2)
        backward = staticmethod(lambda ctx, grad: (grad * 2, None))

    def step(mesh):
        storage = torch._C._construct_storage_from_data_pointer(0, torch.device("cpu"), 16)
        model, placeholder = ddp(mlp()), torch.empty(0).set_(storage, 0, (4,))
        train(model, loss=lambda x: loss_of(Ignoring.apply(model(x), placeholder)))

    passes(step)
