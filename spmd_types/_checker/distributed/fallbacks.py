"""Where the checker forgives a raw collective, in the manner of `ops/fallbacks.py`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Final, NamedTuple, TypeAlias

from torch import Tensor

from ..._core.axis_types import V
from ..._core.diagnostics.codes import Code
from ..._core.diagnostics.errors import Conflict
from ..._core.rules.raw import RawCall
from ..._core.tensor_type import UNKNOWN, TensorType
from ..._runtime.scope import Phase, Scope
from ..._torch.frames import Caller, called_from
from ..own_losses import is_own_loss


class CollectiveAttempt(NamedTuple):
    scope: Scope
    strict: bool
    type: TensorType
    call: RawCall
    sources: Sequence[Tensor]


_Fallback: TypeAlias = Callable[
    [CollectiveAttempt, Conflict, Caller], CollectiveAttempt | TensorType | None
]


def on_pytorchs_tensor(
    attempt: CollectiveAttempt, conflict: Conflict, caller: Caller
) -> CollectiveAttempt | None:
    """What PyTorch sends for itself, such as a pickled object, has no declared type."""
    if conflict.code is Code.MISSING_TYPE and caller.is_pytorchs_collective:
        return attempt._replace(strict=False)
    return None


def in_pytorchs_hook(
    attempt: CollectiveAttempt, conflict: Conflict, caller: Caller
) -> TensorType | None:
    """PyTorch's own hooks fill their buckets where we cannot see."""
    is_hook = attempt.scope.phase is Phase.BACKWARD and caller.is_pytorchs_collective
    return UNKNOWN if is_hook else None


def in_pytorchs_average(
    attempt: CollectiveAttempt, conflict: Conflict, caller: Caller
) -> TensorType | None:
    """It has divided the weights already, so their sum is right even if they are equal."""
    is_second_sum = conflict.code is Code.SUMMED_TWICE and caller.is_pytorchs_collective
    is_average = is_second_sum and called_from("torch.distributed.algorithms.model_averaging")
    return attempt.type if is_average else None


def of_own_loss(
    attempt: CollectiveAttempt, conflict: Conflict, caller: Caller
) -> CollectiveAttempt | None:
    """The ranks' own losses may be gathered, or the largest of them logged."""
    if conflict.code is not Code.WRONG_SOURCE or attempt.call.takes_gradient:
        return None
    if not all(is_own_loss(x) for x in attempt.sources) or conflict.axis is None:
        return None
    return attempt._replace(type=attempt.type.with_axes({conflict.axis: V}))


def on_overlapping_group(
    attempt: CollectiveAttempt, conflict: Conflict, caller: Caller
) -> TensorType | None:
    """In permissive mode, a group that cuts across the typed axes is a gap, and no error."""
    scope, group = attempt.scope, attempt.call.axis
    if conflict.code is not Code.MESH_MISMATCH or scope.strict or scope.session is None:
        return None
    scope.session.unverified("a collective runs on a group that overlaps the axes of its input")
    return attempt.type.without_axes(a for a in attempt.type.axes if not a.isorthogonal(group))


FALLBACKS: Final[tuple[_Fallback, ...]] = (
    on_pytorchs_tensor,
    in_pytorchs_hook,
    in_pytorchs_average,
    of_own_loss,
    on_overlapping_group,
)
