"""Our attributes stay out of the way of code that goes through a parameter's `__dict__`."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn

import spmd_types as spmd
from spmd_types.testing import fake_mesh


class Quantized(nn.Parameter):
    def __new__(cls, data, bits=8):
        parameter = torch.Tensor._make_subclass(cls, data)
        parameter.bits = bits
        return parameter


@pytest.fixture(autouse=True)
def checking():
    with fake_mesh(dp=2), spmd.typecheck("permissive"):
        yield


@pytest.mark.parametrize(("kind", "own"), [(nn.Parameter, {}), (Quantized, {"bits": 8})])
@pytest.mark.parametrize("is_declared", [False, True])
def test_a_parameter_is_rebuilt_from_its_attributes(kind, own, is_declared):
    weight = kind(torch.empty(4, 4))
    if is_declared:
        spmd.assert_type(weight, {"dp": spmd.R})
    assert vars(weight) == dict(vars(weight)) == {**vars(weight).copy()} == own
    assert type(weight)(weight.to("meta"), **vars(weight)).is_meta


def test_pickles_and_copies_keep_the_type_and_checkpoints_stay_plain():
    weight = spmd.assert_type(nn.Parameter(torch.ones(2)), {"dp": spmd.V})
    for other in (pickle.loads(pickle.dumps(weight)), copy.deepcopy(weight), copy.copy(weight)):
        assert spmd.get_local_type(other) == spmd.get_local_type(weight)
    weight.group = "decay"
    file = io.BytesIO()
    torch.save(weight, file)
    assert b"spmd" not in file.getvalue()
    assert vars(torch.load(io.BytesIO(file.getvalue()))) == {"group": "decay"}
