"""Options, aliasing and refusals of the operations, with checking off."""

import gc
import itertools
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import bfloat16 as bf16
from torch import float16 as f16
from torch import float32 as f32
from torch import float64 as f64
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.utils._python_dispatch import TorchDispatchMode

import spmd_types as spmd
from spmd_types import I, P, R, S, V
from spmd_types.testing import fake_mesh

TYPES = {"R": R, "I": I, "V": V, "P": P, "0": S(0), "1": S(1)}
# A star marks a pair that needs `expert_mode`.
PAIRS = {
    "all_reduce": "PR PI VR VI",
    "all_gather": "VR VI 0R 0I 1R 1I",
    "unshard": "0R 0I 1R 1I",
    "reduce_scatter": "PV P0 P1 VV V0 V1",
    "all_to_all": "VV V0 V1 0V 1V 00 01 10 11",
    "convert": "RR II VV PP 00 11 V0 V1 0V 1V RI* IR RV R0 R1 IV I0 I1 RP IP* VP* 0P* 1P*",
    "shard": "00 11 V0 V1 R0 R1 I0 I1",
    "reinterpret": "RR II VV PP RI* IR* RV* IV RP* IP VP",
    "redistribute": " ".join(map("".join, itertools.product(TYPES, repeat=2))),
}


@pytest.mark.parametrize("op", PAIRS)
def test_exactly_these_pairs_are_accepted(mesh, op):
    def accepts(src, dst, **options):
        try:
            getattr(spmd, op)(torch.ones(2, 2), "tp", src=TYPES[src], dst=TYPES[dst], **options)
        except ValueError:
            return False
        return True

    found = set()
    for src, dst in itertools.product(TYPES, repeat=2):
        if accepts(src, dst):
            found.add(src + dst)
        elif op in ("convert", "reinterpret") and accepts(src, dst, expert_mode=True):
            found.add(f"{src}{dst}*")
    assert found == set(PAIRS[op].split())


BAD_CALLS = [
    ("all_reduce", {"x": None}, TypeError, "`x` must be a tensor, got None"),
    ("all_reduce", {"axis": "pp"}, RuntimeError, "unknown axis 'pp'.*'dp', 'tp'"),
    ("all_reduce", {"axis": spmd.MeshAxis.of(4, 1)}, RuntimeError, "unknown axis"),
    ("all_reduce", {"axis": None}, TypeError, "`axis` must be"),
    ("all_reduce", {"dst": "R"}, TypeError, "`dst` must be"),
    ("all_reduce", {"dst": [R]}, TypeError, "`dst` must be"),
    ("all_reduce", {"op": "max"}, ValueError, '"sum" or "avg"'),
    ("all_reduce", {"op": "avg", "op_dtype": torch.int32}, ValueError, "cannot run in"),
    ("all_reduce", {"op_dtype": "float32"}, TypeError, "`op_dtype` must be"),
    ("all_reduce", {"inplace": True, "out_dtype": f32}, ValueError, "inplace"),
    ("all_reduce", {"inplace": True, "x": torch.ones(2).requires_grad_()}, RuntimeError, "leaf"),
    ("all_reduce", {"backward_options": {"dtype": f32}}, ValueError, "got 'dtype'"),
    ("all_reduce", {"backward_options": {"backward_options": {"a": 1}}}, ValueError, "got 'a'"),
    ("all_reduce", {"backward_options": (("op_dtype", f32),)}, TypeError, "must be a dict"),
    ("all_gather", {"src": S(2)}, spmd.SpmdTypeError, r"src=S\(2\) is out of range"),
    ("all_gather", {"src": S(0), "gather_dim": 1}, ValueError, "gather_dim=1 contradicts"),
    ("all_gather", {"gather_dim": 3}, IndexError, "gather_dim=3 is out of range"),
    ("all_gather", {"split_sizes": [1, 2]}, ValueError, r"needs src=S\(d\)"),
    ("all_gather", {"src": S(0), "split_sizes": [2]}, ValueError, "has 1 entries"),
    ("all_gather", {"src": S(0), "split_sizes": [2, 5]}, ValueError, "gives rank 1 a size of 5"),
    ("reduce_scatter", {"dst": S(1)}, AssertionError, "size 3, which 2 ranks"),
    ("reduce_scatter", {"dst": V, "scatter_dim": 1}, AssertionError, "must then have size 2"),
    ("reduce_scatter", {"dst": S(0), "scatter_dim": 1}, ValueError, "contradicts"),
    ("reduce_scatter", {"dst": V, "split_sizes": [1, 1]}, ValueError, r"needs dst=S\(d\)"),
    ("reduce_scatter", {"dst": S(1), "split_sizes": [1, 1]}, ValueError, "adds up to 2"),
    ("reduce_scatter", {"dst": S(1), "split_sizes": [4, -1]}, ValueError, "negative"),
    ("reduce_scatter", {"dst": S(1), "split_sizes": torch.ones(2)}, TypeError, "list of ints"),
    ("reduce_scatter", {"dst": V, "x": torch.ones(())}, ValueError, "no dims"),
    ("all_to_all", {"src": S(0), "dst": S(1)}, ValueError, "size 3, which 2 ranks"),
    ("all_to_all", {"src": S(1), "dst": S(0), "split_dim": 1}, ValueError, "contradicts"),
    ("all_to_all", {"dst": V, "concat_dim": 1, "input_split_sizes": [1, 1]}, ValueError, "dim 0"),
    ("convert", {"src": R, "dst": S(1)}, ValueError, "size 3, which 2 ranks"),
    ("convert", {"src": R, "dst": V, "x": torch.ones(4)}, AssertionError, "must then have size 2"),
    ("convert", {"src": P}, ValueError, "use all_reduce"),
    ("convert", {"src": "R", "dst": "R"}, TypeError, "`src` must be"),
]


@pytest.mark.parametrize(("op", "changes", "error", "text"), BAD_CALLS)
def test_bad_input_is_named(mesh, op, changes, error, text):
    with pytest.raises(error, match=text) as caught:
        getattr(spmd, op)(**{"x": torch.ones(2, 3), "axis": "tp", "dst": R, **changes})
    assert type(caught.value) is error


def test_a_name_needs_a_device_mesh(mesh):
    named = {"tp": spmd.normalize_axis("tp")}
    with spmd.set_current_mesh(named), pytest.raises(RuntimeError, match="no DeviceMesh") as caught:
        spmd.all_reduce(torch.ones(2), "tp", dst=R)
    assert type(caught.value) is RuntimeError


def test_what_is_returned_shares_what_it_should(mesh):
    x = torch.ones(2, 2)
    for src, dst in [(R, R), (S(0), S(-2)), (V, S(1)), (S(1), V)]:
        assert spmd.convert(x, "tp", src=src, dst=dst) is x
    assert spmd.all_reduce(x, "tp", dst=R, inplace=True) is x
    for alias in spmd.invariant_to_replicate(x, "tp"), spmd.reinterpret(x, "tp", src=V, dst=P):
        assert alias is not x
        assert alias.data_ptr() == x.data_ptr()
    for dst in (V, S(0), P):
        fresh = spmd.convert(x, "dp", src=R, dst=dst)
        assert fresh.untyped_storage().data_ptr() != x.untyped_storage().data_ptr()


@pytest.mark.parametrize(("src", "dst"), [(R, V), (R, S(1)), (V, P), (I, R), (S(1), R), (P, V)])
def test_a_result_can_be_changed_in_place(mesh, src, dst):
    y = spmd.redistribute(torch.ones(2, 2, requires_grad=True) * 1, "tp", src=src, dst=dst)
    step, seen = y.grad_fn, []
    step.register_prehook(seen.extend)
    y.mul_(3).sum().backward()
    torch.testing.assert_close(seen, [torch.full_like(y, 3)])


def test_an_in_place_reduction_is_seen_by_autograd(mesh):
    saved = torch.ones(2, requires_grad=True).exp()
    loss = (saved * saved).sum()
    spmd.all_reduce(saved.detach(), "tp", dst=R, inplace=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


class SentDtypes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sent = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "_c10d_functional" and isinstance(args[-1], str):
            self.sent.append(args[0].dtype)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("op", "given", "options", "runs_in", "returns"),
    [
        ("all_reduce", bf16, {}, bf16, bf16),
        ("all_reduce", bf16, {"op_dtype": f32}, f32, f32),
        ("all_reduce", f32, {"out_dtype": bf16}, f32, bf16),
        ("all_reduce", bf16, {"op_dtype": f64, "out_dtype": f32}, f64, f32),
        ("all_gather", f32, {"out_dtype": bf16}, bf16, bf16),
        ("all_gather", bf16, {"out_dtype": f32}, bf16, f32),
        ("all_gather", bf16, {"out_dtype": f16}, bf16, f16),
        ("all_gather", torch.int64, {"out_dtype": torch.int32}, torch.int32, torch.int32),
    ],
)
def test_dtypes(mesh, op, given, options, runs_in, returns):
    with SentDtypes() as seen:
        y = getattr(spmd, op)(torch.ones(2, dtype=given), "tp", dst=R, **options)
    assert (seen.sent, y.dtype) == ([runs_in], returns)


def test_dtypes_of_each_derivative_in_one_step(mesh):
    x, seed = torch.ones(2, requires_grad=True), torch.ones(2, dtype=f16, requires_grad=True)
    backward = {"op_dtype": f64, "backward_options": {"op_dtype": bf16}}
    with SentDtypes() as seen:
        y = spmd.all_reduce(x, "tp", dst=R, op_dtype=f16, backward_options=backward)
        backward["op_dtype"] = f16  # It was copied.
        (grad,) = torch.autograd.grad(y, x, seed, create_graph=True)
        (second,) = torch.autograd.grad(grad.sum(), seed)
    assert (seen.sent, grad.dtype, second.dtype) == ([f16, f64, bf16], f32, f16)
    assert y.grad_fn.next_functions[0][0].variable is x


def test_equal_types_still_cast(mesh):
    assert spmd.redistribute(torch.ones(2), "tp", src=R, dst=R, out_dtype=f16).dtype == f16


@pytest.mark.parametrize(("src", "dst"), [(P, R), (V, R), (S(0), R), (I, R)])
@pytest.mark.parametrize("narrow", ["dtype", "op_dtype", "out_dtype"])
def test_a_narrow_sum_of_gradients_must_be_chosen(mesh, src, dst, narrow):
    options = {narrow: bf16}
    x = torch.ones(2, dtype=options.pop("dtype", f32), requires_grad=True)

    def call(x, **more):
        return spmd.redistribute(x, "tp", src=src, dst=dst, **options, **more)

    with pytest.raises(ValueError, match="backward_options"):
        call(x, backward_options={"out_dtype": f32})
    assert call(x, backward_options={"op_dtype": None}).requires_grad
    assert not call(x.detach()).requires_grad
    with torch.no_grad():
        assert call(x).dtype == bf16


def test_reinterpret_from_invariant_is_two_steps(mesh):
    x = torch.ones(2, dtype=bf16, requires_grad=True)
    assert spmd.reinterpret(x, "tp", src=I, dst=V).dtype == bf16
    wide = {"op_dtype": f64}
    y = spmd.reinterpret(x, "tp", src=I, dst=P, op_dtype=f32, backward_options=wide)
    with SentDtypes() as seen:
        y.sum().backward()
    assert (y.dtype, seen.sent, x.grad.dtype) == (f32, [f64], bf16)
    with pytest.raises(NotImplementedError):
        spmd.reinterpret(x, "tp", src=I, dst=V, backward_options={"backward_options": wide})


@pytest.mark.parametrize(
    ("op", "options", "deferred"),
    [
        ("all_reduce", {"dst": R}, True),
        ("all_gather", {"src": S(0), "dst": R}, True),
        ("reduce_scatter", {"dst": S(1)}, True),
        ("all_reduce", {"dst": R, "inplace": True}, False),
        ("all_gather", {"dst": R}, False),
        ("all_gather", {"src": S(0), "dst": R, "split_sizes": [1, 2]}, False),
        ("all_to_all", {}, False),
    ],
)
def test_which_results_are_asynchronous(mesh, op, options, deferred):
    y = getattr(spmd, op)(torch.ones(2, 2, requires_grad=True) * 1, "tp", async_op=True, **options)
    assert isinstance(y, AsyncCollectiveTensor) == deferred
    assert not deferred or not y.completed
    assert type(y + 1) is torch.Tensor


def test_a_leaf_never_gets_an_asynchronous_gradient(mesh):
    x, seen = torch.ones(2, requires_grad=True), []
    for source in (x, x * 1):
        hook = source.register_hook(lambda grad: seen.append(type(grad)))
        y = spmd.invariant_to_replicate(source, "tp", backward_options={"async_op": True})
        y.sum().backward()
        hook.remove()
    assert seen == [torch.Tensor, AsyncCollectiveTensor]


def test_function_transforms(mesh):
    def piece(x):
        return spmd.shard(x, "tp", src=R, dst=S(0))

    xs = torch.arange(12.0).view(3, 4)
    torch.testing.assert_close(torch.vmap(piece)(xs), xs[:, 2:])
    torch.testing.assert_close(torch.func.jacrev(piece)(xs[0]), torch.eye(4)[2:])
    torch.testing.assert_close(torch.func.jvp(piece, (xs[0],), (xs[1],))[1], xs[1, 2:])


def test_set_dist():
    class ThreeEqualRanks:
        get_world_size = staticmethod(lambda group: 3)
        get_rank = staticmethod(lambda group: 2)
        all_reduce = staticmethod(lambda x, group: x.mul_(3))
        all_gather_into_tensor = staticmethod(lambda out, x, group: out.copy_(x.repeat(3)))

    x = torch.arange(3.0)
    spmd.set_dist(ThreeEqualRanks)
    try:
        assert spmd.all_reduce(x, object(), dst=R).tolist() == [0, 3, 6]
        assert spmd.unshard(x[:1], object(), src=S(0), dst=R).tolist() == [0, 0, 0]
        assert spmd.shard(x, object(), src=R, dst=S(0)).tolist() == [2]
    finally:
        spmd.set_dist(None)
    with pytest.raises(TypeError, match="`axis` must be"):
        spmd.all_reduce(x, object(), dst=R)


def test_no_group_is_kept_alive():
    with fake_mesh(tp=4):
        group = dist.new_group([0, 1])
        spmd.assert_type(spmd.all_reduce(torch.ones(2), group, dst=R), {group: R})
        dist.destroy_process_group(group)
    alive = weakref.ref(group)
    del group
    gc.collect()
    assert alive() is None
