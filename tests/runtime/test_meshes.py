"""Axes, the current mesh, and moving types between meshes."""

import itertools
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.distributed.device_mesh import init_device_mesh

import spmd_types as spmd
from spmd_types import I, MeshAxis, P, R, S, SpmdTypeError, V
from spmd_types import PartitionSpec as Spec
from spmd_types._mesh_axis import flatten_axes
from spmd_types._runtime.scope import current_scope
from spmd_types.testing import fake_mesh

of = MeshAxis.of
DP, CP, TP = of(2, 4), of(2, 2), of(2, 1)
DP_CP, CP_TP, ALL = of(4, 2), of(4, 1), of(8, 1)


def test_an_axis_is_a_pattern_of_ranks():
    with fake_mesh(dp=2, cp=2, tp=2, rank=5) as mesh:
        assert [of(mesh.get_group(name)) for name in ("dp", "cp", "tp")] == [DP, CP, TP]
        assert of(dist.new_group([4, 5])) == TP
        assert of(mesh["dp", "cp"]._flatten().get_group()) == flatten_axes((DP, CP)) == DP_CP
        assert of(dist.group.WORLD) == flatten_axes((TP, DP, CP)) == ALL
        assert of(dist.new_group([0, 1, 4, 5])) == flatten_axes((DP, TP))
        with pytest.raises(AssertionError):
            of(dist.new_group([0, 1, 5]))
        with pytest.raises(TypeError):
            of(dist.group.WORLD, 1)


def test_an_axis_is_a_value():
    class StandIn:
        def __mesh_axis__(self):
            return CP

    assert {pickle.loads(pickle.dumps(CP)), MeshAxis(CP.layout), of(StandIn())} == {CP}
    assert (DP_CP.size(), DP_CP.layout.all_ranks_from_zero()) == (4, [0, 2, 4, 6])
    assert of(1, 1) == of(1, 7)
    with pytest.raises(AttributeError):
        CP.layout = None
    with pytest.raises(TypeError):
        of(2)


@pytest.mark.parametrize(("size", "stride"), [(0, 1), (-2, 1), (2, 0)])
def test_an_axis_has_ranks(size, stride):
    with pytest.raises(ValueError, match="positive"):
        of(size, stride)


factors = st.lists(st.tuples(st.integers(1, 4), st.integers(1, 12)), min_size=1, max_size=2)


@given(factors, factors)
def test_sub_axes_are_subsets(first, second):
    def offsets(factors):
        return set(map(sum, itertools.product(*(range(0, n * s, s) for n, s in factors))))

    parts = [[of(*factor) for factor in side] for side in (first, second)]
    assume(all(MeshAxis.isorthogonal(*side) for side in parts))
    a, b = (flatten_axes(tuple(side)) for side in parts)
    x, y = offsets(first), offsets(second)
    assert (a <= b, a < b, a >= b, a > b, a == b) == (x <= y, x < y, x >= y, x > y, x == y)


def test_orthogonality():
    a, b, c = of(2, 5), of(2, 6), of(2, 7)
    assert all(x.isorthogonal(y) for x, y in itertools.combinations([a, b, c], 2))
    assert not a.isorthogonal(b, c)
    assert not a.isorthogonal(a)
    assert of(1, 1).isorthogonal(of(1, 1), a)
    assert of(2**30, 2**30).isorthogonal(of(2**30, 1))


NAMES = """
import types
from spmd_types import MeshAxis, set_dist
from spmd_types._mesh_axis import flatten_axes

class Group:
    def __init__(self, name, *ranks):
        self.group_desc, self.ranks = name, list(ranks)

def axis(*description):
    return MeshAxis.of(Group(*description))

set_dist(types.SimpleNamespace(get_process_group_ranks=lambda group: group.ranks))
print(MeshAxis.of(4, 1), axis("", 0, 1, 4, 5, 8, 9), MeshAxis.of(1, 1), axis("pp", 3), sep="|")
dp, cp = axis("dp", 0, 4), axis("cp", 0, 2)
print(flatten_axes((cp, dp)), axis("undefined", 0, 3), axis("default_pg", 0, 1), sep="|")
print(axis("tp", 0, 1), axis("sp", 2, 3), sorted(MeshAxis.of(2, 1).names), sep="|")
print(axis("dp", 0, 8), dp, sep="|")
"""
DEBUG_NAMES = """
from spmd_types._core.mesh_axis import MeshAxis, claim_name

for name in ("TP", "SP"):
    claim_name(MeshAxis.of(4, 1), name)
print(MeshAxis.of(4, 1))
"""


def test_names_of_axes():
    def printed(script, **environment):
        command, environment = [sys.executable, "-c", script], os.environ | environment
        return subprocess.check_output(command, env=environment, text=True, timeout=300)

    assert printed(NAMES).splitlines() == [
        "MeshAxis(4:1)|MeshAxis((3, 2):(4, 1))|pp(trivial)|pp(trivial)",
        "{dp,cp}|MeshAxis(2:3)|default_pg",
        "sp|sp|['default_pg', 'sp', 'tp']",
        "dp[2:8]|dp[2:4]",
    ]
    assert printed(DEBUG_NAMES, MESH_AXIS_DEBUG="1") == "SP/TP{4:1}\n"


def described():
    return spmd.current_mesh(), spmd.current_mesh_names(), spmd.current_mesh_all_names()


def test_each_kind_of_mesh(mesh):
    named = {"dp": CP, "tp": TP}
    outer = ({CP, TP}, named, {**named, "one": of(1, 1)})
    assert described() == outer
    for axes, expected in [
        (None, outer),
        ({"ep": CP_TP}, ({CP_TP}, {"ep": CP_TP}, {"ep": CP_TP})),
        (frozenset({TP}), ({TP}, {}, {})),
        ([mesh.get_group("dp"), mesh.get_group("one")], ({CP}, {}, {})),
        (mesh["tp"], ({TP}, {"tp": TP}, {"tp": TP})),
    ]:
        with spmd.set_current_mesh(axes) as entered:
            assert (entered, described()) == (None, expected)
        assert described() == outer
    with ThreadPoolExecutor(1) as other_thread:
        assert other_thread.submit(described).result() == (None, None, None)


def test_entering_a_mesh_leaves_reference_counts_alone(axes):
    scope = current_scope()
    before = sys.getrefcount(scope)
    with spmd.set_current_mesh():
        pass
    assert sys.getrefcount(scope) == before


def test_only_the_innermost_mesh_names_axes(axes):
    with spmd.set_current_mesh({"ep": CP_TP}), pytest.raises(SpmdTypeError):
        spmd.normalize_axis("tp")


@pytest.mark.parametrize(
    "local_axes", [("tp",), ("pp",), ("dp", "dp"), ("one",), (DP,), ("dp", CP)], ids=str
)
def test_bad_local_axes(axes, local_axes):
    with (
        pytest.raises(ValueError, match="local_axes"),
        spmd.set_current_mesh(local_axes=local_axes),
    ):
        pass


def test_local_axes_are_not_inherited(axes):
    x = spmd.assert_type(torch.ones(2), {"dp": V, "tp": R})
    with spmd.typecheck(local=False), spmd.set_current_mesh(local_axes=("tp", "dp")):
        assert spmd.get_axis_local_type(x + x, "dp") is V
        with spmd.set_current_mesh(), pytest.raises(SpmdTypeError):
            x + x


def test_bad_meshes():
    with pytest.raises(RuntimeError), spmd.set_current_mesh():
        pass
    with pytest.raises(SpmdTypeError), spmd.set_current_mesh({"a": TP, "b": CP_TP}):
        pass
    with fake_mesh(tp=2):
        nameless = init_device_mesh("cpu", (2,))
        with pytest.raises(ValueError, match="names"), spmd.set_current_mesh(nameless):
            pass


def test_fake_mesh():
    with fake_mesh(dp=64, tp=8, rank=11) as mesh:
        assert (dist.get_world_size(), list(mesh.get_coordinate())) == (512, [1, 3])
        assert spmd.current_mesh_names() == {"dp": of(64, 8), "tp": of(8, 1)}
        with pytest.raises(RuntimeError, match="initialised already"), fake_mesh(tp=2):
            pass
    with pytest.raises(KeyError), fake_mesh(tp=2):
        raise KeyError
    assert not dist.is_initialized()
    assert spmd.current_mesh() is None


@pytest.mark.parametrize("sizes", [{}, {"tp": 0}, {"tp": "2"}, {"tp": 2, "rank": 2}, {"dp": 2**21}])
def test_bad_fake_meshes(sizes):
    with pytest.raises(ValueError, match="fake_mesh"), fake_mesh(**sizes):
        pass


def typed(types, spec=None):
    return spmd.assert_type(torch.ones(2, 2), types, spec)


@pytest.mark.parametrize(
    ("types", "spec", "target", "moved", "moved_spec"),
    [
        ({DP: V, CP: V, TP: R}, None, {DP_CP: V, TP: R}, {DP_CP: V, TP: R}, None),
        ({ALL: P}, None, frozenset({DP, CP_TP}), {DP: P, CP_TP: P}, None),
        ({DP_CP: I, TP: I}, None, frozenset({DP, CP_TP}), {DP: I, CP_TP: I}, None),
        ({TP: R}, None, {DP: V, TP: R}, {TP: R}, None),
        ({}, Spec((DP, CP), TP), frozenset({DP_CP, TP}), {DP_CP: V, TP: V}, Spec(DP_CP, TP)),
        ({}, Spec((TP, DP_CP), None), {DP: V, CP: V, TP: V}, None, Spec((TP, DP, CP), None)),
        ({}, Spec((TP, CP, DP), None), {DP_CP: V, TP: V}, None, Spec(TP, None)),
    ],
)
def test_reinterpret_mesh(types, spec, target, moved, moved_spec):
    x = typed(types, spec)
    before = spmd.get_local_type(x)
    y = spmd.reinterpret_mesh(x, target)
    assert (spmd.get_local_type(y), spmd.get_partition_spec(y)) == (moved or target, moved_spec)
    assert spmd.get_local_type(x) == before


@pytest.mark.parametrize(
    ("types", "target", "error"),
    [
        ({TP: R}, {TP: V}, SpmdTypeError),
        ({DP: V, CP: R}, frozenset({DP_CP}), SpmdTypeError),
        ({DP_CP: V}, {DP: V, CP: R}, SpmdTypeError),
        ({DP_CP: V}, frozenset({CP_TP}), SpmdTypeError),
        ({DP_CP: V}, frozenset({DP, CP, TP}), SpmdTypeError),
        ({DP: V, TP: V}, frozenset({DP}), SpmdTypeError),
        ({TP: V}, {TP: S(0)}, TypeError),
        (None, {TP: V}, SpmdTypeError),
    ],
)
def test_reinterpret_mesh_refusals(types, target, error):
    x = torch.ones(2) if types is None else typed(types)
    with pytest.raises(error):
        spmd.reinterpret_mesh(x, target)


def test_reinterpret_mesh_gives_an_alias(mesh):
    x = typed({CP_TP: V}).requires_grad_()
    y = spmd.reinterpret_mesh(x, mesh)
    assert y.data_ptr() == x.data_ptr()
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == [[1, 1], [1, 1]]
    assert spmd.reinterpret_mesh(x, spmd.current_mesh(), inplace=True) is x
    assert spmd.get_local_type(x) == spmd.get_local_type(y) == {CP: V, TP: V}


def test_a_spec_may_not_be_dropped_in_global_mode():
    x = typed({}, Spec((CP, DP), None))
    with spmd.typecheck(local=False), pytest.raises(SpmdTypeError):
        spmd.reinterpret_mesh(x, {DP_CP: V})


def test_a_pending_sum_moves_while_checking():
    x = typed({ALL: P})
    with spmd.typecheck():
        assert spmd.get_local_type(spmd.reinterpret_mesh(x, {DP: P, CP_TP: P})) == {DP: P, CP_TP: P}


def test_operands_are_read_on_the_current_mesh():
    x, y = typed({ALL: V}), typed({DP: R, CP_TP: R})
    with spmd.typecheck():
        with pytest.raises(SpmdTypeError):
            x + y
        with spmd.set_current_mesh(frozenset({DP, CP_TP})):
            assert spmd.get_local_type(x + y) == {DP: V, CP_TP: V}
        with spmd.set_current_mesh(frozenset({DP})), pytest.raises(SpmdTypeError):
            x + x
    assert spmd.get_local_type(x) == {ALL: V}
