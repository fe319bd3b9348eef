import pytest
import torch

import spmd_types as spmd
from spmd_types._runtime.memory import type_of
from spmd_types._runtime.scope import current_scope


@pytest.fixture
def local(mesh):
    with spmd.typecheck(on_error="raise") as findings:
        yield findings


@pytest.fixture
def sharded(mesh):
    with spmd.typecheck(local=False, on_error="raise") as findings:
        yield findings


@pytest.fixture
def typed():
    """Makes a random tensor, which is R on the axes that are not given."""

    def make(*shape, dp=spmd.R, tp=spmd.R, grad=False, dtype=None):
        with torch._C.DisableTorchFunction():
            tensor = torch.randn(shape).to(dtype).requires_grad_(grad)
        spmd.assert_type(tensor, {"dp": dp, "tp": tp})
        return tensor

    return make


@pytest.fixture
def types(mesh):
    """Gives a tensor's types on dp and tp, as in "S(0) R"."""

    def show(tensor):
        typ = type_of(tensor)
        axes = current_scope().mesh_axes
        return " ".join(typ.label(axis) if axis in typ.axes else "?" for axis in axes)

    return show
