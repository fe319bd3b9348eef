"""Which collectives a piece of code runs, itself or through the functions of its file."""

from __future__ import annotations

import ast
import math
from collections.abc import Iterable
from typing import Final, NamedTuple

from ..._core.distributed_calls import POINT_TO_POINT
from ..._core.rules.transitions import redistribution
from ..source.program import Program
from ..source.scopes import LexicalScope, last_name
from ..types.axes import WORLD, Axis, fixed_axis
from ..types.collectives import CollectiveUse, Family, KnownCollective, argument
from ..types.declarations import written_type
from ..types.ops import is_harmless

_DEEPEST_CALL: Final = 8
_BRANCHES: Final = (ast.If, ast.IfExp, ast.While)
CHECKPOINTS: Final = frozenset(
    f"torch.distributed.checkpoint.{name}" for name in ("save", "async_save", "load")
)
_CHECKPOINT: Final = KnownCollective(Family.RAW, "checkpoint", ())
_CHOOSES_RANKS: Final = ("process_group", "no_dist", "use_collectives")


class Reached(NamedTuple):
    use: CollectiveUse
    op: str
    call: ast.Call
    """The call that leads to it in the code asked about."""
    group: Axis | None
    optional: bool = False
    """Whether a callee runs it only for some arguments."""


class Communication(NamedTuple):
    collectives: tuple[Reached, ...] = ()
    opaque: bool = False
    """Whether it also calls code that we cannot see, which may communicate."""


class Reach:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._by_function: dict[LexicalScope, Communication] = {}
        self._depth = 0

    def of_calls(self, calls: Iterable[ast.Call], scope: LexicalScope) -> Communication:
        found: list[Reached] = []
        opaque = False
        for call in calls:
            name = self._program.names[call]
            if use := self._program.uses.get(call):
                op = _op(use)
                opaque |= op == "redistribute" or op in POINT_TO_POINT
                if use.collective._replace(op=op).communicates:
                    group = use.argument("group")
                    axis = None if group is call else fixed_axis(group, scope)
                    found.append(Reached(use, op, call, axis))
            elif name in CHECKPOINTS and not any(argument(call, key) for key in _CHOOSES_RANKS):
                found.append(
                    Reached(CollectiveUse(_CHECKPOINT, call, scope), _CHECKPOINT.op, call, WORLD)
                )
            elif not name and (callee := self._program.callee(call, scope)):
                effects = self.of_function(callee[0])
                opaque |= effects.opaque
                found += (_seen_from(call, scope, each, *callee) for each in effects.collectives)
            else:
                is_plain = not name and isinstance(call.func, ast.Name)
                is_own = isinstance(call.func, ast.Attribute) and scope.class_of(call.func.value)
                opaque |= is_plain or bool(is_own) or not is_harmless(name, last_name(call))
        return Communication(tuple(found), opaque)

    def of_function(self, function: LexicalScope) -> Communication:
        if function not in self._by_function and self._depth < _DEEPEST_CALL:
            self._by_function[function] = Communication(opaque=True)  # For a recursive call.
            self._depth += 1
            effects = self.of_calls(function.calls, function)
            self._depth -= 1
            tested = self._first_test_of_argument(function) if effects.collectives else math.inf
            distinct = {
                (each.use.call, each.group): each._replace(
                    optional=each.optional or each.call.lineno >= tested
                )
                for each in effects.collectives
            }
            self._by_function[function] = Communication(tuple(distinct.values()), effects.opaque)
        return self._by_function.get(function, Communication(opaque=True))

    def is_conditional(self, call: ast.Call, scope: LexicalScope) -> bool:
        return any(
            isinstance(around, _BRANCHES) and child is not around.test
            for around, child in self._program.outline.ancestors(call, scope)
        )

    def _first_test_of_argument(self, function: LexicalScope) -> float:
        """Its line. A test of a group's size is not such."""
        lines = (
            branch.lineno
            for branch in function.branches
            for part in ast.walk(branch.test)
            if isinstance(part, ast.Name)
            and None in function.bindings.get(part.id, ())
            and part.id not in ("self", "cls")
            and not self._is_measured(part)
        )
        return min(lines, default=math.inf)

    def _is_measured(self, name: ast.Name) -> bool:
        return last_name(self._program.outline.parents[name]) in ("size", "get_world_size")


def _op(use: CollectiveUse) -> str:
    if use.collective.op == "redistribute" and use.collective.family is Family.TYPED:
        src, dst = (written_type(use.argument(end), use.scope) for end in ("src", "dst"))
        if src is not None and dst is not None:
            return redistribution(src, dst)
    return use.collective.op


def _seen_from(
    call: ast.Call, scope: LexicalScope, inner: Reached, callee: LexicalScope, implicit: int
) -> Reached:
    """`inner`, with its group in the caller's terms."""
    group = inner.group
    if group is not None and group.identity == (callee, group.label):
        positional = callee.parameters[implicit:]
        given = argument(call, group.label, positional, exact=True)
        if len(callee.bindings[group.label]) > 1 or given is call:
            group = None
        elif given is not None:
            group = fixed_axis(given, scope)
        else:
            group = WORLD if _defaults_to_none(callee, group.label) else None
    return inner._replace(call=call, group=group)


def _defaults_to_none(function: LexicalScope, name: str) -> bool:
    default = function.defaults.get(name)
    return isinstance(default, ast.Constant) and default.value is None
