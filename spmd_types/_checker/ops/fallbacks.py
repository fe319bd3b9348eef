"""Where the checker forgives an op that the rules refuse.

Each fallback is asked in turn while there is a conflict. It gives another attempt, or the plan
itself, or None if it does not apply. A scope that one has relaxed stays so for the next.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Final, NamedTuple, TypeAlias

import torch
from torch import Tensor

from ..._core.axis_types import P
from ..._core.diagnostics.codes import Code
from ..._core.diagnostics.errors import Conflict
from ..._core.tensor_type import UNKNOWN, TensorType
from ..._ops import Op
from ..._ops.indexing import by_position
from ..._runtime import memory
from ..._runtime.scope import Phase, Scope
from ..._runtime.tags import own_type
from ..._torch.frames import Caller
from ..._torch.functorch import requires_grad
from ..operands import ZERO
from ..own_losses import MISUSES_OF_P, as_own, is_own_loss
from ..traffic import finer_mesh
from .plan import Plan
from .positions import is_positions
from .zero_terms import is_zero_term

_TESTS_OF_FINITENESS: Final = ("isfinite", "isnan", "isinf", "isposinf", "isneginf")
_EXCUSED_IN_BOOKKEEPING: Final = (
    Code.MISSING_TYPE,
    Code.MESH_MISMATCH,
    Code.OVERLAPPING_AXES,
    Code.MISSING_SPEC,
    Code.NO_SHARDING_RULE,
)


class Attempt(NamedTuple):
    """What the rules were asked, or are to be asked next."""

    scope: Scope
    op: Op
    values: Sequence[Any]
    """The tensors and `Scalar`s among the arguments."""
    types: tuple[TensorType | None, ...]
    outputs: Sequence[Tensor] = ()
    receiver: Any = None
    """The first argument, if the call is a write that has not run yet."""
    leaves_open: bool = False
    """Whether the results may go without a spec from here on."""


Fallback: TypeAlias = Callable[[Attempt, Conflict, Caller], Attempt | Plan | None]


def on_flat_bucket(attempt: Attempt, conflict: Conflict, caller: Caller) -> Attempt | None:
    """A flat buffer of shards is no piece of a full-size tensor, so the local rules apply."""
    if conflict.code is Code.MISSING_SPEC:
        applies = any(map(memory.holds_gradient, attempt.values))
    else:
        applies = conflict.code is Code.NEEDS_WHOLE_DIM and _is_flat_view(attempt)
    if applies:
        return attempt._replace(scope=attempt.scope.replace(local=True), leaves_open=True)
    return None


def _is_flat_view(attempt: Attempt) -> bool:
    outputs = attempt.outputs
    if not attempt.op.view or any(x.ndim != 1 or x.requires_grad for x in outputs):
        return False
    base = attempt.values[0]
    if base.ndim == 1:  # Its sharding may be that of what was packed into it.
        return not (own_type(base) or UNKNOWN).sharded
    is_state = memory.holds_gradient(base) or bool(memory.parameter_types(base))
    return is_state and all(output.numel() == base.numel() for output in outputs)


def without_zero_terms(attempt: Attempt, conflict: Conflict, caller: Caller) -> Attempt | None:
    """A term such as `0 * unused.sum()` only keeps a parameter in the graph."""
    if not attempt.op.adds:
        return None
    pairs = zip(attempt.values, attempt.types, strict=True)
    types = tuple(ZERO if is_zero_term(value) else typ for value, typ in pairs)
    return None if types == attempt.types else attempt._replace(types=types)


def indexed_by_position(attempt: Attempt, conflict: Conflict, caller: Caller) -> Attempt | None:
    """`x[arange(len(x)), y]` takes from each row of a piece what it would from the whole."""
    is_indexing = attempt.op.name in ("getitem", "index", "setitem", "index_put")
    if not (is_indexing and conflict.code is Code.NEEDS_WHOLE_DIM):
        return None
    types = tuple(
        typ.replace(literal=typ.axes) if typ and is_positions(value) else typ
        for value, typ in zip(attempt.values, attempt.types, strict=True)
    )
    rule = functools.partial(by_position, is_positions=is_positions)
    return attempt._replace(op=dataclasses.replace(attempt.op, dims=rule), types=types)


def as_own_loss(attempt: Attempt, conflict: Conflict, caller: Caller) -> Attempt | None:
    """A loss that is P is also this rank's own loss, which it may log or test."""
    if conflict.code not in MISUSES_OF_P or attempt.scope.follows:
        return None
    is_differentiated = torch.is_grad_enabled() and any(map(requires_grad, attempt.outputs))
    if is_differentiated and conflict.code is not Code.PARTIAL_NONLINEAR:
        return None  # Terms are added to make another loss.
    is_test = attempt.op.name in _TESTS_OF_FINITENESS
    types = tuple(
        as_own(typ, is_differentiated)
        if typ and is_own_loss(x, is_differentiated, is_test)
        else typ
        for x, typ in zip(attempt.values, attempt.types, strict=True)
    )
    return None if types == attempt.types else attempt._replace(types=types)


def on_finer_mesh(attempt: Attempt, conflict: Conflict, caller: Caller) -> Attempt | None:
    """Between a reduction inside nodes and one across them, a type has two axes for one."""
    scope = attempt.scope
    mesh = finer_mesh(scope, attempt.types) if conflict.code is Code.MESH_MISMATCH else None
    return None if mesh is None else attempt._replace(scope=scope.replace(mesh=mesh))


def in_constructor(attempt: Attempt, conflict: Conflict, caller: Caller) -> Attempt | None:
    """A module that is being built, or a distribution, uses values that nobody could declare."""
    if conflict.code is Code.MISSING_TYPE and caller.makes_own_values:
        return attempt._replace(scope=attempt.scope.replace(strict=False))
    return None


def in_initialiser(attempt: Attempt, conflict: Conflict, caller: Caller) -> Attempt | None:
    """In `torch.nn.init` each rank draws its own piece, whatever the op needs whole."""
    if conflict.code is Code.NEEDS_WHOLE_DIM and caller.is_initialiser:
        return attempt._replace(scope=attempt.scope.replace(strict=False, local=True, mesh=None))
    return None


def in_torch_bookkeeping(attempt: Attempt, conflict: Conflict, caller: Caller) -> Attempt | None:
    """Optimizers, clipping and loading use tensors that users cannot annotate."""
    if conflict.code in _EXCUSED_IN_BOOKKEEPING and caller.is_bookkeeping:
        mesh = attempt.scope.mesh if conflict.code is Code.MISSING_TYPE else None
        return attempt._replace(scope=attempt.scope.replace(strict=False, local=True, mesh=mesh))
    return None


def across_meshes(attempt: Attempt, conflict: Conflict, caller: Caller) -> Plan | None:
    """Bookkeeping that still does not fit takes in parameters of several meshes at once."""
    if conflict.code in _EXCUSED_IN_BOOKKEEPING and caller.is_bookkeeping:
        return Plan((UNKNOWN,), gap="operands are typed on different meshes")
    return None


def as_mixed_gradient(attempt: Attempt, conflict: Conflict, caller: Caller) -> Plan | None:
    """A backward that adds a share to a reduced buffer does what autograd does to `.grad`."""
    pairs = zip(attempt.values, attempt.types, strict=True)
    old = next((typ for value, typ in pairs if value is attempt.receiver), None)
    if (
        old is not None
        and attempt.op.adds
        and attempt.scope.phase is Phase.BACKWARD
        and conflict.code is Code.PARTIAL_AFFINE
        and conflict.culprits[1] == 0
        and conflict.axis is not None
        and not memory.is_parameter(attempt.receiver)
    ):
        return Plan((old.with_axes({conflict.axis: P}).replace(mixed={*old.mixed, conflict.axis}),))
    return None


FALLBACKS: Final[tuple[Fallback, ...]] = (
    on_flat_bucket,
    without_zero_terms,
    indexed_by_position,
    as_own_loss,
    on_finer_mesh,
    in_constructor,
    in_initialiser,
    in_torch_bookkeeping,
    across_meshes,
    as_mixed_gradient,
)
