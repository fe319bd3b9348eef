"""Matrix products, and everything else that einsum can express."""

from __future__ import annotations

import string
from collections import Counter
from collections.abc import Hashable, Sequence

import torch

from .._core.rules.sharding import DimMap, Labels, Whole
from .labels import (
    WHOLE,
    Labeller,
    Rule,
    aligned,
    chosen,
    relate,
    stretch_expanded,
    unsharded,
    without,
)
from .op import BoundCall, Op, rows


def _term(term: str, ndim: int) -> list[Hashable]:
    """The dims under `...` are numbered from the right, which is how they broadcast."""
    before, ellipsis, after = term.partition("...")
    covered = ndim - len(before) - len(after) if ellipsis else 0
    return [*before, *range(-covered, 0), *after]


def _contract(
    call: BoundCall, params: str, terms: Sequence[Labels], output: Labels, bias: str = ""
) -> DimMap | None:
    """Multiply the tensors in `params`, sum over what `output` lacks, and add `bias`."""
    names = params.split()
    factors = call.tensors(names)
    if [tensor.ndim for tensor in factors] != list(map(len, terms)):
        return None
    sizes: dict[Hashable, int] = {}
    for tensor, term in zip(factors, terms, strict=True):
        for label, size in zip(term, tensor.shape, strict=True):
            if sizes.get(label, 1) == 1:
                sizes[label] = size
    shape = [sizes.get(label, 1) for label in output]
    dims = relate(
        call,
        {bias: lambda tensor: aligned(tensor.shape, shape, output)},
        output,
        summed=sizes.keys() - {*output, WHOLE},
        addends=bias,
    )
    if dims is None:
        return None
    # One tensor may be several factors, as in `einsum("i,j", x, x)`, so go by position.
    inputs = list(dims.inputs)
    positions = [at for name in names for at, o in enumerate(call.operands) if o.param == name]
    for at, tensor, term in zip(positions, factors, terms, strict=True):
        labels = aligned(tensor.shape, [sizes[label] for label in term], term)
        if call.op.name != "einsum":  # Only that broadcasts the dims that it sums over.
            labels = [new if old in output else old for old, new in zip(term, labels, strict=True)]
        inputs[at] = stretch_expanded(labels, tensor)
    return dims._replace(inputs=inputs)


def _einsum(call: BoundCall, equation: str, params: str, bias: str = "") -> DimMap | None:
    left, arrow, right = equation.replace(" ", "").partition("->")
    factors = call.tensors(params.split())
    terms = [_term(term, t.ndim) for term, t in zip(left.split(","), factors, strict=True)]
    if not arrow:
        counts = Counter(letter for letter in left if letter in string.ascii_letters)
        right = "..." + "".join(sorted(letter for letter in counts if counts[letter] == 1))
    return _contract(call, params, terms, _term(right, call.outputs[0].ndim), bias)


def product(equation: str, params: str, bias: str = "") -> Rule:
    return lambda call: _einsum(call, equation, params, bias)


def _matmul(call: BoundCall) -> DimMap | None:
    rows, columns = call["input"].ndim > 1, call["other"].ndim > 1
    equation = f"{'...m' * rows}k,{'...' * columns}k{'n' * columns}->...{'m' * rows}{'n' * columns}"
    return _einsum(call, equation, "input other")


def _linear(call: BoundCall) -> DimMap | None:
    equation = "...k,nk->...n" if call["weight"].ndim == 2 else "...k,k->..."
    return _einsum(call, equation, "input weight", "bias")


def _tensordot(call: BoundCall) -> DimMap | None:
    left: list[Hashable] = [("a", dim) for dim in range(call["input"].ndim)]
    right: list[Hashable] = [("b", dim) for dim in range(call["b"].ndim)]
    dims = call.get("dims", 2)
    if isinstance(dims, torch.Tensor):
        return None
    if call["dims_other"] is not None:
        dims = (dims, call["dims_other"])
    if isinstance(dims, int):
        dims = (list(range(-dims, 0)), list(range(dims)))
    for mine, theirs in zip(chosen(dims[0], len(left)), chosen(dims[1], len(right)), strict=True):
        right[theirs] = left[mine]
    output = [label for label in (*left, *right) if (label in left) != (label in right)]
    return _contract(call, "input b", [left, right], output)


def _inner(call: BoundCall) -> DimMap | None:
    left: list[Hashable] = [("a", dim) for dim in range(call["input"].ndim)]
    right: list[Hashable] = [("b", dim) for dim in range(call["other"].ndim)]
    if left and right:
        left[-1] = right[-1] = "k"
    output = [label for label in (*left, *right) if label != "k"]
    return _contract(call, "input other", [left, right], output)


def _chain(call: BoundCall) -> DimMap | None:
    factors = call["tensors"]
    terms = [[at, at + 1] for at in range(len(factors))]
    output = [0] * (factors[0].ndim == 2) + [len(factors)] * (factors[-1].ndim == 2)
    terms[0] = terms[0][-factors[0].ndim :]
    terms[-1] = terms[-1][: factors[-1].ndim]
    return _contract(call, "tensors", terms, output)


def _kron(call: BoundCall) -> DimMap | None:
    """The dims of `input` are the outer part of the result's."""
    dims = range(call.outputs[0].ndim)
    return relate(call, {"input": dims[len(dims) - call["input"].ndim :]}, dims)


def _cross(call: BoundCall) -> DimMap | None:
    shape = list(call.outputs[0].shape)
    dim = call.get("dim", -1 if call.op.name == "linalg_cross" else shape.index(3))
    labels = without(len(shape), dim)
    inputs = dict.fromkeys(("input", "other"), lambda t: aligned(t.shape, shape, labels))
    return relate(call, inputs, labels)


def _cdist(call: BoundCall) -> DimMap | None:
    ndim = call.outputs[0].ndim
    batch = list(range(2 - ndim, 0))
    terms = [[*range(2 - call[p].ndim, 0), p, WHOLE] for p in ("input", "other")]
    return _contract(call, "input other", terms, [*batch, "input", "other"])


_GROUPED = Whole(
    "`offs` counts the rows of this rank, so they are not a piece of one grouped product",
    help="run the experts under spmd.local(), and declare the sharding of what comes out",
)


def _grouped_mm(call: BoundCall) -> DimMap | None:
    """`offs` cuts one dim into groups: the dim that a 2-d operand has in place of a batch."""
    terms: dict[tuple[int, int], tuple[Labels, Labels, Labels]] = {
        (3, 3): ("gmk", "gkn", "gmn"),
        (2, 3): ([_GROUPED, "k"], [_GROUPED, "k", "n"], [None, "n"]),
        (3, 2): ([_GROUPED, "m", "k"], ["k", _GROUPED], ["m", None]),
        (2, 2): (["m", _GROUPED], [_GROUPED, "n"], [None, "m", "n"]),
    }
    left, right, output = terms[call["input"].ndim, call["mat2"].ndim]
    bias = [output[0], output[-1]]
    inputs = {"input": left, "mat2": right, "bias": bias}
    return relate(call, inputs, output, summed="k", addends="bias")


def _scaled_mm(call: BoundCall) -> DimMap | None:
    """A scale may be one number for the whole tensor, or one for each row or column."""
    inputs: dict[str, Labeller] = {"input": "mk", "mat2": "kn", "bias": "n"}
    for name, labels in (("scale_a", "mk"), ("scale_b", "kn")):
        if call[name].ndim == 2:
            inputs[name] = aligned(call[name].shape, call[name].shape, labels)
    return relate(call, inputs, "mn", summed="k", addends="bias")


def _products(names: str, params: str, equation: str) -> list[Op]:
    return rows(names, params, params.replace(" ", " | "), dims=product(equation, params))


def _plus_product(name: str, factors: str, equation: str) -> list[Op]:
    """`beta * input + alpha * product`. With `beta=0`, `input` may even be uninitialised."""
    return rows(
        name,
        f"input {factors}",
        " | ".join(f"input {factor}" for factor in factors.split()),
        dims=product(equation, factors, "input"),
        unread=lambda call: "input" if call["beta"] == 0 else "",
    )


ROWS = [
    *rows("matmul linalg_matmul", "input other", "input | other", dims=_matmul),
    *_products("mm _int_mm", "input mat2", "mk,kn->mn"),
    *_products("bmm", "input mat2", "bmk,bkn->bmn"),
    *_products("mv", "input vec", "mk,k->m"),
    *_products("dot", "input tensor", "k,k->"),
    *_products("vdot", "input other", "k,k->"),
    *_products("outer ger", "input vec2", "m,n->mn"),
    *_plus_product("addmm", "mat1 mat2", "mk,kn->mn"),
    *_plus_product("addmv", "mat vec", "mk,k->m"),
    *_plus_product("addr", "vec1 vec2", "m,n->mn"),
    *_plus_product("addbmm", "batch1 batch2", "bmk,bkn->mn"),
    *_plus_product("baddbmm", "batch1 batch2", "bmk,bkn->bmn"),
    *rows("linear", "input weight bias", "input bias | weight bias", dims=_linear),
    *rows(
        "bilinear",
        "input1 input2 weight bias",
        "input1 bias | input2 bias | weight bias",
        dims=product("...i,...j,oij->...o", "input1 input2 weight", "bias"),
    ),
    *rows(
        "einsum",
        "equation *tensors",
        "each:tensors",
        dims=lambda call: _einsum(call, call["equation"], "tensors"),
    ),
    *rows("linalg_multi_dot chain_matmul", "*tensors", "each:tensors", dims=_chain),
    *rows("tensordot", "input b dims dims_other", "input | b", dims=_tensordot),
    *rows("inner", "input other", "input | other", dims=_inner),
    *rows("kron", "input other", "input | other", dims=_kron),
    *rows("cross linalg_cross", "input other dim", "input | other", dims=_cross),
    *rows("cdist", "input other p", dims=_cdist),
    *rows("trace", "input", "input", dims=unsharded()),
    *rows(
        "_grouped_mm grouped_mm",
        "input mat2 offs bias",
        "input bias | mat2 bias",
        dims=_grouped_mm,
        aliases={"mat_a": "input", "mat_b": "mat2"},
    ),
    *rows("_scaled_mm", "input mat2 scale_a scale_b bias", dims=_scaled_mm),
]
