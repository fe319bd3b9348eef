"""The typing rules for one axis. They are pure, and know nothing of tensors or meshes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from ..axis_types import AxisType, I, P, R, V
from ..diagnostics.codes import Code
from ..diagnostics.errors import Conflict

LinearGroups: TypeAlias = Sequence[frozenset[int]]
"""The sets of operands, by position, in which an operation is jointly linear.

`a + b` has `[{0, 1}]`, `a * b` has `[{0}, {1}]`, `a / b` has `[{0}]` and `exp(a)` has none.
"""

_REDUCE_FIRST = 'sum it first: all_reduce(x, "{axis}", src=P, dst=R)'
_CONVERT = 'pass {0} through convert(x, "{axis}", src=I, dst=R), whose backward sums them'
_REDUCE_OR_CONVERT = (
    'if {1} is a share of a sum, sum it first: all_reduce(x, "{axis}", src=P, dst=I)\n'
    f"otherwise, {_CONVERT}"
)


class AxisValue(NamedTuple):
    """An operand, as one axis sees it."""

    kind: AxisType | None
    """None for a Python number, and for a tensor that is unknown or undeclared here."""
    takes_gradient: bool = False
    zero: bool = False
    number: bool = False
    unknown: bool = False


def combine(
    values: Sequence[AxisValue], linear: LinearGroups = (), *, shares_vary: bool = False
) -> AxisType | None:
    """The type of an operation's result, or None if no operand decides it.

    With `shares_vary`, as in backward, a V that is added to a P counts as one more share.
    Raises a `Conflict`, on which the caller sets the axis.
    """
    try:
        return _combine(values, linear, shares_vary)
    except Conflict:
        # Zeros report a type, and that is tried first, but they are not bound by it.
        if not any(value.zero and value.kind for value in values):
            raise
    loose = [value._replace(kind=None) if value.zero else value for value in values]
    result = _combine(loose, linear, shares_vary)
    return R if result is None and not any(value.unknown for value in values) else result


def _combine(
    values: Sequence[AxisValue], linear: LinearGroups, shares_vary: bool
) -> AxisType | None:
    present = {value.kind for value in values} - {None}
    if I in present and len(present) > 1:
        present = _relax_invariant(values, linear)
    if P in present:
        _require_linear(values, linear, shares_vary)
    elif V in present:
        return V
    if any(value.unknown for value in values):
        return None
    return P if P in present else next(iter(present), None)


def _relax_invariant(values: Sequence[AxisValue], linear: LinearGroups) -> set[AxisType | None]:
    """R and I hold the same values, so one that takes no gradient can be read as the other."""
    bound = [at for at, value in enumerate(values) if value.kind is I and value.takes_gradient]
    if not bound:
        return {R if value.kind is I else value.kind for value in values if value.kind}
    for at, value in enumerate(values):
        if value.kind in (V, P) or (value.kind is R and value.takes_gradient):
            # A residual that meets a row-parallel product lacks the sum, not the conversion.
            is_added = value.kind is not R and any({bound[0], at} <= group for group in linear)
            raise Conflict(
                Code.INVARIANT_MIXED,
                f"`{{op}}` mixes {{0}}, which is I on `{{axis}}`, "
                f"with {{1}}, which is {value.kind!r}",
                culprits=[bound[0], at],
                why="each rank would compute only its own share of the gradient of {0}, "
                "and nothing would sum the shares",
                help=_REDUCE_OR_CONVERT if is_added else _CONVERT,
            )
    return {I}


def _require_linear(values: Sequence[AxisValue], linear: LinearGroups, shares_vary: bool) -> None:
    partial = [at for at, value in enumerate(values) if value.kind is P]
    varying = [at for at, value in enumerate(values) if value.kind is V]
    if varying and shares_vary and any(_adds_shares(partial, varying, g, linear) for g in linear):
        return
    groups = [group for group in linear if group.issuperset(partial)]
    if not groups:
        if len(partial) > 1 and any(partial[0] in group for group in linear):
            raise Conflict(
                Code.PARTIAL_NONLINEAR,
                "`{op}` is not linear in both {0} and {1}, which are pending sums (P) on `{axis}`",
                culprits=partial[:2],
                why="the ranks' results would not add up to the result for the two sums",
                help='sum one of them first: all_reduce(x, "{axis}", src=P, dst=R)',
            )
        raise Conflict(
            Code.PARTIAL_NONLINEAR,
            "`{op}` is not linear in {0}, which is a pending sum (P) on `{axis}`",
            culprits=partial[:1],
            why="the ranks' results would not add up to the result for the sum",
            help=_REDUCE_FIRST,
        )
    if varying:
        raise Conflict(
            Code.PARTIAL_VARYING,
            "`{op}` mixes {0}, which is a pending sum (P) on `{axis}`, with {1}, which is V",
            culprits=[partial[0], varying[0]],
            why="each rank would treat its share of the sum differently",
            help=_REDUCE_FIRST + "\nor, if {1} is a share of the same sum, say so: "
            'reinterpret(x, "{axis}", src=V, dst=P)',
        )
    whole = [[at for at in sorted(group) if _is_whole(values[at])] for group in groups]
    if all(whole):
        raise Conflict(
            Code.PARTIAL_AFFINE,
            "`{op}` adds {1} to {0}, which is a pending sum (P) on `{axis}`",
            culprits=[partial[0], whole[0][0]],
            why="every rank would add it, so the sum would count it once for each rank",
            help='add it after all_reduce(x, "{axis}", src=P, dst=R), or make it a pending sum '
            'too: convert(x, "{axis}", src=R, dst=P)',
        )


def _adds_shares(
    partial: Sequence[int], varying: Sequence[int], group: frozenset[int], linear: LinearGroups
) -> bool:
    """Whether the P operands are only ever added, here to a term that varies."""
    added = all(other.issuperset(partial) for other in linear)
    return added and not group.isdisjoint(varying)


def _is_whole(value: AxisValue) -> bool:
    return not value.zero and (value.number or value.kind in (R, I))


def gradient_fits(expected: AxisType, found: AxisType) -> bool:
    """Whether a gradient of type `found` can stand where autograd needs `expected`."""
    if expected is P:
        return found in (P, V)
    return found is not P if expected is V else found in (R, I)
