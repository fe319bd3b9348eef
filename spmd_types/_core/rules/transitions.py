"""Every collective and conversion, declared once, beside the one that is its backward.

The runtime, `rules`, the checker and the linter all read this table.
"""

from __future__ import annotations

from typing import Final, NamedTuple

from ..axis_types import I, P, PerMeshAxisSpmdType, R, Shard, V


class Transition(NamedTuple):
    """A row of the table. Types are letters, and `S` stands for any `S(d)`."""

    op: str
    src: str
    dst: str
    backward: str
    """The operation that takes the dual of `dst` to the dual of `src`."""
    expert: bool = False
    """Whether it is so rarely meant that callers must pass `expert_mode=True`."""


_ROWS: Final = (
    Transition("all_reduce", "P", "R", "all_reduce"),
    Transition("all_reduce", "P", "I", "convert"),
    Transition("all_gather", "V", "R", "reduce_scatter"),
    Transition("all_gather", "S", "R", "reduce_scatter"),
    Transition("all_gather", "V", "I", "convert"),
    Transition("all_gather", "S", "I", "convert"),
    Transition("reduce_scatter", "P", "V", "all_gather"),
    Transition("reduce_scatter", "P", "S", "all_gather"),
    Transition("all_to_all", "V", "V", "all_to_all"),
    Transition("all_to_all", "V", "S", "all_to_all"),
    Transition("all_to_all", "S", "V", "all_to_all"),
    Transition("all_to_all", "S", "S", "all_to_all"),
    Transition("convert", "R", "I", "convert", expert=True),
    Transition("convert", "I", "R", "all_reduce"),
    Transition("convert", "R", "V", "convert"),
    Transition("convert", "R", "S", "convert"),
    Transition("convert", "I", "V", "all_gather"),
    Transition("convert", "I", "S", "all_gather"),
    Transition("convert", "R", "P", "convert"),
    Transition("convert", "I", "P", "convert", expert=True),
    Transition("convert", "V", "P", "convert", expert=True),
    Transition("convert", "S", "P", "convert", expert=True),
    Transition("reinterpret", "R", "I", "convert", expert=True),
    Transition("reinterpret", "I", "R", "all_reduce", expert=True),
    Transition("reinterpret", "R", "V", "reinterpret", expert=True),
    Transition("reinterpret", "R", "P", "reinterpret", expert=True),
    Transition("reinterpret", "V", "P", "reinterpret"),
    # These two go through R, so their backward sums shares that arrive as V or R.
    Transition("reinterpret", "I", "V", "all_reduce"),
    Transition("reinterpret", "I", "P", "all_reduce"),
)
TRANSITIONS: Final = {(row.op, row.src, row.dst): row for row in _ROWS}
REDUCTIONS: Final = frozenset({"all_reduce", "reduce_scatter"})
"""These sum over ranks, and take V as `src` too: the caller says that the values are shares."""


def letter(typ: PerMeshAxisSpmdType) -> str:
    return "S" if isinstance(typ, Shard) else typ.name


def is_identity(op: str, src: PerMeshAxisSpmdType, dst: PerMeshAxisSpmdType) -> bool:
    """Whether the call has nothing to do, forward or backward."""
    if op == "convert":
        return src == dst or {letter(src), letter(dst)} == {"V", "S"}
    return op == "reinterpret" and src == dst and not isinstance(src, Shard)


def find_transition(
    op: str, src: PerMeshAxisSpmdType, dst: PerMeshAxisSpmdType, *, expert_mode: bool = True
) -> Transition:
    """The row for a call that is not an identity. Raises ValueError, saying what to use."""
    source = "P" if op in REDUCTIONS and src is V else letter(src)
    row = TRANSITIONS.get((op, source, letter(dst)))
    if row is None:
        better = redistribution(src, dst)
        advice = f"; use {better}" if better != op and src != dst else ""
        if better == op or src == dst:
            pairs = ", ".join(f"{row.src} to {row.dst}" for row in _ROWS if row.op == op)
            advice = f"; it takes {pairs}"
        raise ValueError(f"{op} cannot go from src={src!r} to dst={dst!r}{advice}")
    if row.expert and not expert_mode:
        raise ValueError(
            f"{op} from src={src!r} to dst={dst!r} is rarely what is meant; "
            "pass expert_mode=True if it is"
        )
    return row


def redistribution(src: PerMeshAxisSpmdType, dst: PerMeshAxisSpmdType) -> str:
    """The operation that goes from `src` to `dst` and keeps the value's meaning."""
    if src is P and dst is not P:
        return "all_reduce" if dst in (R, I) else "reduce_scatter"
    if letter(src) in "VS" and dst in (R, I):
        return "all_gather"
    if isinstance(src, Shard) and isinstance(dst, Shard) and src != dst:
        return "all_to_all"
    return "convert"
