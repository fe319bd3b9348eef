"""Declaring, reading and overwriting types. Every test runs with checking off and on."""

import collections
import contextlib
import copy
import io
import pickle

import pytest
import torch
from torch import nn

import spmd_types as spmd
from spmd_types import I, MeshAxis, P, R, S, SpmdType, SpmdTypeError, V
from spmd_types import PartitionSpec as Spec

DP, TP, BOTH = MeshAxis.of(2, 2), MeshAxis.of(2, 1), MeshAxis.of(4, 1)


@pytest.fixture(autouse=True, params=["off", "on"])
def checking(request, axes):
    with spmd.typecheck() if request.param == "on" else contextlib.nullcontext():
        yield


def typed(*types):
    with spmd.no_typecheck():
        x = torch.ones(2, 2)
    return spmd.assert_type(x, *types) if types else x


def type_of(x):
    return spmd.get_local_type(x), spmd.get_partition_spec(x)


def test_getters():
    assert (spmd.has_local_type(typed()), type_of(typed())) == (False, ({}, None))
    assert spmd.has_local_type(typed({}))
    x = typed({"tp": P, "one": R})
    assert spmd.get_axis_local_type(x, "tp") is spmd.maybe_get_axis_local_type(x, TP) is P
    for absent in ("dp", "one"):
        assert spmd.maybe_get_axis_local_type(x, absent) is None
        with pytest.raises(ValueError, match="ax"):
            spmd.get_axis_local_type(x, absent)


@pytest.mark.parametrize(
    ("before", "asserted", "types", "spec"),
    [
        ([], [R], {DP: R, TP: R}, None),
        ([], [{"tp": S(-1)}, I], {DP: I, TP: V}, Spec(None, TP)),
        ([], [SpmdType({"dp": P}, Spec("tp", None)), None], {DP: P, TP: V}, Spec(TP, None)),
        ([], [{}, Spec(("tp", "one", "dp"), None)], {DP: V, TP: V}, Spec((TP, DP), None)),
        ([], [{"one": S(0), "tp": S(0)}], {TP: V}, Spec(TP, None)),
        ([], [{"tp": R, TP: R}], {TP: R}, None),
        ([{"dp": R}], [{"tp": V}], {DP: R, TP: V}, None),
        ([{"tp": V}], [{"tp": P}], {TP: P}, None),
        ([{"tp": S(0)}], [{"tp": V}], {TP: V}, Spec(TP, None)),
        ([{"tp": S(0)}], [{"dp": S(1)}], {DP: V, TP: V}, Spec(TP, DP)),
        ([{"tp": S(0)}], [{}, Spec(None, None)], {TP: V}, Spec(TP, None)),
        ([{"tp": S(0), "dp": S(1)}], [{"tp": P}], {DP: V, TP: P}, Spec(None, DP)),
    ],
    ids=str,
)
def test_assert_type(before, asserted, types, spec):
    x = typed(*before)
    assert spmd.assert_type(x, *asserted) is x
    assert type_of(x) == (types, spec)


@pytest.mark.parametrize(
    ("before", "asserted", "error"),
    [
        ([], [], TypeError),
        ([], [Spec(None, None), None], TypeError),
        ([], [{"tp": "R"}], TypeError),
        ([], [S(0)], TypeError),
        ([], [{"tp": S(2)}], SpmdTypeError),
        ([], [{}, Spec("tp")], SpmdTypeError),
        ([], [{"tp": S(0)}, Spec(None, "dp")], SpmdTypeError),
        ([], [{"tp": S(0), "dp": S(-2)}], SpmdTypeError),
        ([], [{TP: R}, Spec("tp", None)], SpmdTypeError),
        ([], [{"tp": R, TP: V}], SpmdTypeError),
        ([{"tp": R}], [{BOTH: R}], SpmdTypeError),
        ([{"tp": R}], [{"dp": R, "tp": I}], SpmdTypeError),
        ([{"tp": P}], [{"tp": V}], SpmdTypeError),
        ([{"tp": S(0)}], [{"tp": S(1)}], SpmdTypeError),
        ([{"tp": S(0)}], [{"dp": S(0)}], SpmdTypeError),
        ([{}, Spec(("dp", "tp"), None)], [{}, Spec(("tp", "dp"), None)], SpmdTypeError),
    ],
    ids=str,
)
def test_a_refused_assertion_changes_nothing(before, asserted, error):
    x = typed(*before)
    was = type_of(x)
    with pytest.raises(error):
        spmd.assert_type(x, *asserted)
    assert type_of(x) == was


def test_a_tensor_is_needed():
    with pytest.raises(TypeError, match="`tensor` must be a tensor, got None"):
        spmd.assert_type(None, R)


def test_containers_and_other_spellings():
    pair = collections.namedtuple("Pair", "a b")
    for container in ([typed()], (typed(), typed()), pair(typed(), typed())):
        result = spmd.assert_type(container, {}, partition_spec=Spec("tp", None))
        assert type(result) is type(container)
        assert [type_of(x) for x in container] == [({TP: V}, Spec(TP, None))] * len(container)
    assert type_of(spmd.assert_local_type(typed(), type={"tp": P})) == ({TP: P}, None)


def test_asserting_like_another():
    source, x, y = typed({"dp": R, "tp": S(1)}), typed(), typed()
    assert spmd.assert_type_like(x, source, {"dp": P}) is None
    assert type_of(x) == ({DP: P, TP: V}, Spec(None, TP))
    with pytest.raises(SpmdTypeError):
        spmd.assert_type_like(y, source, {"tp": R})
    spmd.assert_local_type_like(y, source, {"tp": R})
    assert type_of(y) == ({DP: R, TP: R}, None)


@pytest.mark.parametrize(
    ("axis", "src", "dst", "types"),
    [
        ("tp", V, R, {DP: V, TP: R}),
        ("one", P, R, {DP: V, TP: V}),
        (None, S(0), P, {DP: P, TP: P}),
        (None, V, {"dp": I}, {DP: I, TP: V}),
        (None, {"dp": V, "tp": V}, {"tp": R, "dp": P}, {DP: P, TP: R}),
    ],
    ids=str,
)
def test_mutate_type(axis, src, dst, types):
    x = typed(V)
    assert spmd.mutate_type(x, axis, src=src, dst=dst) is x
    assert spmd.get_local_type(x) == types


def test_mutate_type_leaves_no_stale_spec():
    x = spmd.mutate_type(typed({}, Spec("dp", "tp")), "tp", src=V, dst=R)
    assert spmd.get_partition_spec(x) == Spec(DP, None)


@pytest.mark.parametrize(
    ("axis", "src", "dst"),
    [(BOTH, V, R), (None, V, R), ("dp", {"dp": V}, R), (None, {"dp": V}, {"tp": V})],
    ids=str,
)
def test_a_refused_mutation_changes_nothing(axis, src, dst):
    x = typed({"dp": V, "tp": P})
    with pytest.raises(SpmdTypeError):
        spmd.mutate_type(x, axis, src=src, dst=dst)
    assert spmd.get_local_type(x) == {DP: V, TP: P}


def test_reinterpret_no_grad():
    x = typed({"tp": R})
    for axis, dst, expected in [("tp", I, I), ("tp", I, I), ("one", R, I), ("tp", R, R)]:
        assert spmd.reinterpret_no_grad(x, axis, dst=dst) is x
        assert spmd.get_local_type(x) == {TP: expected}
    for tensor, dst, error in [
        (x, V, ValueError),
        (typed(R).requires_grad_(), I, ValueError),
        (typed(P), R, SpmdTypeError),
        (typed({"dp": R}), I, SpmdTypeError),
    ]:
        with pytest.raises(error):
            spmd.reinterpret_no_grad(tensor, "tp", dst=dst)


def test_copies_keep_the_type():
    x = typed({"dp": R, "tp": S(1)})
    with spmd.no_typecheck():
        by_dict = x.detach()
    by_dict.__dict__.update(x.__dict__)
    for other in (pickle.loads(pickle.dumps(x)), copy.deepcopy(x), by_dict):
        assert type_of(other) == type_of(x)


def test_checkpoints_are_plain_files():
    file = io.BytesIO()
    torch.save({"x": typed(P), "w": spmd.assert_type(nn.Parameter(typed()), R)}, file)
    assert b"spmd_types" not in file.getvalue()
    loaded = torch.load(io.BytesIO(file.getvalue()))
    with spmd.no_typecheck():
        assert [x.tolist() for x in loaded.values()] == [[[1, 1], [1, 1]]] * 2
    assert type_of(spmd.assert_type(loaded["w"], V)) == ({DP: V, TP: V}, None)


def test_a_meta_parameter():
    weight = nn.Parameter(torch.empty(2, 2, device="meta"))
    for _ in range(2):
        assert type_of(spmd.assert_type(weight, R, {"tp": S(0)})) == (
            {DP: R, TP: V},
            Spec(TP, None),
        )


def model():
    with spmd.no_typecheck():
        layers = {"wq": nn.Linear(2, 2), "norm": nn.BatchNorm1d(2)}
        return nn.ModuleDict({"block": nn.ModuleDict(layers), "wq": nn.Linear(2, 2, bias=False)})


def test_annotate():
    module = model()
    patterns = {"*": R, "*.wq.weight": {"tp": S(0)}, "*.bias": ({"dp": I}, Spec("tp"))}
    assert spmd.annotate(module, patterns) is module
    for weight in (module.wq.weight, module.block.wq.weight):
        assert type_of(weight) == ({DP: R, TP: V}, Spec(TP, None))
    assert type_of(module.block.wq.bias) == ({DP: I, TP: V}, Spec(TP))
    assert type_of(module.block.norm.running_mean) == ({DP: R, TP: R}, None)


def test_annotate_finds_tied_weights_by_either_name():
    module = model()
    module.wq.weight = module.block.wq.weight
    spmd.annotate(module, {"block.*": R, "wq.weight": {"tp": I}})
    assert spmd.get_local_type(module.wq.weight) == {DP: R, TP: I}


@pytest.mark.parametrize(
    ("patterns", "error", "text"),
    [
        ({"*.wk.weight": R}, ValueError, "matches no parameter or buffer.*wq.weight"),
        ({"*.bias": {"tp": S(1)}}, SpmdTypeError, "block.wq.bias"),
        ({"*.bias": "R"}, TypeError, "block.wq.bias"),
        ({"*.bias": None}, TypeError, "None"),
        ({"wq.weight": {"tp": V}}, SpmdTypeError, "`wq.weight` is R"),
    ],
    ids=str,
)
def test_a_refused_annotate_changes_nothing(patterns, error, text):
    module = model()
    spmd.assert_type(module.wq.weight, R)
    with pytest.raises(error, match=text):
        spmd.annotate(module, {"block.*": R, **patterns})
    assert not spmd.has_local_type(module.block.wq.weight)


@pytest.mark.parametrize("way", ["double", "to_empty", "swapping"])
def test_annotations_survive_a_move_of_the_module(way, monkeypatch):
    model = nn.Sequential(nn.BatchNorm1d(4, device="meta" if way == "to_empty" else "cpu"))
    spmd.annotate(model, {"*": {TP: R}, "*.running_*": {TP: S(0)}})
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", way == "swapping")
    model.to_empty(device="cpu") if way == "to_empty" else model.double()
    for name, tensor in model.state_dict(keep_vars=True).items():
        assert spmd.get_local_type(tensor)[TP] is (V if "running" in name else R), name
    assert spmd.get_partition_spec(model[0].running_mean) == Spec(TP)


def test_one_declaration_follows_the_names_of_each_mesh():
    inner, outer = MeshAxis.of(2, 1), MeshAxis.of(2, 2)
    for names in ({"a": inner, "b": outer}, {"a": outer, "b": inner}) * 2:
        with spmd.set_current_mesh(names):
            x = spmd.assert_type(torch.ones(2), {"a": spmd.V}, spmd.R)
        assert spmd.get_local_type(x) == {names["a"]: spmd.V, names["b"]: spmd.R}
