"""Ops that take functions. A rule rehearses one; then it runs as it does with checking off."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Final, TypeAlias

from torch import Tensor
from torch.utils import _pytree as pytree

from ..._checker.memory.write_rules import commit
from ..._checker.mode import MODE
from ..._checker.operands import fresh_alias, is_verified
from ..._checker.ops.plan import Plan
from ..._checker.session import session_of
from ..._core.axis_types import V
from ..._core.diagnostics.errors import SpmdTypeError
from ..._core.tensor_type import UNKNOWN, TensorType
from ..._runtime import memory
from ..._runtime.scope import Scope, enter
from ..._runtime.tags import Origin, is_dtensor, own_type
from ..._runtime.tracebacks import api_boundary
from ..._torch.private import count_function_modes, pop_function_mode, push_function_mode
from .trace_body import is_rehearsing, rehearsing

Rule: TypeAlias = Callable[..., Any]
"""Takes the rehearsal's `Effects` and the op's arguments. Returns fake results with their types."""

rules: Final[dict[str, Rule]] = {}


def rule_for_op(name: str) -> Callable[[Rule], Rule]:
    return lambda rule: rules.setdefault(name, rule)


@contextlib.contextmanager
def _mode_removed() -> Iterator[None]:
    def restack(modes: Sequence[Any]) -> list[Any]:
        before = [pop_function_mode() for _ in range(count_function_modes())]
        for mode in modes:
            push_function_mode(mode)
        return before[::-1]

    modes = restack(())
    restack([mode for mode in modes if mode is not MODE])
    try:
        yield
    finally:
        restack(modes)


def run_unchecked(scope: Scope, run: Callable[[], Any]) -> Any:
    """Run as if there were no `typecheck` block, so that Dynamo finds nothing of ours to trace."""
    with enter(Scope(scope.mesh)), _mode_removed():
        return run()


@api_boundary
def run_checked(scope: Scope, name: str, args: Sequence[Any], run: Callable[[], Any]) -> Any:
    """Check the op `name` with these arguments, and type what `run` returns."""
    session, expected = session_of(scope), None
    if any(map(is_dtensor, pytree.tree_leaves(args))):
        return run_unchecked(scope, run)
    try:
        with _mode_removed(), rehearsing(scope) as effects:
            expected = rules[name](effects, *args)
    except Exception as error:
        if isinstance(error, SpmdTypeError) or is_rehearsing(scope):
            raise
        failure = type(error).__name__  # If the body is at fault, PyTorch is about to say so.
    else:
        if is_rehearsing(scope):
            return expected
        failure = ""
    result = run_unchecked(scope, run)
    outputs, structure = pytree.tree_flatten(result)
    types = [own_type(x) for x in pytree.tree_leaves(expected) if isinstance(x, Tensor)]
    places = [at for at, output in enumerate(outputs) if isinstance(output, Tensor)]
    if failure or len(types) != len(places):
        why = f": {failure} on fake tensors" if failure else ""
        session.unverified(f"the body of `{name}` could not be followed{why}")
        types = [UNKNOWN] * len(places)
    else:
        _forget_written(scope, name, list(effects.written.values()))
    with _mode_removed():
        for at, typ in zip(places, types, strict=True):
            outputs[at] = _typed(outputs[at], typ, name)
    first = next(iter(types), None) or UNKNOWN
    session.count(scope, Plan((first,), verified=is_verified(scope, first)))
    return pytree.tree_unflatten(outputs, structure)


def _typed(output: Tensor, typ: TensorType | None, name: str) -> Tensor:
    if typ is None or typ is own_type(output):
        return output
    origin = Origin(f"returned by `{name}`")
    if own_type(output) is not None:  # An input, handed back.
        return fresh_alias(output, typ, origin)
    memory.stamp(output, typ, origin)
    if typ.is_zero:
        memory.note_version(output)
    return output


def _forget_written(scope: Scope, name: str, written: Sequence[Tensor]) -> None:
    """The rehearsal made every write, and the real run may have made only some."""
    with _mode_removed():
        for target in written:
            typ = memory.type_of(target)
            if typ is not None and not memory.is_parameter(target):
                commit(target, typ.without_axes(a for a in typ.axes if typ.known(a) is not V))
                session_of(scope).unverified(f"the body of `{name}` writes to its inputs")
