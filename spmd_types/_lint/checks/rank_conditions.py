"""Recognising a test whose outcome differs between ranks."""

from __future__ import annotations

import ast
import functools
import re
from typing import Final, NamedTuple

from ..source.program import Program
from ..source.scopes import Binding, LexicalScope, last_name
from ..types.axes import WORLD, Axis, fixed_axis
from ..types.collectives import argument

_LONGEST_CHAIN: Final = 6
_MOST_BINDINGS: Final = 4
_NODE: Final = Axis("a node", "node", is_prose=True)
_RANK_VARIABLES: Final = {"RANK": WORLD, "SLURM_PROCID": WORLD, "LOCAL_RANK": _NODE}
_SOUNDS_LIKE_RANK: Final = re.compile(r"_?(get_)?((global|world|local|my)_)?rank")
_SOUNDS_LIKE_FIRST: Final = re.compile(
    r"_?is_(main|master|rank_?(0|zero))(_process)?|master_process"
)


class Rank(NamedTuple):
    axis: Axis | None
    """The group in which it counts, if the text says."""
    certain: bool = True
    """False if only its name suggests that it is a rank."""


class RankTest(NamedTuple):
    rank: Rank
    holds_for_first: bool | None
    """Whether it picks out one rank (`== 0`) or the others (`!= 0`). None for any other split."""
    splits: tuple[bool, bool] = (True, True)
    """For the outcomes false and true: whether surely not all ranks can get it."""

    def negated(self) -> RankTest:
        first = None if self.holds_for_first is None else not self.holds_for_first
        return RankTest(self.rank, first, (self.splits[1], self.splits[0]))


class RankTests:
    def __init__(self, program: Program) -> None:
        self._program = program
        # Names that are defined by each other would otherwise take exponential time.
        self.test = functools.cache(self._test)

    def _test(self, node: ast.AST, scope: LexicalScope, depth: int = 0) -> RankTest | None:
        match node:
            case _ if depth > _LONGEST_CHAIN:
                return None
            case ast.UnaryOp(ast.Not(), inner):
                found = self.test(inner, scope, depth + 1)
                return found and found.negated()
            case ast.BoolOp(op, parts):
                found = next(filter(None, (self.test(p, scope, depth + 1) for p in parts)), None)
                is_and = isinstance(op, ast.And)
                return found and found._replace(
                    splits=(found.splits[0] and not is_and, found.splits[1] and is_and)
                )
            case ast.Compare(left, [op], [right]):
                return self._comparison(left, op, right, scope, depth)
        for meaning, where in (meanings := self._meanings(node, scope)):
            if len(meanings) == 1 and meaning and (found := self.test(meaning, where, depth + 1)):
                return found
        if (rank := self.rank(node, scope, depth)) and rank.certain:
            return RankTest(rank, False)
        if _SOUNDS_LIKE_FIRST.fullmatch(last_name(node)):
            return RankTest(Rank(WORLD, certain=False), True)
        return None

    def _comparison(
        self, left: ast.expr, op: ast.cmpop, right: ast.expr, scope: LexicalScope, depth: int
    ) -> RankTest | None:
        rank, other = self.rank(left, scope, depth), self.rank(right, scope, depth)
        if isinstance(op, ast.Is | ast.IsNot) or bool(rank) == bool(other):
            return None
        is_swapped = rank is None
        rank, bound = rank or other, left if is_swapped else right
        assert rank
        # A rank of -1 means "not in this group", or "not distributed".
        ranks = [n for n in getattr(bound, "elts", [bound]) if not isinstance(n, ast.UnaryOp)]
        if not ranks:
            return None
        if isinstance(op, ast.In | ast.NotIn) and len(ranks) == 1 and ranks[0] is not bound:
            return RankTest(rank, isinstance(op, ast.In))
        if isinstance(op, ast.Eq | ast.NotEq):
            return RankTest(rank, isinstance(op, ast.Eq))
        if not rank.certain:
            return None
        is_zero = isinstance(bound, ast.Constant) and bound.value == 0
        if is_zero and isinstance(op, ast.Lt if is_swapped else ast.Gt):
            return RankTest(rank, False)
        return None if is_zero else RankTest(rank, None, (False, False))

    def rank(self, node: ast.AST, scope: LexicalScope, depth: int) -> Rank | None:
        if depth > _LONGEST_CHAIN:
            return None
        name, word = scope.qualify(getattr(node, "func", node)), last_name(node)
        match node:
            case ast.Call() if name == "torch.distributed.get_rank":
                group = argument(node, "group", ["group"])
                return Rank(None if group is node else fixed_axis(group, scope))
            case ast.Call(args=[inner]) if name == "builtins.int":
                return self.rank(inner, scope, depth + 1)
            case ast.Call(args=[key, *_]) if name in ("os.getenv", "os.environ.get"):
                return _variable(key)
            case ast.Subscript(base, key) if scope.qualify(base) == "os.environ":
                return _variable(key)
            case ast.Call(ast.Attribute(base), [], []) if word in ("rank", "get_local_rank"):
                if not name and not scope.class_of(base):
                    return Rank(fixed_axis(base, scope))
            case ast.Call(args=[axis]) if word == "get_local_rank" and not name:
                return Rank(fixed_axis(axis, scope))
            case ast.BinOp(left, ast.Mod(), _):
                inner_rank = self.rank(left, scope, depth + 1)
                return inner_rank and Rank(None, inner_rank.certain)
            case ast.IfExp(_, first, ast.Constant()) | ast.IfExp(_, ast.Constant(), first):
                return self.rank(first, scope, depth + 1)
        # A constant is the fallback for a run on one process.
        meanings = [m for m in self._meanings(node, scope) if not isinstance(m[0], ast.Constant)]
        ranks = {meaning and self.rank(meaning, where, depth + 2) for meaning, where in meanings}
        if len(ranks) == 1 and (found := ranks.pop()):
            return found
        is_unexplained = not any(meaning for meaning, _ in meanings)
        if is_unexplained and _SOUNDS_LIKE_RANK.fullmatch(word) and not getattr(node, "args", ()):
            return Rank(_NODE if "local" in word else WORLD, certain=False)
        return None

    def _meanings(
        self, node: ast.AST, scope: LexicalScope
    ) -> list[tuple[ast.AST | None, LexicalScope]]:
        """The expressions that a variable, an attribute or a call without arguments stands for."""
        found: list[tuple[Binding, LexicalScope]] = []
        if isinstance(node, ast.Name) and (owner := scope.owner(node.id)):
            found = [(each, owner) for each in owner.bindings[node.id][: _MOST_BINDINGS + 1]]
        elif isinstance(node, ast.Attribute) and (cls := scope.class_of(node.value)):
            found = cls.attributes.get(node.attr, [])
        elif isinstance(node, ast.Call) and not node.args and not node.keywords:
            callee = self._program.callee(node, scope)
            found = [(each.value, callee[0]) for each in callee[0].returns] if callee else []
        if len(found) > _MOST_BINDINGS:
            return []
        return [(each if isinstance(each, ast.expr) else None, where) for each, where in found]


def _variable(key: ast.expr) -> Rank | None:
    axis = _RANK_VARIABLES.get(str(key.value)) if isinstance(key, ast.Constant) else None
    return axis and Rank(axis)
