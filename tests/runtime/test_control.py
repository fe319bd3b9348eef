"""Turning checking on and off, typed boundaries, and numbers with a type."""

import functools
import operator
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import spmd_types as spmd
from spmd_types import I, Infer, MeshAxis, P, R, S, Scalar, SpmdTypeError, V
from spmd_types import PartitionSpec as Spec
from spmd_types.checker import SpmdTypeMode, typecheck

DP, TP = MeshAxis.of(2, 2), MeshAxis.of(2, 1)


def typed(typ):
    with spmd.no_typecheck():
        return spmd.assert_type(torch.ones(2, 2), {TP: typ})


def refused(action):
    try:
        action()
    except SpmdTypeError:
        return True
    return False


def state():
    """Whether checking is on, strict and global, by what it does."""
    with spmd.no_typecheck():
        untyped = torch.ones(2, 2)
    return (
        spmd.is_type_checking(),
        refused(lambda: typed(R) + untyped),
        refused(lambda: typed(V) + 1),
    )


OFF, DEFAULT = (False, False, False), (True, True, False)


def test_blocks_nest():
    assert (state(), repr(spmd.TYPE_CHECKING)) == (OFF, "TYPE_CHECKING(False)")
    with typecheck() as entered:
        assert (entered, state(), bool(spmd.TYPE_CHECKING)) == (None, DEFAULT, True)
        with typecheck("permissive", False), typecheck():
            assert state() == (True, False, True)
            with spmd.local():
                assert state() == (True, False, False)
            with spmd.no_typecheck():
                with spmd.local():
                    assert state() == OFF
                with typecheck(strict_mode="strict"):
                    assert state() == (True, True, True)
                assert state() == OFF
        assert state() == DEFAULT
    with spmd.local(), spmd.no_typecheck():
        assert state() == OFF


def test_the_class_form():
    mode = SpmdTypeMode(local=False)
    with mode as entered:
        assert (entered, state()) == (mode, (True, True, True))


def test_a_misspelt_mode():
    with pytest.raises(ValueError, match="strict_mode"), typecheck("stirct"):
        pass


def test_torch_is_left_as_it_was_found():
    def snapshot():
        functions = torch.autograd.Function.__mro__[:3]
        owners = [torch.Tensor, torch.nn.Module, torch.nn.Parameter, torch.autograd, *functions]
        return [dict(vars(owner)) for owner in owners], torch._C._len_torch_function_stack()

    before = snapshot()
    with pytest.raises(KeyError), typecheck(), typecheck():
        raise KeyError
    assert snapshot() == before


def test_threads_do_not_interfere():
    both_in, first_out = threading.Barrier(2, timeout=60), threading.Event()

    def first():
        with typecheck(local=False):
            both_in.wait()
            inside = state()
        first_out.set()
        return inside, state()

    with ThreadPoolExecutor(1) as pool, typecheck():
        other = pool.submit(first)
        both_in.wait()
        assert first_out.wait(60)
        assert (state(), other.result()) == (DEFAULT, ((True, True, True), OFF))


def test_nothing_is_typed_when_off():
    x = typed(R)
    assert not any(map(spmd.has_local_type, [x + 1, x.data, torch.nn.Parameter(x)]))
    assert spmd.get_local_type(x.add_(typed(V))) == {TP: R}


@pytest.mark.parametrize(
    "decorate", [spmd.no_typecheck, spmd.no_typecheck(), spmd.no_typecheck(out_types=(None,) * 3)]
)
def test_no_typecheck_decorates(decorate):
    paused = decorate(state)
    with typecheck():
        assert (paused(), paused(), state(), paused.__name__) == (OFF, OFF, DEFAULT, "state")


@pytest.mark.parametrize(
    ("args", "kwargs"),
    [([1], {}), ([state], {"out_types": {}}), ([], {"in_types": ()}), ([], {"types": {}})],
)
def test_no_typecheck_refusals(args, kwargs):
    with pytest.raises(TypeError):
        spmd.no_typecheck(*args, **kwargs)


def test_register_no_typecheck():
    def inner():
        with typecheck():
            return state()

    wrapper = functools.wraps(inner)(lambda: inner())
    assert spmd.register_no_typecheck(wrapper) is wrapper
    with typecheck():
        assert (inner(), state()) == (OFF, DEFAULT)
    with pytest.raises(TypeError):
        spmd.register_no_typecheck(len)


def test_local_map():
    class Layer:
        @spmd.local_map(
            in_types=(None, [({TP: V}, Spec(TP, None))], None),
            out_types={"rows": Spec(TP, None), "total": ({TP: P}, None)},
        )
        def forward(self, xs, scale, *, unchecked):
            """Documented."""
            return {"rows": xs[0].cumsum(0) * scale, "total": xs[0].sum()}

    assert Layer.forward.__doc__ == "Documented."
    x = typed(V)
    assert not spmd.has_local_type(Layer().forward([x], 2, unchecked=x)["rows"])
    with typecheck(local=False):
        result = Layer().forward([x], 2, unchecked=typed(P))
    assert spmd.get_partition_spec(x) == spmd.get_partition_spec(result["rows"]) == Spec(TP, None)
    assert spmd.get_local_type(result["total"]) == {TP: P}


@pytest.mark.parametrize("boundary", [spmd.local_map, spmd.no_typecheck])
@pytest.mark.parametrize(
    ("in_types", "out_types"),
    [
        (({TP: V}, None), {TP: R}),
        (Infer, {TP: V}),
        (({TP: R},), {TP: R}),
        ((None, None), {TP: R}),
        (({TP: R}, {TP: R}), {TP: R}),
        ((Infer, None), {TP: R}),
        (Infer, Infer),
        (Infer, R),
        (Infer, spmd.SpmdType({TP: R})),
        (Infer, [{TP: R}]),
    ],
    ids=str,
)
def test_boundary_refusals(boundary, in_types, out_types):
    bounded = boundary(in_types=in_types, out_types=out_types)(lambda x, count: x)
    bounded(typed(R), 1)
    with typecheck(), pytest.raises(SpmdTypeError):
        bounded(typed(R), 1)


def test_a_scalar_is_a_number():
    count = Scalar(2.0, {TP: V, MeshAxis.of(1, 1): R})
    count.local_type.clear()
    assert (count.value, count.local_type, spmd.get_local_type(count)) == (2, {TP: V}, {TP: V})
    assert repr(count) == f"Scalar(2.0, {{{TP!r}: V}})"
    assert (int(count), float(count), bool(count), hash(count)) == (2, 2, True, hash(2))
    assert 1 < count == Scalar(2, {}) <= 2
    assert (typed(R) * count).tolist() == (count * typed(R)).tolist() == [[2, 2], [2, 2]]
    for name in ("value", "local_type"):
        with pytest.raises(AttributeError):
            setattr(count, name, 1)


@pytest.mark.parametrize(("value", "typ"), [(True, V), ("1", V), (torch.ones(()), V), (1, S(0))])
def test_bad_scalars(value, typ):
    with pytest.raises(TypeError):
        Scalar(value, {TP: typ})


@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow"])
def test_scalar_arithmetic(name):
    apply, seven, two = getattr(operator, name), Scalar(7, {TP: R}), Scalar(2, {TP: V})
    assert type(apply(seven, two)) is type(apply(7, 2))
    with typecheck():
        results = [apply(seven, 2), apply(7, two), apply(seven, two), abs(-apply(+seven, 2))]
        for other in (Scalar(2, {TP: I}), Scalar(2, {DP: R})):
            with pytest.raises(TypeError):
                apply(seven, other)
    assert [(x.value, x.local_type[TP]) for x in results] == [
        (apply(7, 2), typ) for typ in (R, V, V, R)
    ]


def test_a_pending_scalar_stays_linear():
    share = Scalar(2.0, {TP: P})
    with typecheck():
        assert (-(share + share) * 3 / 2).local_type == {TP: P}
        for wrong in (lambda: share * share, lambda: share + 1, lambda: 1 / share):
            assert refused(wrong)


@pytest.mark.parametrize(
    "use",
    [
        lambda x, n: x * n,
        lambda x, n: torch.add(x, other=n),
        lambda x, n: x.narrow(0, n, 1),
        lambda x, n: x[n],
        lambda x, n: torch.full((2,), n),
        lambda x, n: x.new_full((2,), n),
    ],
)
def test_a_scalar_is_an_operand_anywhere(use):
    x, one = typed(R), Scalar(1, {TP: V})
    with typecheck():
        result = use(x, one)
    assert spmd.get_local_type(result) == {TP: V}
    assert result.tolist() == use(x, one).tolist() == use(x, 1).tolist()


def test_a_scalar_needs_every_axis_when_strict():
    x, other = typed(R), Scalar(2, {})
    with typecheck():
        assert refused(lambda: x * other)
    with typecheck("permissive"):
        assert spmd.get_local_type(x * other) == {TP: R}
