import copy
import io

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

import spmd_types as spmd
from spmd_types import I, P, R, S, V
from spmd_types._core.regions import WriteLog
from spmd_types._runtime import memory
from spmd_types.testing import fake_mesh
from tests.checker.helpers import on_tp, parameter, typed
from tests.helpers import refused

WRITES = {
    "in place": lambda target, value: target.add_(value),
    "view": lambda target, value: target[1].add_(value[1]),
    "strided view": lambda target, value: target[:, 1].mul_(value[:, 1]),
    "data": lambda target, value: target.data.add_(value),
    "detach": lambda target, value: target.detach().copy_(value),
    "out": lambda target, value: torch.add(value, 1, out=target),
    "item": lambda target, value: target.__setitem__(1, value[1]),
    "mask": lambda target, value: target.__setitem__(value > 0, 1.0),
    "foreach": lambda target, value: torch._foreach_add_([target], [value]),
    "assigned data": lambda target, value: setattr(target, "data", value),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_reaches_the_target(checking, write):
    target = typed(R)
    write(target, typed(R))
    assert on_tp(target) is R
    write(target, typed(V))
    assert on_tp(target) is on_tp(target.exp()) is V


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("kind", [R, I])
def test_a_parameter_keeps_its_type_and_its_values(checking, write, kind):
    weight = parameter(kind)
    with torch.no_grad():
        write(weight, typed(R))
        before = weight.tolist()
        with refused(107):
            write(weight, typed(V))
    assert (on_tp(weight), weight.tolist()) == (kind, before)


def test_a_parameter_that_was_moved_is_still_guarded(tp):
    layer = spmd.annotate(torch.nn.Linear(4, 4), {"*": R}).double()
    with spmd.typecheck(), refused(107):
        layer.weight.detach()[0].copy_(typed(V, 4))


def test_aliases_see_only_their_own_region(checking):
    base = typed(R)
    first, second, column = base[0], base[1], base[:, 0]
    first.add_(typed(V, 4))
    assert [on_tp(x) for x in (first, second, column, base, base[2:])] == [V, R, V, V, R]
    base.copy_(typed(R))
    assert [on_tp(x) for x in (first, column)] == [R, R]


def test_in_place_rules(checking):
    with refused(106):
        typed(R).mul_(typed(P))
    with refused(106):
        (typed(R, grad=True) * 1).add_(typed(V))
    assert on_tp(typed(I).add_(typed(R))) is I
    assert on_tp(typed(V).copy_(typed(P))) is P
    assert on_tp(typed(P).zero_().add_(typed(V))) is V
    with refused(103):
        torch.nn.functional.relu(typed(P), inplace=True)


def test_a_half_reduced_buffer_may_not_be_read_whole(checking, tp):
    flat = typed(P, 8)
    dist.all_reduce(flat[:4], group=tp)
    flat.div_(2)
    assert (on_tp(flat[:4].exp()), on_tp(flat[4:])) == (R, P)
    with refused(108):
        flat.sum()
    dist.all_reduce(flat[4:], group=tp)
    assert on_tp(flat.norm()) is R


def test_a_buffer_filled_slice_by_slice(checking):
    for buffer in (torch.zeros(4, 4), torch.empty(4, 4), torch.zeros_like(typed(R))):
        for at in range(4):
            buffer[:, at] = typed(P, 4)
        assert on_tp(buffer * 2) is P


def test_an_invariant_that_takes_a_gradient_cannot_share_a_tensor(checking):
    with refused(102):
        typed(V)[0] = typed(I, 4, grad=True)
    ones = torch.ones(4, 4)
    ones[0] = typed(I, 4, grad=True)
    assert on_tp(ones) is I


def test_a_write_keeps_the_spec(checking_globally):
    x = typed(S(0))
    x[:, 0] = typed(S(0), 4)
    assert on_tp(x.mul_(2)) == on_tp(x + 1) == S(0)


def test_copies_keep_types(checking):
    layer = torch.nn.Linear(4, 4)
    spmd.annotate(layer, {"weight": {"tp": S(0)}, "bias": I})
    for other in (copy.deepcopy(layer), layer.to(torch.float64)):
        assert (on_tp(other.weight), on_tp(other.bias)) == (S(0), I)
    assert on_tp(torch.nn.Parameter(typed(V))) is on_tp(copy.deepcopy(typed(V))) is V
    assert on_tp(spmd.assert_type(torch.nn.Parameter(torch.ones(4)), {"tp": V})) is V


def test_checkpoints_are_plain_files(checking):
    layer, file = spmd.annotate(torch.nn.Linear(4, 4), {"*": R}), io.BytesIO()
    torch.save(layer.state_dict(), file)
    assert b"spmd_types" not in file.getvalue()
    layer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert on_tp(layer.weight) is R


SPANS = st.tuples(st.integers(0, 5), st.integers(1, 6), st.integers(1, 2)).map(lambda s: slice(*s))
VIEWS = st.tuples(SPANS, SPANS)


@settings(max_examples=150)
@given(st.lists(st.tuples(VIEWS, st.sampled_from([R, V])), max_size=6), VIEWS)
def test_a_view_is_called_replicated_only_if_all_of_it_is(writes, view):
    with fake_mesh(tp=2):
        varies, base = torch.zeros(6, 6, dtype=torch.bool), typed(R, 6, 6)
        with spmd.typecheck():
            early = base[view]
            for index, kind in writes:
                base[index] = typed(kind, 1)
                with spmd.no_typecheck():
                    varies[index] = kind is V
            found = {on_tp(early + 1), on_tp(base[view] + 1)}
        assert found == {V} or not varies[view].any()
        assert found == {R} or any(kind is V for _, kind in writes)


def test_a_stand_in_is_not_asked_for_its_memory(checking):
    base = typed(R)
    base[0] = typed(V, 4)  # Now some memory is tracked.
    shown = []

    class Counting(spmd.rules.NdimWithSpmdType):
        def __repr__(self):
            shown.append(self)
            return "a stand-in"

    assert on_tp(spmd.assert_type(Counting(2), V)) is V
    assert shown == []


def test_what_was_known_of_a_dead_storage_does_not_untrack_its_successor(checking):
    base = typed(R)
    stale = memory.Memory(base.untyped_storage()._cdata)
    base[0] = typed(V, 4)
    del stale
    assert on_tp(base) is V


def test_a_write_into_one_slot_does_not_read_the_others(checking, monkeypatch):
    history, kinds = torch.zeros(300), (P, V, R)
    for step in range(299):
        history[step] = typed(kinds[step % 3], 1)[0]
    sizes, read = [], WriteLog.read
    monkeypatch.setattr(WriteLog, "read", lambda *args: sizes.append(len(x := read(*args))) or x)
    history[299] = typed(R, 1)[0]
    assert max(sizes) == 1
    assert [on_tp(history[step] * 2) for step in range(300)] == [*kinds] * 100
