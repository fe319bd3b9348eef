"""`assert_matches_reference`: each fault beside the correct step that it was planted in."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import spmd_types as spmd
from spmd_types import I, P, R, S
from spmd_types.testing import assert_matches_reference

DP_TP = {"dp": 2, "tp": 2}


def piece(full, mesh, **types):
    """This rank's part of `full`, declared."""
    for axis, typ in types.items():
        if isinstance(typ, S):
            full = full.chunk(mesh[axis].size(), typ.dim)[mesh.get_local_rank(axis)]
    return full.clone(), types


class Linear(nn.Module):
    def __init__(self, mesh, dim):
        super().__init__()
        with spmd.no_typecheck():
            value, types = piece(torch.randn(8, 8) / 3, mesh, dp=R, tp=S(dim))
            self.weight = nn.Parameter(value.to(mesh.device_type))
        spmd.assert_type(self.weight, types)

    def forward(self, x):
        return nn.functional.linear(x, self.weight)


class Gather(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def forward(self, x):
        if self.fault != "layout":
            return spmd.all_gather(x, "tp", src=S(1), dst=I)
        # The types are all in order, but the pieces are put one below the other.
        with spmd.local():
            stacked = spmd.all_gather(x, "tp", src=spmd.V, dst=I).reshape(len(x), -1)
        return spmd.assert_type(stacked, {"dp": S(0), "tp": I})


class Model(nn.Module):
    def __init__(self, mesh, fault):
        super().__init__()
        self.up, self.down, self.head = Linear(mesh, 0), Linear(mesh, 1), Linear(mesh, 0)
        self.gather = Gather(fault)

    def forward(self, x):
        hidden = self.up(spmd.convert(x, "tp", src=I, dst=R)).tanh()
        return self.gather(self.head(spmd.all_reduce(self.down(hidden), "tp", dst=R)))


def step(mesh, fault=None):
    model = Model(mesh, fault)
    with spmd.no_typecheck():
        (x, types), (target, _) = (piece(torch.randn(4, 8), mesh, dp=S(0), tp=I) for _ in "xy")
        x, target = x.to(mesh.device_type), target.to(mesh.device_type)
    x, target = spmd.assert_type((x, target), types)
    loss = spmd.assert_type((model(x) - target).square().sum() / 4, {"dp": P, "tp": I})
    loss.backward()
    for name, parameter in model.named_parameters():
        dist.all_reduce(parameter.grad, group=mesh.get_group("dp"))
        if name == "down.weight" and fault in ("large", "small"):
            parameter.grad *= mesh["dp"].size() ** (1 if fault == "large" else -1)
    return {"loss": loss}


def test_a_correct_step_matches(backend):
    assert assert_matches_reference(step, mesh=DP_TP, backend=backend) is None


@pytest.mark.parametrize(
    ("fault", "words"), [("large", "2 times the reference"), ("small", "1/2 of the reference")]
)
def test_a_gradient_that_is_off_by_the_axis_size(fault, words, backend):
    with pytest.raises(AssertionError) as caught:
        assert_matches_reference(step, fault, mesh=DP_TP, backend=backend)
    first, second = str(caught.value).splitlines()[:2]
    assert first.endswith("in the gradient of `down.weight`")
    assert f"{words}, and 2 is the size of `dp`" in second
    assert "also different" not in str(caught.value)


def test_a_gather_laid_out_on_the_wrong_dim(backend):
    with pytest.raises(AssertionError) as caught:
        assert_matches_reference(step, "layout", mesh=DP_TP, backend=backend)
    first, second, third = str(caught.value).splitlines()[:3]
    assert first.endswith("in the output of `gather`")
    assert "laid out differently" in second
    assert third.endswith("the output of `head`")


def test_a_reference_of_its_own():
    def parallel(mesh):
        with spmd.no_typecheck():
            return spmd.assert_type(torch.full((2,), dist.get_rank() + 1.0), {"tp": P})

    assert_matches_reference(parallel, mesh={"tp": 2}, reference=lambda _: torch.full((2,), 3.0))
    with pytest.raises(AssertionError, match=r"it is 3 at \[0\], and the reference 3.1 "):
        assert_matches_reference(parallel, mesh={"tp": 2}, reference=lambda _: torch.ones(2) * 3.1)
    assert_matches_reference(
        parallel, mesh={"tp": 2}, reference=lambda _: torch.ones(2) * 3.1, rtol=0.1
    )


@pytest.mark.parametrize(
    ("result", "words"),
    [
        (lambda: spmd.assert_type(torch.rand(2) + dist.get_rank(), R), "ranks 0 and 1 hold"),
        (lambda: torch.rand(2) + dist.get_rank(), "does not say how the ranks of `tp` combine"),
        (lambda: torch.tensor(float("nan")), "it holds NaN, as the reference does"),
        (lambda: None, "nothing was compared"),
    ],
)
def test_what_cannot_be_compared_does_not_pass(result, words):
    with pytest.raises(AssertionError, match=words):
        assert_matches_reference(lambda mesh: result(), mesh={"tp": 2})


def test_distributed_data_parallel_needs_no_annotation():
    def ddp_step(mesh):
        model = nn.parallel.DistributedDataParallel(nn.Linear(4, 4))
        x = torch.randn(8, 4).chunk(mesh.size())[dist.get_rank()]
        model(x).square().mean().backward()

    assert_matches_reference(ddp_step, mesh={"dp": 2}, local=True)


@pytest.mark.filterwarnings("ignore:Using `torch.compile")
def test_a_compiled_model_is_compared():
    def compiled_step(mesh, is_right):
        model = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
        x = torch.full((4,), 1.0 if is_right else float(mesh.size()))
        torch.compile(model, backend="eager")(x).sum().backward()

    assert_matches_reference(compiled_step, True, mesh={"dp": 2})
    with pytest.raises(AssertionError, match=r"in the gradient of `0\.weight`"):
        assert_matches_reference(compiled_step, False, mesh={"dp": 2})


def test_an_output_is_taken_before_the_modules_own_hooks():
    def hooked_step(mesh):
        layer = nn.Linear(4, 4)
        layer.register_forward_hook(lambda _, __, y: y.chunk(mesh.size())[dist.get_rank()])
        layer(torch.ones(4))
        return 0

    assert assert_matches_reference(hooked_step, mesh={"tp": 2}) is None


@pytest.mark.parametrize(
    ("options", "kind", "words"),
    [
        ({"reference": 3}, TypeError, "`reference` must be callable"),
        ({"rtol": -1}, ValueError, "`rtol` must be"),
        ({"mesh": 2}, TypeError, "`mesh` maps axis names"),
    ],
)
def test_bad_input_is_refused(options, kind, words):
    with pytest.raises(kind, match=words):
        assert_matches_reference(step, **{"mesh": DP_TP, **options})
