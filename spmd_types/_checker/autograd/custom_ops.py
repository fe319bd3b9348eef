"""The backward that `torch.library.register_autograd` gives to a custom operator."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, Final

from torch.autograd.function import BackwardCFunction

from ..._core.axis_types import P
from ..._core.tensor_type import UNKNOWN
from ..._ops import BoundCall
from ..._runtime import memory
from ..._runtime.scalar import without_scalars
from ..._runtime.scope import Phase, Scope, current_scope
from ..._torch.arguments import tensors_in
from ..._torch.functorch import is_wrapper, requires_grad
from ..._torch.patching import while_checking
from ..operands import read, stamp_results
from ..ops.check import as_ordinary_op
from ..routes import CUSTOM_OPS, handles, route_for, routes
from ..session import session_of
from ..verdict import doubts
from ..verdict.gaps import Gap, mark
from .function_backward import contract_of, hold_backward

_GENERATED: Final = "GeneratedBackwardFor_"
_SAVED: Final = "_spmd_saved"


def _is_generated(node: Any) -> bool:
    return isinstance(node, BackwardCFunction) and type(node).__name__.startswith(_GENERATED)


@while_checking.wrap(BackwardCFunction, "save_for_backward")
def _note_saved(original: Callable[..., Any], ctx: Any, *tensors: Any) -> None:
    original(ctx, *tensors)
    if _is_generated(ctx) and current_scope().memo is not None:
        vars(ctx)[_SAVED] = [id(tensor) for tensor in tensors]


@handles(CUSTOM_OPS)
def _custom_op(scope: Scope, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    inputs = tensors_in((args, kwargs))
    types = [read(tensor) for tensor in inputs]
    invocation = (routes.get(func) or route_for(func)).invocation
    takes_sum = any(typ and P in typ.axes.values() for typ in types)
    if scope.phase is Phase.BACKWARD and takes_sum and not invocation.op.linear:
        # Most likely a backward kernel, which is linear in the gradient; but it does not say so.
        written = BoundCall(invocation.op, args, kwargs).written() if invocation.op.writes else []
        args, kwargs = without_scalars((args, kwargs))
        result = func(*args, **kwargs)
        stamp_results(result, UNKNOWN)
        for target in written:
            if not memory.is_parameter(target):
                memory.record_write(target, UNKNOWN)
        session_of(scope).unverified(f"`{invocation.name}` has no rule, and takes a pending sum")
        return result
    result = as_ordinary_op(scope, func, args, kwargs)
    outputs = tensors_in(result)
    node: Any = next((x.grad_fn for x in outputs if _is_generated(x.grad_fn)), None)
    if node is None and any(is_wrapper(x) and requires_grad(x) for x in outputs):
        session_of(scope).unverified(f"the backward of `{invocation.name}` runs under a transform")
    if node is None or contract_of(node):
        return result
    known = {id(x): typ for x, typ in zip(inputs, types, strict=True)}
    known |= {id(x): memory.type_of(x) for x in outputs}
    # PyTorch flattens lists of tensors, in a way that we do not follow.
    results = result if isinstance(result, tuple) else (result,)
    if any(isinstance(value, (list, tuple)) and tensors_in(value) for value in (*args, *results)):
        session_of(scope).unverified(f"the backward of `{invocation.name}` takes or returns lists")
        mark(outputs, Gap(doubts.not_followed(f"the backward of `{invocation.name}`")))
        return result
    schema = getattr(func, "default", func)._schema
    given = [*args, *(kwargs.get(argument.name) for argument in schema.arguments[len(args) :])]
    hold_backward(
        node,
        scope,
        [known[id(value)] if requires_grad(value) else None for value in given],
        [known.get(id(value)) for value in results],
        [(address, known.get(address)) for address in vars(node).pop(_SAVED, ())],
        shown_as=_as_written(node._forward_cls, schema.name),
    )
    return result


def _as_written(generated: Any, name: str) -> SimpleNamespace:
    """The user's own functions, for diagnostics to point at."""
    cells = zip(
        generated.backward.__code__.co_freevars, generated.backward.__closure__, strict=True
    )
    info = next((cell.cell_contents for variable, cell in cells if variable == "info"), None)
    return SimpleNamespace(
        __name__=name,
        forward=getattr(info, "_init_fn", _unnamed_arguments),
        backward=getattr(info, "_backward_fn", None) or generated.backward,
        setup_context=None,
    )


def _unnamed_arguments(*args: Any) -> None: ...
