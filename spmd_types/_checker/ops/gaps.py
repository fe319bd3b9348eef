"""What an op that missed the memo leaves for the verdict."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from ..._core.axis_types import P, R
from ..._core.tensor_type import EMPTY, Content, TensorType
from ..._runtime import memory
from ..._runtime.tags import own_type
from ..._torch.private import DisableTorchFunction
from ..operands import is_verified
from ..verdict import doubts
from ..verdict.gaps import Gap, mark
from ..verdict.updates import Axes, certain_axes
from .call import OpCall
from .plan import Plan


def mark_gaps(
    call: OpCall, plan: Plan, outputs: Sequence[Tensor], targets: Sequence[Tensor]
) -> None:
    typ, scope = plan.results[0], call.scope
    guessed = frozenset() if scope.strict else _sums_scaled_by_guesses(typ, call.types)
    if plan.verified and not guessed:
        return
    # A write through a view is recorded in the history of its base.
    results = [*outputs, *targets, *(target._base for target in targets)]
    if plan.conflict:
        mark(results, Gap(code=plan.conflict.code.id))
        return
    tensors = [value for value in call.values if isinstance(value, Tensor)]
    with DisableTorchFunction():
        given = [own_type(each) for each in tensors if memory.is_leaf(each)]
    is_cause = not all(each and is_verified(scope, each) for each in given)
    known = certain_axes(typ, relying=scope.strict) | _copies_or_varying(typ)
    mark(results, Gap(known=known - guessed), is_cause=is_cause)
    if plan.gap:
        mark([each for each in tensors if own_type(each) is None], Gap(doubts.UNSEEN_FORWARD))


def _copies_or_varying(typ: TensorType) -> Axes:
    """What is guessed to be R may be V, and either way each rank keeps its own gradient.

    The guess matters only to a collective, a pending sum or the loss, and each of those says so.
    """
    is_data = typ.content is Content.DATA
    return frozenset(axis for axis in typ.loose if is_data and typ.axes[axis] is R)


def _sums_scaled_by_guesses(typ: TensorType, operands: Sequence[TensorType | None]) -> Axes:
    pending = [axis for axis, kind in typ.axes.items() if kind is P]
    factors = [each or EMPTY for each in operands if not (each and each.is_zero)] if pending else ()
    return frozenset(
        axis
        for axis in pending
        for each in factors
        if axis in each.loose or not (each.axes or each.open)
    )
