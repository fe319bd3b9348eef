"""Ops that take functions. A rule traces the body; then the op runs as with checking off."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Final, TypeAlias

from torch import Tensor
from torch.utils import _pytree as pytree

from ..._core.diagnostics.errors import SpmdTypeError
from ..._core.tensor_type import UNKNOWN
from .. import sdk
from ..sdk import Scope
from .trace_body import is_tracing_body, tracing_body

Rule: TypeAlias = Callable[..., Any]
"""Takes the `BodyEffects` and the op's arguments. Returns fake results with their types."""

op_rules: Final[dict[str, Rule]] = {}


def rule_for_op(name: str) -> Callable[[Rule], Rule]:
    return lambda rule: op_rules.setdefault(name, rule)


def run_outside_checking(scope: Scope, run: Callable[[], Any]) -> Any:
    """Run as if there were no `typecheck` block, so that Dynamo finds nothing of ours to trace."""
    with sdk.enter(Scope(scope.mesh)), sdk.mode_removed():
        return run()


@sdk.api_boundary
def run_checked(scope: Scope, name: str, args: Sequence[Any], run: Callable[[], Any]) -> Any:
    """Check the op `name` with these arguments, and type what `run` returns."""
    expected = None
    if any(map(sdk.is_dtensor, pytree.tree_leaves(args))):
        return run_outside_checking(scope, run)
    try:
        with sdk.mode_removed(), tracing_body(scope) as effects:
            expected = op_rules[name](effects, *args)
    except Exception as error:
        if isinstance(error, SpmdTypeError) or is_tracing_body(scope):
            raise
        failure = type(error).__name__  # If the body is at fault, PyTorch is about to say so.
    else:
        if is_tracing_body(scope):
            return expected
        failure = ""
    result = run_outside_checking(scope, run)
    outputs, structure = pytree.tree_flatten(result)
    types = [sdk.own_type(x) for x in pytree.tree_leaves(expected) if isinstance(x, Tensor)]
    places = [at for at, output in enumerate(outputs) if isinstance(output, Tensor)]
    if failure or len(types) != len(places):
        why = f": {failure} on fake tensors" if failure else ""
        sdk.unverified(f"the body of `{name}` could not be followed{why}")
        sdk.not_followed(outputs, f"the body of `{name}`")
        types = [UNKNOWN] * len(places)
    else:
        _forget_written(name, list(effects.written.values()))
    typed = sdk.typed_outputs(scope, name, [outputs[at] for at in places], types)
    for at, output in zip(places, typed, strict=True):
        outputs[at] = output
    return pytree.tree_unflatten(outputs, structure)


def _forget_written(name: str, written: Sequence[Tensor]) -> None:
    """Tracing made every write, and the real run may have made only some."""
    with sdk.mode_removed():
        for target in written:
            if sdk.forget_write(target):
                sdk.unverified(f"the body of `{name}` writes to its inputs")
