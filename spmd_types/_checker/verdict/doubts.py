"""Why a parameter is unknown, and what would settle it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Final

from ..._core.diagnostics.verdict import TURN_GRAPHS_OFF, Doubt, WantOfTypes
from ..._core.mesh_axis import Host

_VERIFY: Final = "`spmd-types verify --nproc N SCRIPT` measures gradients, and needs no types"


def _or_verify(remedy: str) -> str:
    return f"{remedy};\n{_VERIFY}"


def _on(axes: Sequence[str]) -> str:
    return f"on {' and '.join(f'`{axis}`' for axis in axes)}" if axes else "across the job's ranks"


def _declaration(axes: Sequence[str]) -> str:
    keys = [f'"{axis}"' if axis in Host.mesh_names() else "group" for axis in axes] or ["group"]
    return "{" + ", ".join(f"{key}: ..." for key in keys) + "}"


def untyped_parameter(axes: Sequence[str], is_left_out: bool) -> Doubt:
    """`is_left_out` says that DDP or FSDP reduces the gradients of other parameters."""
    declare = f"declare it R (a copy) or V (a shard) with assert_type(p, {_declaration(axes)})"
    if is_left_out:
        reason = f"DDP or FSDP does not reduce its gradient, and it has no type {_on(axes)}"
        return Doubt(reason, _or_verify(f"make it part of the wrapped model, or {declare}"))
    return Doubt(f"nothing says whether it is a copy or a shard {_on(axes)}", _or_verify(declare))


def untyped_value(axes: Sequence[str]) -> Doubt:
    return WantOfTypes(
        f"a value on the way to the loss has no type {_on(axes)}, or only a guessed one",
        _or_verify(f"declare the inputs and weights with assert_type(x, {_declaration(axes)})"),
    )


def untyped_gradient(axes: Sequence[str]) -> Doubt:
    return WantOfTypes(
        f"what it is updated with has no type {_on(axes)}, or only a guessed one",
        _or_verify("compute its update with checking on, from tensors that have types"),
    )


def unverified_collective(name: str) -> Doubt:
    return WantOfTypes(
        f"its gradient passes `{name}`, whose input has no certain type",
        _or_verify("declare that input with assert_type"),
    )


def undeclared_function(name: str) -> Doubt:
    return Doubt(
        f"its gradient passes the autograd Function `{name}`, which has no declared type",
        _or_verify(f"declare `{name}` with @register_local_autograd_function or @typed_collective"),
    )


def unknown_backward(name: str) -> Doubt:
    return WantOfTypes(
        f"`{name}` returns a gradient of unknown type",
        _or_verify(f"declare that gradient with assert_type in `{name}`"),
    )


def not_followed(what: str) -> Doubt:
    return Doubt(f"its gradient passes {what}, which types cannot follow", _VERIFY)


def branch_on(place: str) -> Doubt:
    return Doubt(
        f"whether it is updated depends on a value that differs between ranks, read at {place}",
        _or_verify("all-reduce that value first, so that every rank decides alike"),
    )


def cut(name: str) -> Doubt:
    return Doubt(
        f"`{name}` takes a value computed from it, and sends no gradient back",
        "use a differentiable collective, or pass x.detach() if no gradient is wanted",
    )


_CHECK_IT: Final = _or_verify("run it inside typecheck(), and outside no_typecheck()")

UNSEEN_FORWARD: Final = WantOfTypes("part of its forward ran while checking was off", _CHECK_IT)
UNSEEN_BACKWARD: Final = WantOfTypes("its backward ran while checking was off", _CHECK_IT)
UNSEEN_UPDATE: Final = Doubt("its update ran while checking was off", _CHECK_IT)
UNSEEN_GRAPH: Final = Doubt(
    "a CUDA graph is replayed that was captured while checking was off",
    "capture it inside typecheck(), or turn CUDA graphs off",
)
GRAPHED_CALLABLE: Final = Doubt("types do not follow `make_graphed_callables`", TURN_GRAPHS_OFF)
GRAPH_GIVEN_OTHER_TYPES: Final = Doubt(
    "a CUDA graph is replayed on tensors whose types are not those that it was captured with",
    "capture it on tensors like those of a real step, or turn CUDA graphs off",
)
UNTYPED_SEED: Final = WantOfTypes(
    "backward starts from a gradient that has no type",
    _or_verify("declare that gradient with assert_type"),
)
REDUCED_LOSS: Final = Doubt(
    "the loss is reduced in place before backward, where autograd does not see it",
    _or_verify("to log it, reduce loss.detach().clone()"),
)
OPAQUE_UPDATE: Final = Doubt("its optimizer updates it in a way that cannot be seen", _VERIFY)
UNGATHERED: Final = Doubt(
    "its owner had updated it, but not yet shared that, when the run stopped",
    "for `check`, raise --steps",
)
BACKWARD_OFF: Final = Doubt("backward is not checked", "leave out backward=False")
ONE_RANK: Final = Doubt(
    "it was trained on one rank, with no process group to check", "run it on two ranks or more"
)
NO_GRADIENT: Final = Doubt(
    "it had no gradient at any step",
    "give it inputs that use the parameter, or freeze that with requires_grad_(False)",
)
NO_CHECKED_STEP: Final = Doubt(
    "its optimizer made no update in the steps that were checked",
    "check more of them, with steps= or --check-steps",
)
NO_STEP: Final = Doubt(
    "its optimizer never made a step",
    "let the script reach that step; for `check`, raise --steps",
)
