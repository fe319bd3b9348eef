"""DTensor's placements as types, and `spmd_redistribute`."""

import itertools

import pytest
import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

import spmd_types as spmd
from spmd_types import I, P, R, S, TensorSharding, V
from spmd_types.testing import run


def test_types_and_placements():
    for typ, placement in [(I, Replicate()), (S(1), Shard(1)), (P, Partial())]:
        assert spmd.spmd_type_to_dtensor_placement(typ) == placement
        assert spmd.dtensor_placement_to_spmd_type(placement) == typ
    assert spmd.spmd_type_to_dtensor_placement(R) == Replicate()
    assert spmd.dtensor_placement_to_spmd_type(Replicate(), Partial()) is R
    assert spmd.dtensor_placement_to_spmd_type(Replicate(), Replicate()) is I
    for typ in (V, None, "R"):
        with pytest.raises(ValueError, match="no DTensor placement"):
            spmd.spmd_type_to_dtensor_placement(typ)
    for placement in (Partial("avg"), Partial("max"), _StridedShard(0, split_factor=2), None):
        with pytest.raises(ValueError, match="no type stands"):
            spmd.dtensor_placement_to_spmd_type(placement)


def test_every_move_keeps_the_full_tensor_and_its_gradient(backend):
    def program(mesh):
        def placed(full, dims):
            placements = [Shard(dims.index(n)) if n in dims else Replicate() for n in ("dp", "tp")]
            whole = DTensor.from_local(full.to(mesh.device_type), mesh, [Replicate()] * 2)
            return whole.redistribute(mesh, placements)

        full, weights = torch.arange(32.0).view(4, 8), torch.arange(32.0).view(4, 8).flip(0, 1)
        shardings = [(None, None), *itertools.permutations(["dp", "tp", None], 2)]
        for src, dst in itertools.product(shardings, repeat=2):
            x = placed(full, src).requires_grad_()
            y = spmd.spmd_redistribute(x, TensorSharding(*src), TensorSharding(*dst))
            assert (y is x) == (src == dst)
            y.backward(placed(weights, dst))
            for found, wanted in [(y, placed(full, dst)), (x.grad, placed(weights, src))]:
                assert found.placements == wanted.placements
                torch.testing.assert_close(found.to_local(), wanted.to_local())
        return len(shardings)

    assert run(program, mesh={"dp": 2, "tp": 2}, backend=backend) == [7] * 4


@pytest.mark.parametrize(
    ("dst", "error", "text"),
    [
        ([("dp", "tp")], NotImplementedError, "shares dim 0"),
        (["pp"], ValueError, "names 'pp'"),
        (["dp", "dp"], ValueError, "twice"),
        ([None, None, "dp"], ValueError, "more entries"),
        ([None, "dp"], ValueError, "dim 1 of `x` has size 3"),
    ],
)
def test_refusals(mesh, dst, error, text):
    x = DTensor.from_local(torch.ones(4, 3), mesh, [Replicate()] * 2)
    with pytest.raises(error, match=text):
        spmd.spmd_redistribute(x, TensorSharding(), TensorSharding(*dst))


def test_each_kind_of_tensor_has_its_own_function(mesh):
    x = DTensor.from_local(torch.ones(2), mesh, [Replicate()] * 2)
    with pytest.raises(TypeError, match="is a DTensor"):
        spmd.all_reduce(x, "tp", dst=R)
    with pytest.raises(TypeError, match="must be a DTensor"):
        spmd.spmd_redistribute(x.to_local(), TensorSharding(), TensorSharding("tp"))
