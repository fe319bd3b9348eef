"""`S(d)` is recorded from evidence, and V where there is none."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import spmd_types as spmd
from spmd_types import I, S
from spmd_types._profiles.as_annotations import as_source
from spmd_types.testing import fake_mesh
from tests.profiles.recording import Copy, Reduce, codes, record, section, signatures, train


class Probe(nn.Module):
    """It does nothing that would show how `x` is sharded, but for `then`."""

    def __init__(self, then=None):
        super().__init__()
        self.then, self.scale = then, nn.Parameter(torch.tensor(2.0))

    def forward(self, x):
        if self.then:
            self.then(x)
        return x * self.scale


def own():
    return torch.randn(4, 6, 8, generator=torch.Generator().manual_seed(1 + dist.get_rank()))


def whole():
    return torch.randn(4, 6, 8, generator=torch.Generator().manual_seed(0))


def pieces(x):
    found = [torch.empty_like(x) for _ in range(2)]
    dist.all_gather(found, x)
    return found


def in_buffer(x):
    buffer = x.new_empty(2 * len(x), *x.shape[1:])
    dist.all_gather_into_tensor(buffer, x)
    return buffer


def scattered():
    x = torch.empty(4, 3, 8)
    parts = [each.contiguous() for each in whole().chunk(2, 1)]
    dist.scatter(x, None if dist.get_rank() else parts, src=0)
    return x


def reduce_scattered():
    x = torch.empty(4, 6, 4)
    dist.reduce_scatter_tensor(x, torch.cat(own().chunk(2, -1)))
    return x


def copied():
    return torch.empty(4, 3, 8).copy_(whole().narrow(1, 3 * dist.get_rank(), 3))


def windows():
    return whole()[:, dist.get_rank() :][:, :3]


CASES = {
    "no evidence": ("V", own),
    "chunk": ("S(1)", lambda: whole().chunk(2, 1)[dist.get_rank()].clone()),
    "uneven chunk": ("S(1)", lambda: whole()[:, :5].chunk(2, 1)[dist.get_rank()]),
    "strided": ("S(0)", lambda: whole()[dist.get_rank() :: 2]),
    "transposed": ("S(0)", lambda: whole().chunk(2, 2)[dist.get_rank()].permute(2, 0, 1) * 2),
    "copied": ("S(1)", copied),
    "selected": ("V", lambda: whole()[dist.get_rank()]),
    "overlapping": ("V", windows),
    "the same slice": ("V", lambda: own().chunk(2, 1)[1]),
    "two dims": ("V", lambda: whole().chunk(2, 1)[dist.get_rank()].chunk(2, 2)[dist.get_rank()]),
    "scatter": ("S(1)", scattered),
    "reduce_scatter": ("S(2)", reduce_scattered),
    "functional scatter": (
        "S(1)",
        lambda: funcol.reduce_scatter_tensor(own(), "sum", 1, dist.group.WORLD).wait(),
    ),
    "declared": ("S(2)", lambda: spmd.assert_type(own(), {"tp": S(2)})),
    "gathered": ("S(1)", own, lambda x: torch.cat(pieces(x.exp()), -2)),
    "stacked": ("V", own, lambda x: torch.stack(pieces(x))),
    "into a buffer": ("S(0)", own, lambda x: in_buffer(x).exp()),
    "rearranged": ("S(2)", own, lambda x: torch.cat(in_buffer(x).chunk(2), -1)),
    "reshaped": ("V", own, lambda x: in_buffer(x).view(2, 4, 6, 8).movedim(0, 2).exp()),
    "functional gather": (
        "S(2)",
        own,
        lambda x: funcol.all_gather_tensor(x, 2, dist.group.WORLD).exp(),
    ),
    "own gather": ("S(1)", own, lambda x: spmd.all_gather(x, "tp", src=S(1), dst=I)),
    "summed": ("S(1)", own, lambda x: dist.all_reduce(x.sum(1))),
    "largest sum": ("V", own, lambda x: dist.all_reduce(x.sum(1), dist.ReduceOp.MAX)),
    "summed twice over": ("V", own, lambda x: dist.all_reduce(x.sum((1, 2)))),
    "a batch": ("S(0)", own, lambda x: x.softmax(1).softmax(2)),
    "no batch in front": ("V", own, lambda x: x.softmax(0).softmax(2)),
}


def probed(mesh):
    for name, (_, make, *then) in CASES.items():
        model = type(name, (Probe,), {})(*then)
        model(make())


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_each_kind_of_evidence():
    inputs = record(probed).profile.section("inputs")
    found = {owner.rpartition(".")[2]: each["(x)"]["tp"] for owner, each in inputs.items()}
    assert found == {name: {case[0]} for name, case in CASES.items()}


class Attention(nn.Module):
    """No slice makes its shards: each rank draws its own."""

    def __init__(self, group, fault=False):
        super().__init__()
        torch.manual_seed(0)
        self.group, self.fault, self.embed = group, fault, nn.Embedding(16, 8)
        torch.manual_seed(1 + group.rank())
        self.q, self.k, self.v = (nn.Linear(8, 8, bias=False) for _ in range(3))
        self.out = nn.Linear(8, 8, bias=False)
        self.table = nn.Parameter(torch.randn(8))

    def forward(self, tokens):
        x = self.embed(tokens)
        shared = Copy.apply(x, self.group)
        heads = (f(shared).unflatten(-1, (-1, 4)).transpose(1, 2) for f in (self.q, self.k, self.v))
        mixed = F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        shares = self.out(mixed.softmax(-1) if self.fault else mixed)
        return x + Reduce.apply(shares, self.group)


def attention(mesh, fault=False):
    model, has_dp = Attention(mesh.get_group("tp"), fault), "dp" in mesh.mesh_dim_names
    torch.manual_seed(100 + has_dp * mesh.get_coordinate()[0])

    def reduce(_, grad):
        if has_dp:
            dist.all_reduce(grad, group=mesh.get_group("dp"))

    train(model, lambda: model(torch.randint(16, (3, 5))).square().mean(), reduce)


def test_use_shows_the_shards_of_attention_and_its_batch():
    inferred = record(attention, dp=2, tp=2)
    columns = dict.fromkeys(["q.weight", "k.weight", "v.weight"], "S(0)")
    wanted = {"embed.weight": "I", **columns, "out.weight": "S(1)", "table": "V"}
    assert section(inferred, "parameters") == wanted
    assert section(inferred, "inputs")["out(input)"] == "S(2)"
    assert set(section(inferred, "inputs", "dp").values()) == {"S(0)"}
    for local in (True, False):
        assert codes(inferred, attention, local=local, dp=8, tp=8) == []


def test_global_mode_holds_the_program_to_its_shards():
    inferred = record(attention)
    assert codes(inferred, attention, local=False) == codes(inferred, attention, True) == []
    assert codes(inferred, attention, True, local=False) == ["SPMD302"]


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        found = [torch.empty_like(x) for _ in range(dist.get_world_size())]
        dist.all_gather(found, x.contiguous())
        return torch.cat(found, 1)

    @staticmethod
    def backward(ctx, grad):
        return grad.chunk(dist.get_world_size(), 1)[dist.get_rank()]


def columns(mesh, gather=Gather, transposes=False, prepare=lambda model: None):
    torch.manual_seed(dist.get_rank())
    prepare(model := nn.Linear(4, 3))
    torch.manual_seed(9)

    def loss():
        y = model(torch.randn(3, 4))
        return gather.apply(y.T if transposes else y).square().mean()

    train(model, loss)


def test_a_boundary_has_its_dim_in_the_profile_and_when_pasted():
    inferred = record(columns)
    assert signatures(inferred)["Gather", "x"]["tp"]["x"] == "S(1)"
    assert codes(inferred, columns, local=False) == []
    assert codes(inferred, columns, Gather, True, local=False) == ["SPMD110"]

    imports, _, state, inputs, _, function = "\n".join(as_source(inferred.profile)).split("\n\n# ")
    exec(imports, namespace := {"base": Gather})
    exec("# " + function.replace("torch.autograd.Function", "base"), namespace)

    def annotate(model):
        exec(f"# {state}", namespace | {"model": model})
        model.register_forward_pre_hook(
            lambda _, args: exec(f"# {inputs}", namespace | {"input": args[0]})
        )
        assert spmd.get_partition_spec(model.weight) == spmd.PartitionSpec(
            spmd.MeshAxis.of(4, 1), None
        )

    with fake_mesh(tp=4) as mesh, spmd.typecheck("permissive", False, on_error="raise") as found:
        columns(mesh, namespace["Gather"], prepare=annotate)
    assert not found.summary.ops_unverified


def with_dtensors(mesh, prepare=lambda model: None):
    torch.manual_seed(0)
    prepare(model := nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4)))
    parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    train(model, lambda: model(torch.randn(3, 4)).square().mean())


def test_placements_are_evidence():
    inferred = record(with_dtensors)
    assert section(inferred, "parameters") == {
        "0:Linear.weight": "S(0)",
        "0:Linear.bias": "S(0)",
        "2:Linear.weight": "S(1)",
        "2:Linear.bias": "I",
    }
    assert not inferred.diagnostics and codes(inferred, with_dtensors) == []
    imports, _, state, *_ = "\n".join(as_source(inferred.profile)).split("\n\n# ")
    assert (
        codes(inferred, with_dtensors, lambda m: exec(f"{imports}\n# {state}", {"model": m})) == []
    )
