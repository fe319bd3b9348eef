"""A number that differs between ranks must not decide how replicated parameters are updated."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Final

import torch
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ..._core.axis_types import I, P, R
from ..._core.diagnostics.codes import Code
from ..._core.diagnostics.errors import Conflict, verbatim
from ..._core.diagnostics.verdict import Doubt
from ..._core.mesh_axis import MeshAxis
from ..._core.tensor_type import UNKNOWN
from ..._runtime import memory
from ..._runtime.control import is_checking
from ..._runtime.scope import Scope, current_scope
from ..._runtime.tags import is_dtensor
from ..._torch.arguments import tensors_in
from ..._torch.frames import called_from
from ..._torch.patching import while_checking
from ..autograd.gradients import current_gradient
from ..errors import refuse
from ..mode import unchecked
from ..operands import read, relied_on
from ..ops.check import as_ordinary_op
from ..routes import handles
from ..session import session_of
from ..verdict import doubts
from .reads import SCALER, unequal_axes

_DIVISIONS: Final = (Tensor.div_, Tensor.__itruediv__, Tensor.true_divide_, torch._foreach_div_)
_PRODUCTS: Final = (Tensor.mul_, Tensor.__imul__, torch._foreach_mul_)
_DRIFT: Final = (
    "the ranks of `{axis}` would apply different updates, and their copies would drift apart"
)


def _replica_among(
    scope: Scope, tensors: Iterable[Tensor], axes: Sequence[MeshAxis]
) -> tuple[Tensor, MeshAxis] | None:
    for tensor in tensors if axes else ():
        typ = UNKNOWN if is_dtensor(tensor) else relied_on(scope, read(tensor))
        for axis in axes:
            if typ.known(axis) in (R, I) and not typ.is_zero:
                return tensor, axis
    return None


def _is_pending(parameter: Tensor) -> bool:
    return P in (current_gradient(parameter) or UNKNOWN).axes.values()


def _parameters_of(optimizer: torch.optim.Optimizer) -> Iterable[Tensor]:
    return (each for group in optimizer.param_groups for each in group["params"])


@handles(*_DIVISIONS, *_PRODUCTS)
def _scale(scope: Scope, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    number: Any = args[1] if len(args) > 1 else None
    is_scaled = type(number) in (int, float) and number and not kwargs
    if is_scaled and (gradients := list(filter(memory.holds_gradient, tensors_in(args[0])))):
        session = session_of(scope)
        session.traffic.divisors.add(round(number if func in _DIVISIONS else 1 / number, 6))
        source = session.reads.behind_number(number)
        if source and (found := _replica_among(scope, gradients, source.axes)):
            conflict = Conflict(
                Code.PARAMETER_OVERWRITTEN,
                "`{op}` scales {0}, which is the same on every rank of `{axis}`, by a number that "
                "differs there",
                found[1],
                [0],
                why=f"it comes from the tensor that is read at {verbatim(source)}",
                help="reduce that tensor over `{axis}` before reading it",
            )
            refuse(scope, conflict, func.__name__, [found[0]])
    return as_ordinary_op(scope, func, args, kwargs)


@while_checking.wrap(ReduceLROnPlateau, "step")
def _set_rate(
    original: Callable[..., Any], scheduler: Any, metrics: Any, *args: Any, **kwargs: Any
) -> Any:
    scope = current_scope()
    if is_checking(scope):
        with unchecked(scope):
            if isinstance(metrics, Tensor):
                axes = unequal_axes([read(metrics)])
            else:
                source = session_of(scope).reads.behind_number(metrics)
                axes = source.axes if source else ()
            if found := _replica_among(scope, _parameters_of(scheduler.optimizer), axes):
                conflict = Conflict(
                    Code.PARAMETER_OVERWRITTEN,
                    "`{op}` sets the learning rate of {0} by a metric that differs across `{axis}`",
                    found[1],
                    [0],
                    why=_DRIFT,
                    help="average the metric over `{axis}` first",
                )
                refuse(scope, conflict, type(scheduler).__name__, [found[0]])
    return original(scheduler, metrics, *args, **kwargs)


def check_step(scope: Scope, optimizer: torch.optim.Optimizer) -> Doubt | None:
    """Returns why some ranks that hold the same parameters may not make this step, if so."""
    session = session_of(scope)
    session.traffic.divisors.clear()
    axes, session.reads.of_scaler = session.reads.of_scaler, ()
    # A gradient that is still not summed has an error of its own.
    summed = (each for each in _parameters_of(optimizer) if not _is_pending(each))
    if axes and called_from(SCALER) and (found := _replica_among(scope, summed, axes)):
        conflict = Conflict(
            Code.PARAMETER_OVERWRITTEN,
            "GradScaler updates {0} if it finds no overflow, which each rank of `{axis}` judges "
            "by itself",
            found[1],
            [0],
            why="one rank could skip a step that the others make",
            help="sum replicated gradients before unscale_; for sharded ones, use "
            "ShardedGradScaler with a process_group that spans `{axis}`",
        )
        refuse(scope, conflict, "GradScaler.step", [found[0]])
    source = session.reads.behind_call()
    if source and _replica_among(scope, _parameters_of(optimizer), source.axes):
        session.unverified(
            f"a step depends on a value that differs between ranks, read at {source}"
        )
        return doubts.branch_on(str(source))
    return None
