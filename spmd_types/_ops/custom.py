"""`register_op_rule`: a rule for an operator defined with `torch.library`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable

from .._core.diagnostics.errors import Conflict
from .._core.rules.equations import Equation, LinearIn, dim_map, linear_groups, parse_equation
from .._core.rules.sharding import DimMap
from . import registry
from .labels import relate
from .op import BoundCall
from .schemas import from_schemas, overloads


def register_op_rule(op: Callable[..., object], equation: str, *, linear_in: LinearIn = ()) -> None:
    """Declare that a custom operator computes locally, with dims that follow `equation`.

    `op` is the result of `torch.library.custom_op`, or is found under `torch.ops`. The equation
    has a term for each tensor parameter and each tensor result in the operator's schema, in
    order. `linear_in` is as in `typed_kernel`.
    """
    candidates = overloads(getattr(op, "_opoverload", op))
    if not candidates:
        raise TypeError(
            "register_op_rule: `op` must come from torch.library.custom_op or torch.ops, "
            f"got {op!r}; for an autograd Function, use typed_kernel"
        )
    schema = candidates[0]._schema
    if schema.name.startswith("aten::"):
        raise ValueError(f"register_op_rule: {schema.name} is not a custom operator")
    if len(candidates) > 1:
        raise ValueError(
            f"register_op_rule: {schema.name} has several overloads; pass one of them, "
            f"such as torch.ops.{candidates[0]}"
        )
    parsed = parse_equation(equation)
    row = from_schemas(schema.name.replace("::", "."), candidates)
    params = [row.aliases[a.name] for a in schema.arguments if "Tensor" in str(a.type)]
    results = sum("Tensor" in str(result.type) for result in schema.returns)
    outputs = len(parsed.outputs) if results or any(parsed.outputs) else 0
    counts = {"input": (len(parsed.inputs), len(params)), "output": (outputs, results)}
    for kind, (terms, wanted) in counts.items():
        if terms != wanted:
            raise TypeError(
                f"register_op_rule: {equation!r} has {terms} {kind} terms, "
                f"but `{schema}` has {wanted} tensor {kind}s"
            )
    groups = linear_groups(linear_in, len(params), may_overlap=True)
    # An operand that takes no part in a sum may be a bias, unless it is declared to be a factor.
    addends = " ".join(name for at, name in enumerate(params) if {at} not in groups)
    registry.custom_rows[candidates[0]] = dataclasses.replace(
        row,
        linear=" | ".join(" ".join(params[at] for at in group) for group in groups),
        dims=functools.partial(_follow, parsed, params, addends),
    )
    for callback in registry.on_change:
        callback()


def _follow(equation: Equation, params: list[str], addends: str, call: BoundCall) -> DimMap | None:
    given = {at: found[0] for at, name in enumerate(params) if (found := call.tensors([name]))}
    present = equation._replace(inputs=tuple(equation.inputs[at] for at in given))
    ndims = tuple(tensor.ndim for tensor in given.values())
    try:
        maps = [dim_map(present, ndims, at) for at in range(len(equation.outputs))]
    except Conflict as conflict:
        operands = [operand.param for operand in call.operands]
        positions = [operands.index(params[at]) for at in given]
        conflict.culprits = tuple(positions[at] for at in conflict.culprits)
        raise
    inputs = {params[at]: labels or () for at, labels in zip(given, maps[0].inputs, strict=True)}
    # A tensor that the operator writes to keeps its own term.
    written = {id(t): inputs[name] for name in inputs for t in call.tensors([name])}
    results = iter(dims.outputs[0] for dims in maps)
    outputs = [written[id(t)] if id(t) in written else next(results, ()) for t in call.outputs]
    summed = frozenset().union(*(dims.summed for dims in maps))
    return relate(call, inputs, *outputs, summed=summed, addends=addends)
