"""`redistribute` between layouts, against slicing the full tensor."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import spmd_types as spmd
from spmd_types import I, P, R, S, V
from spmd_types import PartitionSpec as Spec
from spmd_types.testing import fake_mesh

SHAPE = (8, 8, 2)


@st.composite
def layouts(draw, names):
    types, entries = {}, [[], [], []]
    for name in draw(st.permutations(names)):
        choice = draw(st.sampled_from([0, 1, R, I, P, 0, 1]))
        if isinstance(choice, int):
            entries[choice].append(name)
        else:
            types[name] = choice
    return types, Spec(*(tuple(entry) or None for entry in entries))


def dual(layout):
    return {name: typ.backward_type() for name, typ in layout[0].items()}, layout[1]


def places(mesh):
    return [
        dict(zip(mesh, at, strict=True)) for at in itertools.product(*map(range, mesh.values()))
    ]


def own_slice(full, spec, mesh, place):
    for dim, entry in enumerate(spec):
        for name in entry or ():
            full = full.chunk(mesh[name], dim)[place[name]]
    return full


def whole_numbers(seed):
    return torch.randint(-99, 99, SHAPE, generator=torch.Generator().manual_seed(seed)).double()


def spread(full, layout, mesh):
    """What each rank holds of `full`."""
    summed = [name for name, typ in layout[0].items() if typ is P]
    keys = list(itertools.product(*(range(mesh[name]) for name in summed)))
    noise = [whole_numbers(100 + seed) for seed in range(len(keys) - 1)]
    shares = dict(zip(keys, [*noise, full - sum(noise)], strict=True))
    return [
        own_slice(shares[tuple(place[name] for name in summed)], layout[1], mesh, place).clone()
        for place in places(mesh)
    ]


def assert_stands_for(held, full, layout, mesh):
    ranks = places(mesh)
    fixed = [name for name in mesh if layout[0].get(name) is not P]
    for place in ranks:
        peers = [all(other[name] == place[name] for name in fixed) for other in ranks]
        found = sum(itertools.compress(held, peers))
        torch.testing.assert_close(found, own_slice(full, layout[1], mesh, place), rtol=0, atol=0)


def check(on_ranks, mesh, src, dst):
    def program(x, seed):
        y = spmd.redistribute(x.requires_grad_(), src=src, dst=dst)
        return y, *torch.autograd.grad(y, x, seed)

    value, gradient = whole_numbers(0), whole_numbers(1)
    ys, grads = on_ranks(program, mesh, spread(value, src, mesh), spread(gradient, dual(dst), mesh))
    assert_stands_for(ys, value, dst, mesh)
    assert_stands_for(grads, gradient, dual(src), mesh)


@settings(max_examples=60)
@given(src=layouts(["dp", "tp"]), dst=layouts(["dp", "tp"]))
def test_two_axes(on_ranks, src, dst):
    check(on_ranks, {"dp": 2, "tp": 2}, src, dst)


@pytest.mark.parametrize("on_ranks", ["simulated"], indirect=True)
@settings(max_examples=60)
@given(src=layouts(["dp", "cp", "tp"]), dst=layouts(["dp", "cp", "tp"]))
def test_three_axes(on_ranks, src, dst):
    check(on_ranks, {"dp": 2, "cp": 2, "tp": 2}, src, dst)


@settings(max_examples=100)
@given(src=layouts(["dp", "cp", "tp"]), dst=layouts(["dp", "cp", "tp"]), local=st.booleans())
def test_the_result_has_the_type_asked_for(src, dst, local):
    sizes = {"dp": 2, "cp": 2, "tp": 2}
    x = spread(whole_numbers(0), src, sizes)[0].requires_grad_()
    with fake_mesh(**sizes) as mesh:
        mesh["dp", "cp"]._flatten()
        wanted = spmd.assert_type(torch.empty(SHAPE), *dst)
        with spmd.typecheck(local=local):
            y = spmd.redistribute(spmd.assert_type(x, *src), src=src, dst=dst)
    assert spmd.get_local_type(y) == spmd.get_local_type(wanted)
    if not local:
        assert spmd.get_partition_spec(y) == spmd.get_partition_spec(wanted)


class Collectives(TorchDispatchMode):
    """Records each collective, with the size of its group and of what this rank puts in."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "_c10d_functional" and isinstance(args[-1], str):
            group = torch.distributed.distributed_c10d._resolve_process_group(args[-1])
            self.calls.append((func.__name__.split("_")[1][:6], group.size(), args[0].numel()))
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("src", "dst", "calls"),
    [
        (Spec(("dp", "cp"), None), Spec(None, None), [("gather", 4, 64)]),
        (Spec(("cp", "dp"), None), Spec(None, None), [("gather", 2, 64), ("gather", 2, 128)]),
        (Spec(("cp", "tp"), None), Spec(None, None), [("gather", 2, 64), ("gather", 2, 128)]),
        (Spec(("dp", "cp", "tp"), None), Spec(None, ("dp", "cp", "tp")), [("to", 8, 64)]),
        (Spec(("dp", "tp"), None), Spec("dp", "tp"), [("to", 2, 64)]),
        (Spec("dp", "tp"), Spec("tp", None), [("gather", 2, 64), ("to", 2, 128)]),
        (Spec("dp", None), Spec(None, "tp"), [("gather", 2, 32)]),
        (Spec(None, None), Spec(("tp", "dp"), "cp"), []),
        ({"dp": P, "cp": P}, Spec(("dp", "cp"), None), [("scatte", 4, 64)]),
        ({"dp": P, "cp": P}, {"tp": S(0)}, [("reduce", 4, 32)]),
        ({"dp": P, "tp": S(0)}, {"dp": I}, [("reduce", 2, 64), ("gather", 2, 64)]),
    ],
    ids=str,
)
def test_little_is_sent(src, dst, calls):
    with fake_mesh(dp=2, cp=2, tp=2) as mesh:
        mesh["dp", "cp"]._flatten()
        with Collectives() as seen:
            spmd.redistribute(torch.ones(8, 8), src=src, dst=dst)
    assert seen.calls == calls


def test_groups_need_no_mesh(mesh):
    dp, tp = mesh.get_group("dp"), mesh.get_group("tp")
    with spmd.set_current_mesh([dp, tp]):
        y = spmd.redistribute(torch.ones(2, 4), src=Spec(dp, None), dst=spmd.SpmdType({tp: S(1)}))
    assert y.shape == (4, 2)


def test_options_apply_to_the_whole_move(mesh):
    x = torch.ones(4, 4, dtype=torch.bfloat16, requires_grad=True)
    wide = {"op_dtype": torch.float32}
    move = {"src": {"dp": P, "tp": S(0)}, "dst": {"dp": R, "tp": R}}
    y = spmd.redistribute(x, **move, **wide, out_dtype=torch.float16, backward_options=wide)
    assert (y.dtype, y.shape) == (torch.float16, (8, 4))
    assert torch.autograd.grad(y.sum(), x)[0].dtype == torch.bfloat16
    assert spmd.redistribute(x, src={"dp": V}, dst={"dp": V}) is x


@pytest.mark.parametrize(
    ("src", "dst", "error", "text"),
    [
        (P, R, TypeError, "needs an `axis`"),
        (("dp", None), Spec(None, None), TypeError, "must be a PartitionSpec"),
        (Spec("dp"), Spec(None, None), spmd.SpmdTypeError, "has 1 entries"),
        (Spec("pp", None), Spec(None, None), spmd.SpmdTypeError, "unknown axis 'pp'"),
        ({"dp": V}, {"dp": R}, ValueError, "`src` is V on `dp`"),
        (Spec(None, "dp"), Spec(None, ("dp", "tp")), ValueError, "dim 1 has size 6"),
    ],
    ids=str,
)
def test_bad_layouts(mesh, src, dst, error, text):
    with pytest.raises(error, match=text):
        spmd.redistribute(torch.ones(2, 3), src=src, dst=dst)


@pytest.mark.parametrize("dp", [S(1), R], ids=repr)
def test_an_axis_that_stays_is_checked_too(mesh, dp):
    x = spmd.assert_type(torch.ones(2, 2), {"dp": dp, "tp": R})
    with spmd.typecheck(local=False), pytest.raises(spmd.SpmdTypeError, match="SPMD110"):
        spmd.redistribute(x, src=Spec("dp", None), dst=Spec("dp", "tp"))


def test_local_and_global_axes_move_separately(mesh):
    x = spmd.assert_type(torch.ones(2), {"dp": P, "tp": P})
    with spmd.set_current_mesh(local_axes=("dp",)), spmd.typecheck(local=False):
        y = spmd.redistribute(x, src={"dp": P, "tp": P}, dst={})
    assert list(spmd.get_local_type(y).values()) == [R, R]
