"""The types that the operations require and give, with checking on."""

import pytest
import torch
import torch.distributed as dist

import spmd_types as spmd
from spmd_types import I, MeshAxis, P, R, S, SpmdTypeError, V
from spmd_types import PartitionSpec as Spec
from spmd_types.types import RedistributeError

DP, TP, BOTH = MeshAxis.of(2, 2), MeshAxis.of(2, 1), MeshAxis.of(4, 1)


def typed(*types, grad=True):
    with spmd.no_typecheck():
        return spmd.assert_type(torch.ones(4, 2, requires_grad=grad) * 2, *types)


def type_of(x):
    return spmd.get_local_type(x), spmd.get_partition_spec(x)


@pytest.mark.parametrize("found", [R, I, V, P], ids=repr)
@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(("src", "dst"), [(P, I), (S(1), R), (R, S(0)), (I, R), (R, R)], ids=repr)
def test_the_input_must_be_src(mesh, found, grad, src, dst):
    fitting = {P: [P, V], S(1): [V]}.get(src, [src] if grad else [R, I])
    x = typed({"dp": P, "tp": found}, grad=grad)
    with spmd.typecheck():
        if found in fitting:
            y = spmd.redistribute(x, "tp", src=src, dst=dst)
            assert type_of(y) == ({DP: P, TP: spmd.types.to_local_type(dst)}, None)
        else:
            with pytest.raises(SpmdTypeError):
                spmd.redistribute(x, "tp", src=src, dst=dst)
    assert spmd.get_local_type(x)[TP] is found


def test_results_are_untyped_when_off(mesh):
    assert not spmd.has_local_type(spmd.invariant_to_replicate(typed(P), "tp"))


def test_averaging_replicas_is_not_called_a_double_sum(mesh):
    with spmd.typecheck(), pytest.raises(SpmdTypeError, match="SPMD110"):
        spmd.all_reduce(typed(R), "tp", dst=R, op="avg")


def test_in_place_relabels(mesh):
    x = typed(P)
    with spmd.typecheck():
        assert spmd.all_reduce(x, "tp", dst=I, inplace=True) is x
    assert spmd.get_local_type(x) == {DP: P, TP: I}


def test_a_missing_axis(mesh):
    x = typed({"dp": V})
    with spmd.typecheck(), pytest.raises(SpmdTypeError):
        spmd.all_reduce(x, "tp", dst=R)
    with spmd.typecheck("permissive"):
        assert spmd.get_local_type(spmd.all_reduce(x, "tp", dst=R)) == {DP: V}
    with spmd.typecheck():
        assert spmd.get_local_type(spmd.all_reduce(x, dist.new_group([1]), dst=R)) == {DP: V}


def test_flattened_axes_match_their_parts(mesh):
    with spmd.typecheck():
        total = spmd.all_reduce(typed({"dp": V, "tp": P}), dist.group.WORLD, dst=I)
        assert spmd.get_local_type(total) == {DP: I, TP: I}
        assert spmd.get_local_type(spmd.all_reduce(typed({BOTH: P}), "tp", dst=I)) == {DP: P, TP: I}
        with pytest.raises(SpmdTypeError):
            spmd.all_reduce(typed({"dp": R, "tp": P}), dist.group.WORLD, dst=I)


def test_specs_follow(mesh):
    world = dist.group.WORLD
    with spmd.typecheck(local=False):
        x = spmd.reduce_scatter(typed(P), world, dst=S(0))
        assert spmd.get_partition_spec(x) == Spec((DP, TP), None)
        with pytest.raises(RedistributeError):
            spmd.all_gather(x, "dp", src=S(0), dst=R)
        assert type_of(spmd.unshard(x, world, src=S(-2), dst=R)) == ({DP: R, TP: R}, (None, None))
        assert spmd.get_partition_spec(spmd.all_to_all(x, "tp", src=S(0), dst=S(1))) == (DP, TP)
        assert spmd.get_partition_spec(spmd.all_gather(x, "tp", dst=R)) == (None, DP, None)
        with pytest.raises(SpmdTypeError):
            spmd.all_gather(x, "tp", src=S(1), dst=R)
        with pytest.raises(SpmdTypeError):
            spmd.all_reduce(x, "tp", dst=R)


@pytest.mark.parametrize("async_op", [False, True])
def test_two_derivatives_are_checked_without_alarm(mesh, async_op):
    x = spmd.assert_type(torch.ones(2, 2, requires_grad=True), {"dp": I, "tp": S(0)})
    with spmd.typecheck():
        whole = spmd.all_gather(x, "tp", src=S(0), dst=R, async_op=async_op)
        piece = spmd.shard(whole.sin(), "tp", src=R, dst=S(1))
        loss = spmd.all_reduce(piece.sum(), "tp", dst=I, op="avg")
        (grad,) = torch.autograd.grad(loss, x, create_graph=True)
        spmd.all_reduce(grad.square().sum(), "tp", dst=I).backward()
        assert spmd.get_local_type(grad) == spmd.get_local_type(x.grad) == {DP: I, TP: V}
