"""Holding a Function's `backward` to the types that its forward was given."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Final, NamedTuple

import torch
from torch import Tensor

from ..._core.axis_types import I, P, R
from ..._core.diagnostics.codes import Code
from ..._core.diagnostics.errors import refusal
from ..._core.diagnostics.locations import Site
from ..._core.mesh_axis import axis_label
from ..._core.tensor_type import UNKNOWN, TensorType
from ..._runtime import memory
from ..._runtime.functions.typecheck_method import forward_signature
from ..._runtime.naming import describe
from ..._runtime.scope import Phase, Scope, current_scope, enter, fail
from ..._runtime.tags import is_dtensor, origin_of, own_type
from ..._torch.private import DisableTorchFunction
from ..mode import live_mode, unchecked
from .backward import BackwardPass, leaves
from .gradients import Misfit, gradient_type, misfits
from .hooks import definition_of, doubt_gradient, handed_back, in_backward_of, typed_gradient
from .shared_gradients import Holders, holders_of, is_shared

_CONTRACT: Final = "_spmd_contract"


class Contract(NamedTuple):
    """What a Function's node knows of its forward. It holds no tensors."""

    scope: Scope
    inputs: Sequence[TensorType | None] | None
    """One for each argument; None if there is nothing to hold the backward to."""
    outputs: Sequence[TensorType | None]
    saved: Sequence[tuple[int, TensorType | None]]
    """The address and type of each tensor given to `save_for_backward`."""
    site: Site | None
    phase: Phase = Phase.BACKWARD
    shown_as: Any = None
    """Has the name, `forward` and `backward` that the user wrote, if the class is generated."""


def contract_of(node: Any) -> Contract | None:
    contract: Contract | None = node.__dict__.get(_CONTRACT)
    return contract


def hold_backward(
    node: Any,
    scope: Scope,
    inputs: Sequence[TensorType | None] | None,
    outputs: Sequence[TensorType | None],
    saved: Sequence[tuple[int, TensorType | None]],
    *,
    phase: Phase = Phase.BACKWARD,
    shown_as: Any = None,
) -> None:
    """Give `node` the `Contract` of the forward that has just run in `scope`."""
    forward = scope.replace(call=None, backward=None)
    contract = Contract(forward, inputs, outputs, saved, Site.here(), phase, shown_as)
    node.__dict__[_CONTRACT] = contract


def check_backward_now(node: Any, outputs: Sequence[Any]) -> None:
    """Run a Function's `backward` outside any pass, on made-up gradients, only to check it."""
    scope = current_scope()
    if scope.session is not None and scope.session.check_backward and contract_of(node):
        grads = [torch.empty_like(x) if isinstance(x, Tensor) else None for x in outputs]
        backward = scope.replace(phase=Phase.BACKWARD, call=None, backward=BackwardPass([]))
        with torch.no_grad(), enter(backward), live_mode():
            node.apply(*grads)


def restore_saved(ctx: Any, tensors: Sequence[Any]) -> None:
    """Saved outputs, and anything that a hook packs, come back as other objects."""
    contract = contract_of(ctx)
    if contract is not None and current_scope().backward is not None:
        for tensor, (address, typ) in zip(tensors, contract.saved, strict=False):
            if typ is not None and (id(tensor) != address or own_type(tensor) is None):
                memory.stamp(tensor, typ)


def run_function_backward(run: Callable[..., Any], ctx: Any, *grads: Any) -> Any:
    """Stands for `BackwardCFunction.apply`."""
    now = current_scope()
    if now.backward is None:
        return run(ctx, *grads)
    contract = contract_of(ctx)
    if contract is None:
        with enter(now.when_paused()), unchecked(now, observed=True):
            return run(ctx, *grads)
    is_replay = contract.phase is Phase.PROGRAM
    local = contract.scope.local or not is_replay
    scope = in_backward_of(contract.scope, now, phase=contract.phase, local=local)
    is_boxed = len(grads) == 1 and isinstance(grads[0], list)
    received: Any = grads[0] if is_boxed else grads
    expected = [gradient_type(scope, typ) for typ in contract.outputs]
    expected += [UNKNOWN] * (len(received) - len(expected))
    with enter(scope):
        with DisableTorchFunction():
            holders = [holders_of(grad) if isinstance(grad, Tensor) else None for grad in received]
        given = list(map(typed_gradient, received, expected))
        if is_boxed:  # The point of boxing is that `backward` alone holds them.
            received[:], given = given, []
        result = run(ctx, *(grads if is_boxed else given))
        with unchecked(scope):
            for arguments in zip(given, expected, holders, strict=False):
                _check_unshared(scope, ctx, contract, *arguments)
            _check_returned(scope, ctx, contract, result)
    return handed_back(result, given, received)


def _check_returned(scope: Scope, ctx: Any, contract: Contract, result: Any) -> None:
    assert scope.session is not None
    if contract.inputs is None:
        for node, _ in ctx.next_functions:
            if (leaf := leaves.get(id(getattr(node, "variable", None)))) is not None:
                leaf.share = UNKNOWN  # It may have been reduced.
        return
    cls = contract.shown_as or ctx._forward_cls
    returned = result if isinstance(result, (tuple, list)) else (result,)
    for at, (typ, grad) in enumerate(zip(contract.inputs, returned, strict=False)):
        if typ is None or not isinstance(grad, Tensor) or is_dtensor(grad):
            continue
        wrong = misfits(scope, gradient_type(scope, typ), grad)
        if wrong is None:
            reason = f"`{cls.__name__}.backward` returns a gradient of unknown type"
            scope.session.unverified(reason, definition_of(cls.backward))
            doubt_gradient(scope, f"{cls.__name__}.backward", cls.backward, _receiver(ctx, at))
        elif wrong:
            _refuse_gradient(scope, cls, contract, at, grad, wrong[0])


def _receiver(ctx: Any, at: int) -> Any:
    """The node that gets the gradient of argument `at`, or None if that cannot be told."""
    nodes = [node for node, _ in ctx.next_functions if node is not None]
    places = [place for place, is_needed in enumerate(ctx.needs_input_grad) if is_needed]
    return nodes[places.index(at)] if at in places and len(nodes) == len(places) else None


def _refuse_gradient(
    scope: Scope, cls: Any, contract: Contract, at: int, grad: Tensor, misfit: Misfit
) -> None:
    parameters, axis = forward_signature(cls).positional, axis_label(misfit.axis)
    name = f"`{parameters[at]}`" if at < len(parameters) else f"argument {at + 1}"
    site = definition_of(cls.backward)
    if misfit.expected is P:
        advice = f"drop the reduction over `{axis}`, or declare that the Function takes {name} as I"
    elif misfit.expected in (R, I):
        advice = f"all-reduce it over `{axis}` before returning it, or declare that {name} is R"
    else:
        advice = f"reduce it over `{axis}`: the backward of a gather to R is a reduce-scatter"
    assert contract.inputs is not None
    error = refusal(
        Code.BAD_BACKWARD,
        f"`{cls.__name__}.backward` returns a gradient for {name} that is {misfit.found!r} on "
        f"`{axis}`, where it must be {misfit.expected!r}",
        notes=[
            f"{name} was {contract.inputs[at]!r} when it was applied"
            + (f" at {contract.site.location()}" if contract.site else ""),
            f"the gradient is {describe(grad)}   {origin_of(grad) or ''}".rstrip(),
            misfit.why,
        ],
        help=advice,
        axis=misfit.axis,
        location=site and site.location(),
    )
    fail(scope, error)


def _check_unshared(
    scope: Scope, ctx: Any, contract: Contract, grad: Any, was: TensorType, holders: Holders | None
) -> None:
    now = memory.type_of(grad)
    if now is None or now is was:
        return
    changed = [a for a, kind in was.axes.items() if kind is P and now.known(a) in (R, I)]
    changed += [a for a, kind in was.axes.items() if kind is not P and now.known(a) is P]
    if changed and scope.backward is not None and is_shared(holders, ctx, scope.backward):
        cls, axis = ctx._forward_cls, changed[0]
        origin = origin_of(grad)
        site = (origin and origin.site) or definition_of(cls.backward)
        error = refusal(
            Code.SHARED_GRADIENT,
            f"`{cls.__name__}.backward` changes its incoming gradient from {was.axes[axis]!r} to "
            f"{now.axes[axis]!r} on `{axis_label(axis)}` in place, while another branch of the "
            "graph holds the same tensor",
            notes=[
                "a sum sends one gradient tensor to both of its terms, so the other term would "
                "receive the changed values",
                *([f"it was applied at {contract.site.location()}"] if contract.site else []),
            ],
            help="clone the gradient before reducing it",
            axis=axis,
            location=site and site.location(),
        )
        fail(scope, error)
