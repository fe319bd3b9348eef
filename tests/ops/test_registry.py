"""Every spelling of an operation reaches its row."""

import collections
import operator

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from spmd_types._ops import BoundCall, Result, lookup, registry


class FirstCall(TorchFunctionMode):
    seen = None

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.seen = self.seen or (lookup(func), args, kwargs or {})
        return func(*args, **(kwargs or {}))


def intercept(function, *args, **kwargs):
    with FirstCall() as mode:
        function(*args, **kwargs)
    invocation, args, kwargs = mode.seen
    return invocation, BoundCall(invocation.op, args, kwargs)


def test_no_row_is_written_twice():
    names = collections.Counter(op.name for family in registry.FAMILIES for op in family.ROWS)
    assert [name for name, count in names.items() if count > 1] == []


@pytest.mark.skipif(torch.__version__ < "2.13", reason="the tables name functions new in 2.13")
def test_every_row_names_something_in_torch():
    homes = (torch, torch.Tensor, F, torch.nn.init, torch._C, torch._C._nn, torch.ops.aten)

    def exists(name):
        if hasattr(torch.ops.aten, f"_foreach_{name}"):
            return True
        if name.startswith("torch_attn."):
            return hasattr(torch.ops.torch_attn, name.partition(".")[2])
        name = name.rpartition(".")[2]
        return any(hasattr(home, s) for home in homes for s in (name, f"{name}_", f"__{name}__"))

    pytest.importorskip("torch.nn.attention.varlen")
    assert [name for name in registry.ROWS if not exists(name)] == []


@pytest.mark.parametrize(
    ("function", "row", "inplace"),
    [
        (operator.add, "add", False),
        (operator.iadd, "add", True),
        (operator.itruediv, "div", True),
        (operator.ifloordiv, "floor_divide", True),
        (operator.matmul, "matmul", False),
        (torch.Tensor.mul_, "mul", True),
        (torch.linalg.matmul, "linalg_matmul", False),
        (torch.ops.aten.add, "add", False),
        (torch.ops.aten.add_.Tensor, "add", True),
        (lambda x, y: x.mT, "mT", False),
        (lambda x, y: operator.setitem(x, 0, 1.0), "setitem", True),
        (lambda x, y: x.unfold(0, 1, 1), "unfold", False),
        (lambda x, y: torch.nn.init.kaiming_uniform_(x), "kaiming_uniform", True),
    ],
)
def test_spellings(function, row, inplace):
    invocation, _ = intercept(function, torch.ones(2, 2), torch.ones(2, 2))
    assert (invocation.op.name, invocation.inplace) == (row, inplace)


def test_a_reflected_operator_swaps_its_operands():
    x = torch.ones(2)
    _, call = intercept(operator.truediv, 3, x)
    assert (call["input"], call["other"] is x) == (3, True)


def test_functions_of_one_name_keep_their_own_order_of_parameters():
    table, indices = torch.ones(4, 2), torch.tensor([0])
    for function, args in ((F.embedding, (indices, table)), (torch.embedding, (table, indices))):
        assert intercept(function, *args)[1]["weight"] is table


def test_other_properties_and_printing_look_at_no_values():
    for function in (lambda x: x.shape, lambda x: x.requires_grad, len, repr):
        assert intercept(function, torch.ones(2))[1].result is Result.METADATA


def test_foreach_forms_use_the_row_of_one_item():
    invocation, _ = intercept(torch._foreach_lerp_, [torch.ones(2)], [torch.ones(2)], 0.5)
    assert (invocation.op.name, invocation.inplace, invocation.foreach) == ("lerp", True, True)


def test_a_function_outside_torch_does_not_borrow_the_row_of_its_name():
    def add(x, y):
        return x * y

    assert lookup(add).op.linear == ""
