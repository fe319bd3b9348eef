"""`typecheck(profile=...)`, with profiles written by hand."""

import importlib.util
import json
import textwrap

import pytest
import torch
import torch.distributed as dist
from torch import nn

import spmd_types as spmd
from spmd_types import I, R, V
from spmd_types._profiles.names import content_hash
from spmd_types._runtime.mesh.fake import fake_process_group
from spmd_types.testing import fake_mesh

LINEAR = "torch.nn.modules.linear.Linear"


def profile_of(axes=("dp",), **sections):
    return {"spmd-types-profile": 1, "axes": list(axes), **sections}


def data_parallel(axis="dp"):
    return profile_of(
        [axis],
        parameters={LINEAR: {"weight": {axis: "R"}, "bias": {axis: "R"}}},
        inputs={LINEAR: {"(input)": {axis: "V"}}},
        losses={"train.step": {axis: "P"}},
    )


def findings_of(profile, body, **options):
    with spmd.typecheck(profile=profile, on_error="collect", **options) as findings:
        body()
    return findings


def codes(profile, body, **options):
    return [each.code for each in findings_of(profile, body, **options).diagnostics]


def step(model, group=None):
    model(torch.randn(2, 4)).sum().backward()
    for parameter in model.parameters() if group else ():
        dist.all_reduce(parameter.grad, group=group)
    torch.optim.SGD(model.parameters()).step()


@pytest.mark.parametrize("options", [{}, {"local": False}, {"strict_mode": "strict"}])
def test_a_loss_for_each_rank_is_accepted_and_its_gradients_must_be_summed(tmp_path, options):
    file = tmp_path / "p.json"
    file.write_text(json.dumps(data_parallel()))
    with fake_mesh(dp=64) as mesh:
        assert codes(file, lambda: step(nn.Linear(4, 4), mesh.get_group()), **options) == []
        assert codes(str(file), lambda: step(nn.Linear(4, 4)), **options) == ["SPMD201"]


def test_a_loss_that_was_equal_may_not_vary():
    profile = data_parallel() | {"losses": {"train.step": {"dp": "I"}}}
    with fake_mesh(dp=4) as mesh:
        assert codes(profile, lambda: step(nn.Linear(4, 4), mesh.get_group())) == ["SPMD202"]


def test_annotations_win_whether_they_come_first_or_last():
    class Annotated(nn.Module):
        def __init__(self):
            super().__init__()
            self.early, self.late, self.plain = (nn.Parameter(torch.randn(4)) for _ in range(3))

        def forward(self, x):
            spmd.assert_type(self.late, {"tp": V})
            return spmd.assert_type(x, {"tp": I})

    owner, both = f"{__name__}.{Annotated.__qualname__}", {"dp": "R", "tp": "R"}
    profile = profile_of(
        both,
        parameters={owner: dict.fromkeys(["early", "late", "plain"], both)},
        inputs={owner: {"(x)": {"dp": "V", "tp": "V"}}},
    )
    with fake_mesh(dp=2, tp=2):
        model = spmd.annotate(Annotated(), {"early": {"tp": I}})
        for _ in range(2):
            with spmd.typecheck(profile=profile):
                x = model(torch.randn(4))
            found = [list(spmd.get_local_type(t).values()) for t in (*model.parameters(), x)]
            assert found == [[R, I], [R, V], [R, R], [V, I]]


def test_a_part_of_a_model_is_found_through_a_method_of_the_whole():
    class Whole(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 4, False)) for _ in range(12))

        def loss(self, x):
            return self.blocks[11](x)

    patterns = {"blocks.*.0:Linear.weight": {"dp": "V"}}
    profile = profile_of(parameters={f"__main__.{Whole.__qualname__}": patterns})
    with fake_mesh(dp=2):
        model = Whole()
        assert codes(profile, lambda: model.loss(torch.randn(4))) == []
        assert {spmd.get_axis_local_type(p, "dp") for p in model.parameters()} == {V}


def test_what_the_profile_lacks_is_said_and_counted():
    with fake_mesh(dp=2, tp=2):
        findings = findings_of(data_parallel(), lambda: nn.Bilinear(1, 1, 1)(*torch.ones(2, 1)))
    messages = [each.message for each in findings.diagnostics]
    assert messages == [
        "the profile knows nothing of the axis `tp`",
        "the profile lacks `weight`, `bias` of `Bilinear`",
    ]
    assert {*messages} <= {each.reason for each in findings.summary.unverified}


def test_a_profile_of_the_default_group_applies_to_any_mesh():
    with fake_mesh(dp=2, cp=2) as mesh:
        profile = data_parallel("world")
        assert codes(profile, lambda: step(nn.Linear(4, 4), dist.group.WORLD)) == []
        assert codes(profile, lambda: step(nn.Linear(4, 4), mesh.get_group("dp"))) == ["SPMD201"]


def test_groups_are_named_by_their_description_and_the_rest_is_an_axis_too():
    types = {"tp": "V", "rest": "R"}
    profile = profile_of(types, parameters={LINEAR: {"weight": types}})
    with fake_process_group(0, 64):
        dist.new_group([0, 63], group_desc="ends")
        dist.new_group(list(range(64)), group_desc="logging")
        tp = dist.new_group(list(range(8)), group_desc="tp")
        model = nn.Linear(4, 4, bias=False)
        assert codes(profile, lambda: model(torch.randn(4))) == []
        assert spmd.get_local_type(model.weight) == {
            spmd.MeshAxis.of(8, 8): R,
            spmd.MeshAxis.of(tp): V,
        }


REDUCE = """
    import torch, torch.distributed as dist

    class Reduce(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            x = x.clone()
            dist.all_reduce(x)
            return x

        @staticmethod
        def backward(ctx, grad):
            return grad
"""


@pytest.fixture
def function(tmp_path):
    def load(*change):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.py"
        path.write_text(textwrap.dedent(REDUCE.replace(*change) if change else REDUCE))
        spec = importlib.util.spec_from_file_location("layers", path)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return module.Reduce

    return load


@pytest.mark.parametrize(
    ("change", "given", "wanted"),
    [
        ((), V, []),
        (("x):", 'x: "Tensor"):  # Sums.\n            """Over all ranks."""'), V, []),
        (("x.clone()", "x + 0"), V, ["SPMD703"]),
        (("dist.all_reduce(x)", "pass"), V, ["SPMD703", "SPMD402"]),
        (("return grad", "dist.all_reduce(grad); return grad"), V, ["SPMD703", "SPMD111"]),
        ((), I, ["SPMD111"]),
    ],
)
def test_a_function_is_held_to_its_signature_wherever_its_file_is(function, change, given, wanted):
    signature = {"dp": {"x": "P", "return": "I", "in forward": "all_reduce"}}
    profile = profile_of(functions={"layers.Reduce": {content_hash(function()): {"x": signature}}})

    def body():
        x = spmd.assert_type(torch.randn(4, requires_grad=True), {"dp": given})
        function(*change).apply(x).sum().backward()

    with fake_mesh(dp=4):
        assert codes(profile, body) == wanted


def test_a_declaration_wins_over_a_signature(function):
    cls = spmd.typed_collective("dp", src=V, dst=R)(function())
    signature = {"dp": {"x": "P", "return": "I"}}
    profile = profile_of(functions={"layers.Reduce": {content_hash(cls): {"x": signature}}})
    with fake_mesh(dp=4), spmd.typecheck(profile=profile):
        result = cls.apply(spmd.assert_type(torch.randn(4), {"dp": V}))
        assert spmd.get_axis_local_type(result, "dp") is R


@pytest.mark.parametrize(
    ("profile", "error", "cause"),
    [
        (True, TypeError, "a path"),
        ({}, ValueError, "not a profile"),
        ("no.json", ValueError, "no.json"),
    ],
)
def test_a_bad_argument_is_refused(profile, error, cause):
    with pytest.raises(error, match=cause), spmd.typecheck(profile=profile):
        pass
