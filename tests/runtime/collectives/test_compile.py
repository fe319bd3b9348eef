"""With checking off, the runtime traces under `fullgraph=True` and agrees with eager mode."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import spmd_types as spmd
from spmd_types import I, P, PartitionSpec, R, S, V


@pytest.fixture
def mesh(mesh):
    yield mesh
    torch.compiler.reset()


def compiled(fn, backend="eager"):
    return torch.compile(fn, fullgraph=True, backend=backend)


def outcome(fn):
    x = torch.arange(16.0).view(2, 2, 4).requires_grad_()
    y = fn(x)
    y.backward(torch.arange(float(y.numel())).view(y.shape))
    return y.detach(), x.grad


@pytest.mark.skipif(torch.__version__ < "2.13", reason="the fake backend leaves results unset")
def test_every_operation_and_its_backward(mesh):
    tp = mesh.get_group("tp")

    def fn(x):
        h = x * 2
        results = [
            spmd.convert(x, tp, src=I, dst=R),
            spmd.invariant_to_replicate(x, "tp"),
            spmd.convert(h, tp, src=R, dst=P),
            spmd.convert(h, tp, src=R, dst=V),
            spmd.convert(h, tp, src=S(1), dst=P, expert_mode=True),
            spmd.convert(h, tp, src=R, dst=R),
            spmd.reinterpret(h, tp, src=V, dst=P),
            spmd.reinterpret(h, tp, src=I, dst=V),
            spmd.shard(h, "dp", src=I, dst=S(-1)),
            spmd.unshard(h, tp, src=S(2), dst=I),
            spmd.all_reduce(h, tp, dst=R, op="avg"),
            spmd.all_reduce(h, tp, dst=I, op_dtype=torch.float64, out_dtype=torch.float32),
            spmd.all_reduce(h + 1, tp, dst=R, inplace=True),
            spmd.all_gather(h, tp, dst=R, gather_dim=1),
            spmd.all_gather(h, tp, src=S(1), dst=R, backward_options={"op_dtype": torch.float64}),
            spmd.all_gather(h, tp, src=S(1), dst=R, split_sizes=[1, 2]),
            spmd.reduce_scatter(h, tp),
            spmd.reduce_scatter(h, spmd.MeshAxis.of(tp), dst=S(2), async_op=True),
            spmd.all_to_all(h, tp, split_dim=0, concat_dim=2),
            spmd.all_to_all(h, tp, input_split_sizes=[2, 0], output_split_sizes=[1, 1]),
            spmd.redistribute(h, "tp", src=S(0), dst=S(2)),
            spmd.redistribute(h, src={"dp": P, "tp": P}, dst=PartitionSpec(None, None, ("dp", tp))),
        ]
        return torch.cat([result.flatten() for result in results])

    torch.testing.assert_close(outcome(compiled(fn, "aot_eager")), outcome(fn))


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_collective_is_one_functional_op_and_one_wait(mesh, requires_grad):
    graphs = []

    def record(graph, inputs):
        graphs.append([str(node.target) for node in graph.graph.nodes])
        return graph

    def fn(x):
        x = spmd.all_gather(x, "tp", src=S(1), dst=R)
        return spmd.all_reduce(spmd.reduce_scatter(x, "tp", dst=S(1)), "dp", dst=R)

    from torch._dynamo.backends.common import aot_autograd

    compiled(fn, aot_autograd(fw_compiler=record))(torch.ones(2, 4, requires_grad=requires_grad))
    collectives = [name.split(".")[1] for name in graphs[0] if "_c10d_functional" in name]
    assert collectives[::2] == ["all_gather_into_tensor", "reduce_scatter_tensor", "all_reduce"]
    assert collectives[1::2] == ["wait_tensor"] * 3


@spmd.no_typecheck
def bare(x):
    return x + 1


@spmd.no_typecheck(out_types={"tp": V})
def bounded(x):
    return x + 1


@spmd.local_map(in_types=({"tp": V},), out_types={"tp": V})
def mapped(x):
    return x + 1


class Hooked(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 3

    @staticmethod
    def backward(ctx, grad):
        return grad * 3

    @staticmethod
    def spmd_typecheck(*, x):
        return x


def switches(x, mesh):
    if spmd.TYPE_CHECKING or spmd.is_type_checking():
        return x
    with spmd.no_typecheck(), spmd.local(), spmd.trace(False):
        x = spmd.no_typecheck(torch.sin)(x) + spmd.no_typecheck()(lambda y: y * 2)(x)
    return Hooked.apply(mapped(bounded(bare(x))))


def meshes(x, mesh):
    x = x * len(spmd.current_mesh())
    with spmd.set_current_mesh(mesh, local_axes=("dp",)):
        x = spmd.all_reduce(x, "tp", dst=I)
    with spmd.set_current_mesh({"ep": spmd.MeshAxis.of(4, 1)}), spmd.set_current_mesh():
        return x * len(spmd.current_mesh()) * spmd.current_mesh_names()["ep"].size()


def scalars(x, mesh):
    count = spmd.Scalar(3.0, {"tp": V})
    return torch.add(x * count, count) / (count + 1)


@pytest.mark.parametrize("fn", [switches, meshes, scalars])
def test_control(mesh, fn):
    traced = compiled(fn)
    torch.testing.assert_close(outcome(lambda x: traced(x, mesh)), outcome(lambda x: fn(x, mesh)))
    assert len(spmd.current_mesh()) == 2


def test_a_scalar_made_outside(mesh):
    count = spmd.Scalar(3.0, {"tp": V})
    assert compiled(lambda x: x * count)(torch.ones(())) == 3


def types_of(tensors):
    return [(spmd.get_local_type(x), spmd.get_partition_spec(x)) for x in tensors]


def test_annotations(mesh):
    tp, world = mesh.get_group("tp"), dist.new_group([0, 1, 2, 3])

    def fn(x):
        spmd.assert_type(x, {tp: S(1)})
        spmd.assert_type(x, {"dp": R})
        bare = spmd.assert_type(x + 1, R)
        fresh_group = spmd.assert_type(x + 2, {world: V})
        spec = spmd.assert_type(x + 3, {}, PartitionSpec(("dp", "tp"), None))
        mutated = spmd.mutate_type(spmd.assert_type(x + 4, V), "tp", src=V, dst=P)
        moved = spmd.reinterpret_mesh(bare, {world: R})
        like = x + 5
        spmd.assert_type_like(like, x)
        read = x * (2 if spmd.get_local_type(mutated)[spmd.normalize_axis("tp")] is P else 3)
        return x, bare, fresh_group, spec, mutated, moved, like, read

    traced = compiled(fn)
    first, second = traced(torch.ones(2, 2)), traced(torch.ones(2, 2))
    expected = fn(torch.ones(2, 2))
    torch.testing.assert_close(first, expected)
    assert types_of(first) == types_of(second) == types_of(expected)


def test_types_and_names_are_guarded(mesh):
    @compiled
    def fn(x):
        return x * spmd.normalize_axis("tp").size() + (spmd.get_axis_local_type(x, "tp") is R)

    assert fn(spmd.assert_type(torch.ones(()), R)) == 3
    assert fn(spmd.assert_type(torch.ones(()), V)) == 2
    with spmd.set_current_mesh({"tp": spmd.MeshAxis.of(4, 1)}):
        assert fn(spmd.assert_type(torch.ones(()), V)) == 4


def test_a_wrong_annotation_is_refused(mesh):
    fn = torch.compile(lambda x: spmd.assert_type(x, {"tp": R}) + 1, backend="eager")
    with pytest.raises(spmd.SpmdTypeError):
        fn(spmd.assert_type(torch.ones(2), V))


FIRST_USE = """
import torch, spmd_types as spmd

@torch.compile(fullgraph=True, backend="eager")
def fn(x):
    with spmd.no_typecheck():
        return spmd.assert_type(x + spmd.is_type_checking(), {spmd.MeshAxis.of(2, 1): spmd.R})

assert list(spmd.get_local_type(fn(torch.ones(2))).values()) == [spmd.R]
"""


def test_names_first_used_in_compiled_code():
    subprocess.run([sys.executable, "-c", FIRST_USE], check=True, timeout=300)
