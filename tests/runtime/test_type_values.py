"""Types, specs and errors as plain values."""

import copy
import dataclasses
import enum
import pickle

import pytest
from torch.utils import _pytree as pytree

import spmd_types as spmd
from spmd_types import I, MeshAxis, P, R, S, SpmdType, SpmdTypeError, TensorSharding, V, types
from spmd_types import PartitionSpec as Spec

DP, TP, ONE, BOTH = MeshAxis.of(2, 2), MeshAxis.of(2, 1), MeshAxis.of(1, 1), MeshAxis.of(4, 1)


def copies(value):
    return pickle.loads(pickle.dumps(value)), copy.deepcopy(value)


@pytest.mark.parametrize(
    ("name", "dual"), [("Replicate", P), ("Invariant", I), ("Varying", V), ("Partial", R)]
)
def test_the_four_types(name, dual):
    typ, letter = getattr(spmd, name), name[0]
    assert typ is getattr(spmd, letter) is spmd.PerMeshAxisLocalSpmdType(letter)
    assert (typ.name, repr(typ), str(typ)) == (letter, letter, f"PerMeshAxisLocalSpmdType.{letter}")
    assert typ.backward_type() is dual
    assert all(other is typ for other in copies(typ))
    assert isinstance(typ, spmd.PerMeshAxisSpmdType)


def test_shards():
    assert S is spmd.Shard
    assert {S(0), S(dim=0), S(0).backward_type(), *copies(S(0))} == {S(0)}
    assert S(-1) not in (S(1), V)
    assert repr(S(-1)) == "S(-1)"
    assert isinstance(S(0), spmd.PerMeshAxisSpmdType)
    with pytest.raises(dataclasses.FrozenInstanceError):
        S(0).dim = 1


def test_a_spec_is_a_tuple():
    spec = Spec((DP, TP), None, "unknown")
    assert spec == ((DP, TP), None, "unknown")
    assert hash(spec) == hash(tuple(spec))
    assert type(spec[:1]) is tuple
    assert [(type(other), other) for other in copies(spec)] == [(Spec, spec)] * 2
    assert repr(Spec()) == "PartitionSpec()"
    assert repr(Spec((DP, TP), None)) == f"PartitionSpec(({DP!r}, {TP!r}), None)"
    assert Spec((DP, ONE), TP).axes_with_partition_spec() == {DP, TP}


def test_a_spec_can_be_given_methods(monkeypatch):
    monkeypatch.setattr(Spec, "__deepcopy__", lambda self, memo: self, raising=False)
    spec = Spec("tp")
    assert copy.deepcopy(spec) is spec


def test_an_spmd_type_keeps_what_was_written():
    Axis = enum.Enum("Axis", {"TP": "tp"}, type=str)
    typ = copy.deepcopy(SpmdType({Axis.TP: S(-1)}))
    assert (typ.local_type, typ.partition_spec) == ({"tp": S(-1)}, None)
    assert next(iter(typ.local_type)) is Axis.TP
    typ.local_type = {}
    assert typ == SpmdType({})
    assert SpmdType.__hash__ is None


def test_tensor_sharding():
    sharding = TensorSharding("dp", None)
    assert pytree.tree_leaves(sharding) == [sharding]
    assert sharding == ("dp", None)
    assert hash(sharding) == hash(("dp", None))
    assert (sharding[0], len(sharding), sharding.index(None), sharding.count("dp")) == (
        ("dp", 2, 1, 1)
    )
    joined = ("a", *()) + sharding + ("b",) + TensorSharding("c")  # noqa: RUF005
    assert repr(joined) == "TensorSharding('a', 'dp', None, 'b', 'c')"
    assert copies(sharding) == (sharding, sharding)


def test_errors():
    error = SpmdTypeError("wrong")
    assert (str(error), error.context) == ("wrong", None)
    error.context = "here"
    assert str(error) == str(SpmdTypeError("wrong", context="here")) == "wrong\n\nhere"
    assert [str(other) for other in copies(error)] == [str(error)] * 2
    assert isinstance(error, RuntimeError)
    assert issubclass(types.RedistributeError, SpmdTypeError)
    assert issubclass(types.DTensorPropagationError, SpmdTypeError)


@pytest.mark.parametrize(
    ("function", "args", "expected"),
    [
        (types.normalize_axis, ["one"], ONE),
        (types.normalize_mesh, [frozenset({DP, ONE})], frozenset({DP})),
        (types.normalize_local_type, [{"dp": R, "one": P}], {DP: R}),
        (types.normalize_partition_spec, [Spec(("dp", "one"), "one", (TP,))], Spec(DP, None, TP)),
        (types.normalize_dim_sharding, [None], ()),
        (types.normalize_dim_sharding, ["dp"], ("dp",)),
        (types.normalize_dim_sharding, [["dp", "tp"]], ["dp", "tp"]),
        (types.to_local_type, [S(0)], V),
        (types.to_local_type, [P], P),
        (types.format_axis, ["dp"], "'dp'"),
        (types.partition_spec_to_shard_types, [Spec(None, ("dp", TP))], {DP: S(1), TP: S(1)}),
        (types.partition_spec_get_shard, [Spec(None, "tp"), TP], S(1)),
        (types.partition_spec_get_shard, [Spec(None, "tp"), "dp"], None),
        (types.partition_spec_get_shard, [None, "dp"], None),
        (types.shard_types_to_partition_spec, [{"dp": S(-1), "tp": R}, 2], Spec(None, "dp")),
        (types.shard_types_to_partition_spec, [{DP: S(0), TP: S(0)}, 1, [TP, DP]], Spec((TP, DP))),
        (spmd.merge_types, [None, {"dp": S(0)}, {"dp": S(0)}], SpmdType({"dp": S(0)})),
        (spmd.merge_types, [R, {"dp": P}], SpmdType({"dp": P, TP: R})),
        (spmd.merge_types, [Spec("dp"), I, SpmdType({}, Spec(DP))], SpmdType({TP: I}, Spec("dp"))),
    ],
)
def test_normal_forms(axes, function, args, expected):
    found = function(*args)
    assert (type(found), found) == (type(expected), expected)


@pytest.mark.parametrize(
    ("function", "args", "error"),
    [
        (SpmdType, [{"tp": S(0)}, Spec(None)], SpmdTypeError),
        (SpmdType, [{"tp": R}, Spec("tp")], SpmdTypeError),
        (SpmdType, [{"tp": "R"}], TypeError),
        (SpmdType, [{}, Spec(())], ValueError),
        (TensorSharding().__add__, [["dp"]], NotImplementedError),
        (types.normalize_axis, ["pp"], SpmdTypeError),
        (types.normalize_mesh, [frozenset({TP, BOTH})], SpmdTypeError),
        (types.normalize_local_type, [{TP: S(0)}], TypeError),
        (types.normalize_local_type, [{TP: R, BOTH: R}], SpmdTypeError),
        (types.normalize_partition_spec, [Spec(())], ValueError),
        (types.normalize_partition_spec, [Spec("tp", TP)], SpmdTypeError),
        (types.normalize_partition_spec, [Spec(BOTH, TP)], SpmdTypeError),
        (types.shard_types_to_partition_spec, [{DP: S(0), TP: S(0)}, 1, [TP]], SpmdTypeError),
        (spmd.merge_types, [R, V], TypeError),
        (spmd.merge_types, [{"dp": R}, {"dp": V}], SpmdTypeError),
        (spmd.merge_types, [Spec("dp"), Spec("tp")], SpmdTypeError),
        (spmd.merge_types, [{"dp": S(0)}, Spec("tp")], SpmdTypeError),
    ],
)
def test_refusals(axes, function, args, error):
    with pytest.raises(error):
        function(*args)


def test_names_and_bare_types_need_a_mesh():
    with pytest.raises(SpmdTypeError):
        spmd.normalize_axis("tp")
    with pytest.raises(SpmdTypeError):
        spmd.merge_types(R)
