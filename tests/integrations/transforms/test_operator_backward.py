import pytest
import torch

import spmd_types as spmd
from spmd_types import I, P, R, V
from tests.helpers import refused


@torch.library.custom_op("transforms::scale", mutates_args=())
def scale(x: torch.Tensor, w: torch.Tensor, backward: str = "plain") -> torch.Tensor:
    return torch.from_numpy(x.detach().numpy() * w.detach().numpy())


def remember(ctx, inputs, output):
    ctx.save_for_backward(*inputs[:2], output)
    ctx.kind = inputs[2]


def backward(ctx, grad):
    x, w, out = ctx.saved_tensors
    if ctx.kind == "kernel":
        return scale(grad, w), scale(grad, x), None
    grad_w = grad * out / w
    if ctx.kind == "reduced":
        grad_w = spmd.all_reduce(grad_w, "dp", dst=R)
    return grad * w, grad_w, None


scale.register_autograd(backward, setup_context=remember)


def step(x, w, kind, src=V):
    out = scale(x, w, kind).sum()
    spmd.reinterpret(out, "dp", src=src, dst=P, expert_mode=True).backward()


@pytest.mark.parametrize("kind", ["plain", "kernel"])
def test_a_backward_that_can_be_followed(local, typed, types, kind):
    x, w = typed(3, dp=V, tp=I), typed(3, tp=I, grad=True)
    step(x, w, kind)
    assert types(w.grad) == "P I"
    assert not local.summary.unverified
    with spmd.no_typecheck():
        torch.testing.assert_close(w.grad, x)


def test_a_backward_that_contradicts_its_forward(local, typed):
    with refused("SPMD204", "`transforms::scale.backward` returns a gradient for `w`"):
        step(typed(3, dp=V, tp=I), typed(3, tp=I, grad=True), "reduced")


def test_a_kernel_that_takes_a_pending_sum_is_unverified(local, typed):
    step(typed(3, tp=I), typed(3, tp=I, grad=True), "kernel", src=R)
    assert any("`transforms.scale` has no rule" in gap.reason for gap in local.summary.unverified)


def test_in_forward_it_is_refused(local, typed, types):
    assert types(torch.ops.transforms.scale(typed(3, dp=V), typed(3))) == "V R"
    with refused("SPMD103"):
        scale(typed(3, dp=P), typed(3))


@torch.library.triton_op("transforms::accumulate", mutates_args=["total"])
def accumulate(total: torch.Tensor, x: torch.Tensor) -> None:
    total.detach().numpy()[:] += x.numpy()


def test_a_triton_op_is_typed_by_its_schema(local, typed, types):
    total = typed(3)
    accumulate(total, typed(3, dp=V))
    assert types(total) == "V R"
    with torch.no_grad(), refused("SPMD107"):
        accumulate(torch.nn.Parameter(typed(3)), typed(3, dp=V))


def test_what_a_backward_kernel_writes_is_unknown(local, typed, types):
    total, w = typed(3), typed(3, tp=I, grad=True)
    w.register_hook(lambda grad: accumulate(total, grad))
    step(typed(3, dp=V, tp=I), w, "plain")
    assert types(total) == "? ?"


def test_under_vmap_the_backward_is_unverified(local, typed, types):
    out = torch.vmap(scale)(typed(2, 3, dp=V), typed(2, 3, grad=True))
    assert types(out) == "V R"
    assert any("under a transform" in gap.reason for gap in local.summary.unverified)
